import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays
from support import CONFIGS, MM, M, dequeue, eventually, keeps_no_memory, new_queue, raises

import cluster
from cluster import CallError, ConfigError
from cluster.client.client import session_of

NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", "float32", "float64", "complex64", "complex128", "bool"]


@pytest.fixture(scope="module")
def running(tf_cluster_factory):
    with tf_cluster_factory({"worker": 2, "ps": 1}) as started:
        yield started


@pytest.fixture
def client(running, asynchronous):
    connected = running.connect(asynchronous=asynchronous)
    yield connected
    session_of(connected).close()


def test_result_is_on_the_task_named(running, client):
    matrix = client.tensor(M, "/job:worker/task:0")
    product = client.op("MatMul", matrix, matrix, task="/job:worker/replica:0/task:1/device:CPU:0")
    assert (product.device, product.shape, product.dtype) == (
        "/job:worker/replica:0/task:1/device:CPU:0",
        (2, 2),
        "float32",
    )
    assert client.op("Neg", product).task == "worker:1"
    with running.pause("worker:0"):
        assert product.to("ps:0").numpy().tolist() == MM
    with running.pause("worker:1"), client.options(timeout=0.05), raises("DEADLINE_EXCEEDED"):
        product.numpy()


@pytest.mark.parametrize("dtype", NUMBERS)
def test_every_bit_survives_the_round_trip(running, dtype):
    @settings(max_examples=12)
    @given(arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0)))
    def check(array):
        back = np.asarray(client.tensor(array, "worker:0").to("ps:0").numpy())
        assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())

    with running.connect() as client:
        check()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float8_e4m3fn", "int4", "qint8"])
def test_types_that_numpy_lacks(running, dtype):
    with running.connect() as client:
        assert client.tensor([1, -2], "worker:0", dtype).to("ps:0").numpy().astype(int).tolist() == [1, -2]


def test_strings(client):
    texts = [[b"", b"nul\0"], ["é" * 100, b"\xff"]]
    assert client.tensor(texts, "worker:0").to("ps:0").numpy().tolist() == [texts[0], [("é" * 100).encode(), b"\xff"]]
    assert client.op("StringJoin", "a", "b", task="ps:0").numpy() == b"ab"
    assert client.tensor([], "ps:0", "string").numpy().shape == (0,)
    assert client.variable("x", "ps:0").numpy() == b"x"


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1, "int32"), (1.5, "float32"), ([1, 2.5], "float32"), (2**40, "int64"), (1e300, "float64"), (1j, "complex128")],
)
def test_python_numbers_get_tensorflows_types(running, value, dtype):
    with running.connect() as client:
        tensor = client.tensor(value)
        assert (tensor.dtype, tensor.numpy().tolist()) == (dtype, value)


@pytest.mark.parametrize(
    ("value", "dtype", "reason"),
    [
        ([[1], [2, 3]], None, "ragged"),
        (1.5, "int32", "does not fit"),
        (300, "int8", "does not fit"),
        (-1, "uint64", "does not fit"),
        (1e9, "float16", "does not fit"),
        (2**70, None, "does not fit"),
        ([1, "a"], None, "only numbers or only strings"),
        (None, None, "only numbers or only strings"),
        (1, "flaot32", "did you mean 'float32'"),
    ],
)
def test_value_that_would_change_is_refused(running, value, dtype, reason):
    with running.connect() as client, pytest.raises(ConfigError, match=reason):
        client.tensor(value, "worker:0", dtype)


def test_largest_integers_keep_their_digits(client):
    assert client.tensor([1, 2**64 - 1], "ps:0", "uint64").numpy().tolist() == [1, 2**64 - 1]


def test_layout_of_the_array_does_not_matter(client):
    array = np.arange(24, dtype=">i4").reshape(4, 6)[::-2, 1::2].T
    assert client.tensor(array, "ps:0").numpy().tolist() == array.tolist()


