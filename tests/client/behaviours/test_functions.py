import threading
import time

import numpy as np
import pytest
from rows import matmul_function, peers, row, workers
from support import MM, M, dequeue, new_queue, raises

from cluster.client.values.node import node_of

callers = pytest.mark.parametrize("caller", ["worker:0", "worker:1"])


def identity_on(device):
    return f"""
        signature {{ name: "placed" input_arg {{ name: "x" type: DT_FLOAT }} output_arg {{ name: "y" type: DT_FLOAT }} }}
        node_def {{ name: "n" op: "Neg" input: "x" device: "{device}" attr {{ key: "T" value {{ type: DT_FLOAT }} }} }}
        ret {{ key: "y" value: "n:y:0" }}"""


def three_task_function(client):
    variable = client.variable(2.0, "worker:2")

    @client.function
    def double():
        x = variable.read(name="read0")
        return client.op("AddV2", x, x, task="worker:1").to("worker:0")

    return double


@row("silent-copy-function")
@callers
def test_silent_copy(start, caller):
    _, client = peers(start, 3, asynchronous=True)
    assert matmul_function(client).on(caller)(client.tensor(M), client.tensor(M, "worker:2")).numpy().tolist() == MM


@row("function-output-stays-remote")
@callers
def test_output_stays_remote(start, asynchronous, caller):
    _, client = peers(start, 3, asynchronous=asynchronous)
    product = matmul_function(client, "worker:2").on(caller)(client.tensor(M), client.tensor(M, "worker:2"))
    assert product.device == "/job:worker/replica:0/task:2/device:CPU:0"
    assert product.numpy().tolist() == MM


def late_input(client, task, value):
    for _ in range(50):
        client.tensor(M, task)
    return client.tensor(value, task)


@row("function-waits-for-late-input")
def test_late_input(start):
    _, client = peers(start, 3, asynchronous=True)
    assert matmul_function(client)(client.tensor(M), late_input(client, "worker:2", M)).numpy().tolist() == MM


@row("function-waits-for-late-packed-input")
def test_late_packed_input(start):
    _, client = peers(start, 3, asynchronous=True)
    packed = client.pack([late_input(client, "worker:2", M)])
    product = matmul_function(client, "worker:2").on("worker:1")(client.tensor(M), packed)
    assert (product.numpy().tolist(), product.wait().task) == (MM, "worker:2")

    client = workers(start, 3, asynchronous=True)
    packed = client.pack([client.op("AddV2", late_input(client, "worker:2", [0.0, 0.0]), 1)])
    add_one = client.function(lambda x: client.op("AddV2", x, 1, task="worker:2"))
    assert add_one.on("worker:1")(packed).numpy().tolist() == [2, 2]


@row("packed-variables-sum")
@callers
def test_packed_variables(start, asynchronous, caller):
    _, client = peers(start, 3, asynchronous=asynchronous)
    tasks = ["worker:0", "worker:1", "worker:2"]
    packed = client.pack([client.variable(float(number), task) for number, task in enumerate(tasks, 1)])
    assert packed.device.startswith("/job:worker/replica:0/task:0/device:COMPOSITE:")
    assert (packed.handle.shape, node_of(packed.handle).element_type.name) == ((), "resource")
    total = client.function(lambda each: client.op("AddN", [each.read(task) for task in tasks], task="worker:1"))
    assert total.on(caller)(packed).numpy() == 6


@row("three-task-function")
def test_three_tasks(start):
    assert three_task_function(peers(start, 3)[1])().numpy() == 4.0


@row("component-failure-cancels-function")
def test_component_failure(start):
    cluster, client = peers(start, 3)
    double = three_task_function(client)
    with cluster.fail_graph_pass("worker:2"), raises("INTERNAL") as caught:
        double()
    assert caught.value.task == "worker:2"


@row("graph-pass-runs-once", differs=True)
def test_pass_cannot_count_its_calls(start):
    cluster, client = peers(start, 3)
    with cluster.fail_graph_pass("worker:2", node="another_node"):
        assert three_task_function(client)().numpy() == 4.0


