import pytest
from rows import peers, row
from support import M, raises


@pytest.fixture
def device(start):
    return peers(start, 3)[1].parallel(["worker:1", "worker:2"])


@row("all-reduce")
def test_all_reduce(start):
    cluster = start({"worker": 2})
    attrs = {"merge_op": "Add", "final_op": "Id"}
    sums = [
        cluster.connect(asynchronous=True).op("CollectiveReduceV2", M, 2, 123, 456, [], task=task, attrs=attrs)
        for task in cluster.tasks
    ]
    assert [total.numpy().flatten().tolist() for total in sums] == [[2, 4, 6, 8]] * 2


@row("parallel-variable-remote")
def test_variable(device):
    variable = device.variable(0.0)
    device.op("AssignVariableOp", variable, 20.0)
    assert variable.numpy() == [20, 20]
    device.op("AssignAddVariableOp", variable, device.pack([3.0, -2.0]))
    assert [(part.numpy(), part.task) for part in device.unpack(variable)] == [(23, "worker:1"), (18, "worker:2")]


@row("parallel-unpack-race")
def test_unpack_race(device):
    values = device.pack([3.0, -2.0])
    for _ in range(100):
        assert [part.numpy() for part in device.unpack(device.op("Mul", values, values))] == [9, 4]


@row("parallel-error-is-recoverable")
def test_error_is_recoverable(device):
    handle = device.op("VarHandleOp", attrs={"dtype": "float32", "shape": [], "shared_name": "never_set"})
    with raises("FAILED_PRECONDITION"):
        device.op("ReadVariableOp", handle, attrs={"dtype": "float32"})
    assert device.op("Neg", device.pack([1, 2])).numpy() == [-1, -2]


@row("parallel-failure-cancels-collective")
def test_failure_cancels_collective(device):
    def check_then_sum(conditions):
        device.op("Assert", device.pack(conditions), ["the assertion"])
        return device.all_reduce(device.pack([1.0, 2.0])).numpy()

    assert check_then_sum([True, True]) == [3, 3]
    with raises("INVALID_ARGUMENT", match="the assertion"):
        check_then_sum([True, False])
    assert check_then_sum([True, True]) == [3, 3]


@row("parallel-declared-shape")
def test_scalar_shape(device):
    assert device.op("Size", device.pack([[1, 2], [3, 4]])).shape == ()


@row("parallel-unequal-shapes")
def test_unequal_shapes(device):
    assert device.pack([[1.0, 2.0], [1.0, 2.0, 3.0]]).shape == (None,)
    mixed = device.pack([1.0, [1.0, 2.0, 3.0]])
    sizes = device.op("Size", mixed)
    assert (mixed.shape, sizes.shape, sizes.numpy()) == (None, (), [1, 3])


@row("parallel-scalars")
@pytest.mark.parametrize(("values", "dtype"), [([10.0, 11.0], "float32"), ([5, 6], "int32")])
def test_scalars(device, values, dtype):
    assert [(part.numpy(), part.dtype) for part in device.unpack(device.pack(values))] == [(x, dtype) for x in values]