@pytest.mark.parametrize("shape", [(2**23 + 3,), (3, 2**21 + 1, 2)])
def test_large_tensor_comes_back_whole(running, shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    with running.connect() as client:
        assert np.array_equal(client.tensor(array, "worker:0").to("ps:0").numpy(), array)


def test_arrays_are_never_shared_with_a_tensor(client):
    array = np.zeros(3)
    tensors = client.tensor(array), client.tensor(array, "ps:0")
    array += 1
    for tensor in tensors:
        tensor.numpy()[:] = 2
        assert tensor.numpy().tolist() == [0, 0, 0]


def test_ops_with_lists_attributes_and_several_outputs(client):
    x = client.tensor(np.array([3.0, 1.0, 2.0]), "worker:1")
    values, indices = client.op("TopKV2", x, 2)
    assert (values.numpy().tolist(), indices.numpy().tolist()) == ([3, 2], [0, 2])
    assert client.op("ConcatV2", [x, [9]], 0).numpy().tolist() == [3, 1, 2, 9]
    assert client.op("AddN", x, x, x).numpy().tolist() == [9, 3, 6]
    assert client.op("Cast", x, attrs={"DstT": np.int8}).dtype == "int8"
    assert len(client.op("Split", 0, x, attrs={"num_split": 3})) == 3
    assert client.op("NoOp", task="ps:0") is None


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda c: c.op("Matmul", M, M), "did you mean 'MatMul'"),
        (lambda c: c.op("MatMul", M), "takes 2 inputs"),
        (lambda c: c.op("MatMul", M, M, attrs={"transpose": True}), "did you mean 'transpose_"),
        (lambda c: c.op("Cast", M), "needs the attribute 'DstT'"),
        (lambda c: c.op("AddV2", c.tensor(1), c.tensor(1.0)), "must be int32; got float32"),
        (lambda c: c.tensor(1, "wroker:0"), "did you mean 'worker:0'"),
        (lambda c: c.tensor(1, "worker"), "such as worker:0"),
        (lambda c: c.tensor(1, "worker:0/gpu:0"), "has no GPU:0"),
        (lambda c: c.variable([1, 2], "ps:0").assign([1, 2, 3]), "does not fit a variable"),
        (lambda c: c.variable(1, "ps:0").read("worker:0"), "lives on ps:0"),
        (lambda c: c.variable(1, "ps:0").handle.numpy(), "no value that NumPy could hold"),
        (lambda c: c.function(lambda: c.tensor(1).numpy())(), "no value yet"),
    ],
)
def test_misuse_is_explained(running, call, reason):
    with running.connect() as client, pytest.raises(ConfigError, match=reason):
        call(client)


def test_error_names_task_and_cause_first(client):
    with raises("INVALID_ARGUMENT") as caught:
        client.op("Div", 1, 0, task="worker:1").numpy()
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error).splitlines()[0] == "Div failed on worker:1: INVALID_ARGUMENT, Integer division by zero."
    assert (error.task, error.outcome_unknown) == ("worker:1", False)
    assert client.op("Div", 4, 2, task="worker:1").numpy() == 2


def test_read_after_a_failed_asynchronous_write_raises_once(running):
    with running.connect(asynchronous=True) as client:
        variable = client.variable(1, "ps:0")
        variable.assign(client.op("Div", 1, 0, task="worker:0"))
        with raises("INVALID_ARGUMENT", match="division by zero"):
            variable.numpy()
        assert variable.numpy() == 1


def test_failed_write_is_not_hidden(running):
    with running.connect(asynchronous=True) as client:
        for _ in range(1001):
            client.op("Div", 1, 0)
        for task in ("client:0", "ps:0"):
            variable = client.variable(1, task)
            variable.assign(client.op("Div", 1, 0, task="worker:0"))
            with raises("INVALID_ARGUMENT"):
                client.function(lambda v: (v.assign_add(0), v.read())[1])(variable).numpy()
        with raises("INVALID_ARGUMENT"):
            client.wait()