@row("function-client-plus-worker")
def test_client_plus_worker(start):
    client = workers(start, 1)
    add = client.function(
        lambda x: client.op(
            "AddV2", client.op("AddV2", x, 2, task="client:0"), client.tensor(1, "worker:0"), task="client:0"
        )
    )
    assert [add(client.tensor([x])).numpy().tolist() for x in (2, 1)] == [[5], [4]]


@row("function-captures-remote-variable")
def test_captured_variable(start):
    client = workers(start, 1)
    variable = client.variable(1, "worker:0")
    assert client.function(lambda x: client.op("AddV2", x, variable))(client.tensor([2])).numpy().tolist() == [3]


@row("function-mixed-output-devices")
@pytest.mark.parametrize("caller", ["client:0", "worker:0"])
def test_mixed_outputs(start, caller):
    client = workers(start, 3)
    variable = client.variable(1, "worker:1")
    both = client.function(lambda x: (client.op("AddV2", x, 1), client.op("AddV2", variable, 1)))
    near, far = both.on(caller)(client.tensor([1]))
    assert (near.numpy().tolist(), near.task, far.numpy(), far.task) == ([2], caller, 2, "worker:1")


@row("worker-reads-client-variable")
def test_worker_reads_client_variable(start):
    client = workers(start, 1)
    variable = client.variable(0)
    assert client.function(lambda: client.op("AddV2", variable, 1, task="worker:0")).on("worker:0")().numpy() == 1


@row("remote-call-op")
def test_remote_call(start):
    client = workers(start, 1)
    add_one = client.function(lambda x: client.op("AddV2", x, [1])).concrete(client.tensor(0))
    target = "/job:worker/replica:0/task:0/device:CPU:0"
    call = client.function(lambda x: client.op("RemoteCall", target, [x], attrs={"f": add_one, "Tout": ["int32"]}))
    assert call(client.tensor(1)).numpy().tolist() == [2]


@row("function-returns-remote-argument")
def test_returns_argument(start):
    client = workers(start, 3)
    assert client.function(lambda x: x).on("worker:1")(client.tensor([2, 1], "worker:0")).numpy().tolist() == [2, 1]


@row("function-spans-two-workers")
@pytest.mark.parametrize("caller", ["client:0", "worker:0"])
def test_spans_two_workers(start, caller):
    client = workers(start, 3)
    variable = client.variable(1, "worker:1")
    total = client.function(lambda x: client.op("AddV2", client.op("AddV2", x, variable, task="worker:0"), 1))
    assert total.on(caller)(client.tensor([1])).numpy().tolist() == [3]


@row("while-loop-spans-workers")
def test_while_loop(start):
    import tensorflow as tf

    @tf.function(autograph=False)
    def total(x, variable):
        def body(turn, _):
            with tf.device("/job:worker/replica:0/task:0"):
                return turn + 1, x + variable + 1

        return tf.while_loop(lambda turn, _: turn < 1, body, [0, x])[1]

    client = workers(start, 3)
    loaded = client.load_function(total.get_concrete_function(tf.constant([1]), tf.Variable(0)))
    assert loaded.on("worker:0")([1], client.variable(1, "worker:1")).numpy().tolist() == [3]


@row("side-effects-keep-order")
def test_side_effects_keep_order(start, asynchronous):
    client = workers(start, 3, asynchronous=asynchronous)
    variable = client.variable([1.0], "worker:1")

    @client.function
    def slow():
        big = client.op("RandomUniform", [1500, 1500], task="worker:0", attrs={"dtype": "float32"})
        nothing = client.op("Minimum", client.op("Sum", client.op("MatMul", big, big), [0, 1]), [0.0])
        variable.assign_add(client.op("AddV2", nothing, 2))

    @client.function
    def quick():
        variable.assign_add([3.0])
        return client.op("AddV2", variable, 1, task="worker:2")

    slow.on("worker:0")()
    assert quick.on("worker:2")().numpy().tolist() == [7]


