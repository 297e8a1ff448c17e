import numpy as np
from rows import peers, row, workers
from support import MM, M, raises


@row("remote-matmul-explicit-copy")
def test_explicit_copy(start, asynchronous):
    _, client = peers(start, 2, asynchronous=asynchronous, explicit_placement=True)
    a, b = (client.tensor(M).to("worker:1") for _ in range(2))
    assert client.op("MatMul", a, b, task="worker:1").numpy().tolist() == MM
    with raises("INVALID_ARGUMENT"):
        client.op("MatMul", a, client.tensor(M), task="worker:1").numpy()


@row("silent-copy-op-third-task")
def test_silent_copy(start, asynchronous):
    _, client = peers(start, 3, asynchronous=asynchronous)
    product = client.op("MatMul", client.tensor(M), client.tensor(M, "worker:2"), task="worker:1")
    assert product.task == "worker:1"
    assert product.to("worker:0").numpy().tolist() == MM


@row("silent-copy-op-local-mirror", differs=True)
def test_no_mirror_is_kept(start, asynchronous):
    cluster, client = peers(start, 3, asynchronous=asynchronous)
    remote = client.tensor(M, "worker:2")
    assert client.op("MatMul", client.tensor(M), remote, task="worker:0").numpy().tolist() == MM
    cluster.kill("worker:2")
    with raises("UNAVAILABLE"):
        remote.numpy()


@row("streaming-many-ops")
def test_many_ops(start):
    client = workers(start, 1, asynchronous=True)
    ones, total = client.tensor(np.ones((3, 3)), "worker:0"), client.tensor(np.zeros((3, 3)), "worker:0")
    for count in range(200):
        total = client.op("AddV2", total, ones)
        assert count % 10 or total.shape == (3, 3)
    assert (total.numpy() == 200).all()


@row("remote-op-shape-error")
def test_shape_error(start):
    with raises("INVALID_ARGUMENT", match="Dimensions must be equal"):
        workers(start, 1).op("MatMul", np.ones((2, 3)), np.ones((2, 2)), task="worker:0")


@row("deferred-error-per-executor")
def test_deferred_error(start):
    client = workers(start, 1, asynchronous=True)
    client.op("Div", 3, 0, task="worker:0")
    with client.options(asynchronous=False):
        assert client.op("Div", 4, 2, task="worker:0").numpy() == 2
    with raises("INVALID_ARGUMENT", match="division by zero"):
        client.wait()


@row("delete-context-with-rpcs-in-flight")
def test_drop_everything_in_flight(start, asynchronous):
    cluster, client = peers(start, 2, asynchronous=asynchronous, explicit_placement=True)
    big = client.tensor(np.ones((100, 100)), "worker:1")
    client.op("MatMul", big, big)
    del big, client
    cluster.stop()
    assert cluster.tasks["worker:1"].state == "dead"