@pytest.mark.slow
def test_function_sees_every_earlier_write_on_a_busy_worker(running, client):
    done = threading.Event()

    def keep_busy():
        with running.connect() as other:
            big = other.tensor(np.ones((300, 300), np.float32), "ps:0")
            while not done.is_set():
                other.op("MatMul", big, big)

    read = client.function(lambda variable: variable.read().to("worker:1"))
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for number in range(200):
                call = read.on("worker:0") if number % 2 else read
                variable = client.variable(number, "ps:0")
                seen = [call(variable)]
                variable.assign(number + 1000)
                seen.append(call(variable))
                variable.assign_add(1)
                seen.append(call(variable))
                assert [tensor.numpy() for tensor in seen] == [number, number + 1000, number + 1001]
        finally:
            done.set()
        busy.result()


def test_threads_share_a_client(client):
    variable = client.variable(0, "ps:0")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: variable.assign_add(client.op("Mul", number, 2, task="worker:0")), range(200)))
    assert variable.numpy() == 199 * 200


def test_blocked_thread_is_freed_by_another(client):
    queue = new_queue(client, "worker:0").wait()
    with ThreadPoolExecutor(4) as pool:
        takers = [pool.submit(lambda: dequeue(client, queue).numpy()) for _ in range(4)]
        assert eventually(lambda: sum(call.blocks for call in session_of(client).scheduler.snapshot()) == 4)
        for number in range(4):
            client.op("QueueEnqueueV2", queue, float(number))
        assert sorted(taker.result() for taker in takers) == [0, 1, 2, 3]


def test_dequeue_that_timed_out_takes_nothing_later(client):
    queue = new_queue(client, "worker:0").wait()
    with client.options(timeout=1), raises("DEADLINE_EXCEEDED"):
        dequeue(client, queue).numpy()
    client.op("QueueEnqueueV2", queue, 5.0)
    assert dequeue(client, queue).numpy() == 5


def test_clients_share_a_queue_and_a_variable(running):
    with running.connect() as first, running.connect() as second:
        assert (first.name, second.name) == ("client:0", "client:1")
        first.op("QueueEnqueueV2", new_queue(first, "ps:0", shared_name="jobs"), 7.0)
        assert dequeue(second, new_queue(second, "ps:0", shared_name="jobs")).numpy() == 7
        first.variable(1, "ps:0", shared_name="count").assign_add(1)
        assert second.variable(0, "ps:0", shared_name="count").numpy() == 2
        with raises("INVALID_ARGUMENT"):
            second.variable(0.5, "ps:0", shared_name="count")
        with raises("NOT_FOUND"):
            second.variable(None, "ps:0", shared_name="absent")
        with pytest.raises(CallError, match="another client"):
            second.op("Neg", first.tensor(1, "ps:0"))


def test_tracing_follows_arguments_and_structure(client):
    traces = []

    @client.function(attributes={"purpose": "test"})
    def scale(pair, factor):
        traces.append(factor)
        return {"scaled": [client.op("Mul", part, factor, task="worker:1") for part in pair], "nothing": None}

    pair = client.tensor(1.0, "ps:0"), np.array([2.0])
    results = [scale(pair, factor=factor) for factor in (3, 3, -0.0, 0.0)]
    assert [part.numpy().tolist() for part in results[1]["scaled"]] == [3, [6]]
    assert [np.signbit(result["scaled"][0].numpy()) for result in results[2:]] == [True, False]
    assert (len(traces), results[0]["nothing"]) == (3, None)
    assert scale.concrete(pair, 3).attributes == {"purpose": "test"}
    assert client.functions == [scale]
    scale.remove()
    assert client.functions == []
    with raises("NOT_FOUND"):
        scale(pair, 3)