@row("ambiguous-device-rejected")
def test_ambiguous_device(start):
    with raises("INVALID_ARGUMENT", match="exactly one device"):
        workers(start, 3).load_function(identity_on("/job:worker"))(1.0)


@row("partial-device-inherits-caller")
def test_partial_device(start):
    negate = start({"worker": 2, "ps": 2}).connect().load_function(identity_on("/cpu:0"))
    assert negate.on("worker:1")(1.0).device == "/job:worker/replica:0/task:1/device:CPU:0"
    assert negate.on("ps:1")(1.0).device == "/job:ps/replica:0/task:1/device:CPU:0"


@row("function-shape-error-at-trace")
def test_shape_error_at_trace(start):
    with pytest.raises(ValueError, match="Dimensions must be equal"):
        matmul_function(workers(start, 1), "worker:0")(np.ones((2, 3)), np.ones((2, 2)))


@row("device-filters-hide-peers")
def test_device_filters(start):
    cluster = start({"worker": 2, "ps": 2})
    client = cluster.connect(device_filters={"worker": ["/job:ps"], "ps": ["/job:worker"]})
    first, second = client.variable(0, "ps:0"), client.variable(10, "ps:1")

    @client.function
    def step():
        first.assign_add(1)
        second.assign_sub(2)
        return client.op("AddV2", first, second)

    assert [step.on(task)().numpy() for task in ("worker:0", "worker:1")] == [9, 8]
    for task in ("ps:0", "ps:1"):
        with raises("INVALID_ARGUMENT", match="unknown device"):
            step.on(task)()
    assert [step.on(task)().numpy() for task in ("worker:0", "worker:1")] == [7, 6]


@row("operation-timeout")
def test_timeout(start):
    client = workers(start, 1, timeout=0.01)
    with client.options(timeout=60):
        queue = new_queue(client, "worker:0")
    with raises("DEADLINE_EXCEEDED"):
        client.function(lambda: dequeue(client, queue)).on("worker:0")()


@row("cancel-before-run")
def test_cancel_before_run(start):
    client = workers(start, 3, asynchronous=True)
    queue = new_queue(client, "worker:1").wait()
    take = client.function(lambda: dequeue(client, queue)).on("worker:1")
    running, waiting = take(), take()
    waiting.cancel()
    with raises("CANCELLED") as caught:
        waiting.numpy()
    assert not caught.value.outcome_unknown
    running.cancel()


@row("cancel-during-run")
def test_cancel_during_run(start):
    client = workers(start, 3)
    queue = new_queue(client, "worker:1")
    canceller, began = threading.Timer(0.5, client.cancel), time.monotonic()
    canceller.start()
    with raises("CANCELLED"):
        client.function(lambda: dequeue(client, queue)).on("worker:1")()
    assert time.monotonic() - began >= 0.5
    canceller.join()


@row("iterator-end-then-clear-error")
@pytest.mark.parametrize("form", ["until-error", "then-wait", "together"])
def test_iterator_end(start, form):
    client = workers(start, 1, asynchronous=form == "then-wait")
    structure = {"output_types": ["float32"], "output_shapes": [[]]}
    dataset = client.op("TensorSliceDataset", [[1.0, 2.0]], task="worker:0", attrs={"output_shapes": [[]]})
    iterator = client.op("AnonymousIteratorV3", task="worker:0", attrs=structure)
    client.op("MakeIterator", dataset, iterator)
    variable = client.variable(1.0, "worker:0")
    step = client.function(lambda: variable.assign_add(client.op("IteratorGetNext", iterator, attrs=structure)))
    with raises("OUT_OF_RANGE"):
        if form == "together":
            with client.together():
                for _ in range(3):
                    step.on("worker:0")()
        else:
            for _ in range(3):
                step.on("worker:0")()
            client.wait()
    assert variable.numpy() == 4.0