def test_function_calls_function(client):
    variable = client.variable(1, "ps:0")
    bump = client.function(lambda amount: variable.assign_add(amount))
    twice = client.function(lambda x: (bump(x), bump.on("worker:0")(x), variable.read())[2])
    assert twice(client.tensor(5, "worker:1")).numpy() == 11


def test_function_def_loads_from_text_and_binary(client, tmp_path):
    from_text = client.load_function(CONFIGS / "negate.pbtxt")
    (tmp_path / "negate.pb").write_bytes(from_text.function_def.SerializeToString())
    for function in (
        from_text,
        client.load_function(tmp_path / "negate.pb"),
        client.load_function(from_text.function_def),
    ):
        assert function.on("ps:0")(2).numpy() == -2
    with pytest.raises(ConfigError, match="not a FunctionDef"):
        client.load_function(CONFIGS / "tour.yaml")


def test_dlpack(client):
    class OnlyDlpack:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    assert np.from_dlpack(client.tensor(OnlyDlpack(np.arange(3)), "ps:0")).tolist() == [0, 1, 2]


def test_op_info():
    info = cluster.op_info("MatMul")
    assert (info.inputs, info.attributes["transpose_a"], info.defaults["transpose_a"]) == (("a", "b"), "bool", False)
    assert (info.stateful, cluster.op_info("RandomUniform").stateful) == (False, True)
    assert info.output_shapes((None, 3), (5, 3), attrs={"transpose_b": True}) == [(None, 5)]
    with pytest.raises(ValueError, match="Dimensions must be equal"):
        info.output_shapes((2, 3), (2, 2))


def test_two_gibibytes_are_refused_and_nothing_aborts(running):
    with running.connect() as client:
        huge = client.op("Empty", [2**29], task="worker:0", attrs={"dtype": "float32"})
        for move in (
            lambda: huge.to("ps:0"),
            lambda: client.op("Size", huge, task="ps:0"),
            lambda: client.function(lambda x: x.to("ps:0"))(huge),
            lambda: client.load_function(CONFIGS / "negate.pbtxt").on("ps:0")(huge),
            lambda: client.tensor(np.broadcast_to(np.float32(1), 2**29), "ps:0"),
        ):
            with raises("RESOURCE_EXHAUSTED", match="2 GiB"):
                move()
        fill_then_send = client.function(
            lambda size: client.op("Empty", size, task="worker:0", attrs={"dtype": "float32"}).to("ps:0")
        )
        unguarded = """
            signature { name: "f" input_arg { name: "size" type: DT_INT32 } output_arg { name: "y" type: DT_FLOAT } }
            node_def { name: "e" op: "Empty" input: "size" device: "/job:worker/task:0" attr { key: "dtype" value { type: DT_FLOAT } } }
            node_def { name: "n" op: "Neg" input: "e:output:0" device: "/job:ps/task:0" attr { key: "T" value { type: DT_FLOAT } } }
            ret { key: "y" value: "n:y:0" }"""
        for function in (fill_then_send, client.load_function(unguarded)):
            assert function(client.tensor([3])).shape == (3,)
            with raises("INVALID_ARGUMENT", match="2 GiB"):
                function(client.tensor([2**29]))
        assert client.op("Size", huge).numpy() == 2**29
    assert {task.state for task in running.tasks.values()} == {"running"}


def test_dropped_handles_give_memory_back(running, client):
    def make(count):
        made = [client.op("Fill", [2**20], float(number), task="worker:1") for number in range(count)]
        client.wait()
        return made

    def make_variable():
        return client.variable(client.op("Fill", [2**23], 1.0, task="worker:1"), "worker:1")

    pid = running.tasks["worker:1"].pid
    assert keeps_no_memory(pid, lambda: make(8), 2**25)
    assert keeps_no_memory(pid, make_variable, 2**25)


def test_a_real_leak_would_be_seen(start):
    cluster, held = start({"worker": 1}), []
    client, pid = cluster.connect(), cluster.tasks["worker:0"].pid
    assert not keeps_no_memory(pid, lambda: held.append(client.op("Fill", [2**23], 1.0, task="worker:0")), 2**25, 0.5)


def test_transfers_leave_nothing_on_the_worker(running):
    with running.connect() as client:
        tensor, worker = client.tensor(1.0, "worker:0"), psutil.Process(running.tasks["worker:0"].pid)

        def growth():
            before = worker.memory_info().rss
            for _ in range(3000):
                tensor.to("worker:1")
            return worker.memory_info().rss - before

        # TensorFlow's own copy would leave 7 MB in every round. A new thread or heap takes huge pages only once.
        assert any(growth() < 3e6 for _ in range(4))


def test_python_sees_values_not_identities(client):
    flag, zero = client.variable(False, "ps:0"), client.tensor(0, "ps:0")
    assert (bool(flag), zero == 0, zero != 0, flag == zero, float(zero)) == (False, True, False, True, 0)


def test_python_values_take_a_type_that_the_op_allows(client):
    assert client.op("Reshape", client.tensor([1.0], "ps:0"), []).shape == ()
    assert (client.op("Mul", 2, 2.5).numpy(), client.op("Sqrt", 4).numpy()) == (5, 2)


@pytest.mark.parametrize("value", [2_000_000_000, np.int8(100), np.float16(6e4)])
def test_mean_does_not_overflow(client, value):
    device = client.parallel("worker")
    assert device.all_reduce(device.pack([value, value]), "mean").numpy() == [value, value]


def test_function_as_a_method(client):
    class Model:
        factor = 3

        @client.function
        def scale(self, x):
            return client.op("Mul", x, self.factor)

    assert Model().scale(client.tensor(2, "ps:0")).numpy() == 6


@pytest.mark.parametrize("task", ["ps:0", None])
@pytest.mark.parametrize(("op_type", "changed"), [("InplaceAdd", 6), ("InplaceSub", -4), ("InplaceUpdate", 5)])
def test_tensors_never_change(client, task, op_type, changed):
    def change(x):
        return client.op(op_type, x, [0], [5.0])

    loaded = client.load_function(f"""
        signature {{ name: "f" input_arg {{ name: "x" type: DT_FLOAT }} input_arg {{ name: "i" type: DT_INT32 }}
                    input_arg {{ name: "v" type: DT_FLOAT }} output_arg {{ name: "y" type: DT_FLOAT }} }}
        node_def {{ name: "n" op: "{op_type}" input: "x" input: "i" input: "v" attr {{ key: "T" value {{ type: DT_FLOAT }} }} }}
        ret {{ key: "y" value: "n:y:0" }}
    """)
    variable = client.variable([1.0, 2.0], task)
    for call in (change, client.function(change), lambda x: (loaded.on(task) if task else loaded)(x, [0], [5.0])):
        for tensor in (client.tensor([1.0, 2.0], task), variable.read()):
            assert call(tensor).numpy().tolist() == [changed, 2]
            assert tensor.numpy().tolist() == tensor.numpy().tolist() == variable.numpy().tolist() == [1, 2]


def test_a_large_upload_is_a_copy_and_lets_go_of_its_array(start, asynchronous):
    cluster = start({"worker": 1})
    client = cluster.connect(asynchronous=asynchronous)
    # Not aligned, and in other orders than TensorFlow's.
    block = np.arange(10**6 + 1, dtype=np.int32)[1:].reshape(1000, 1000)
    for array in (block, block.T, block[::2], block.astype(">i4")):
        wanted, tensor = array.copy(), client.tensor(array, "worker:0")
        array += 1
        assert np.array_equal(client.op("Neg", tensor).numpy(), -wanted)
    alive = weakref.ref(array := np.ones(10**6))
    client.tensor(array, "worker:0").wait()
    del array
    assert eventually(lambda: alive() is None, 5)
