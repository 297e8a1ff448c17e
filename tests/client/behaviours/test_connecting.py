import pytest
from rows import peers, row
from support import MM, M, raises

from cluster import Cluster, ConfigError

JOBS = {"worker": 2, "ps": 2}


@row("switch-to-new-cluster")
def test_switch(start, asynchronous):
    _, client = peers(start, 2, job="localhost", asynchronous=asynchronous)
    assert client.op("MatMul", M, M, task="localhost:1").numpy().tolist() == MM
    client.switch(start({"worker": {1: None}}), name="worker:0")
    with raises("INVALID_ARGUMENT"):
        client.tensor(M).to("localhost:1")
    assert client.op("MatMul", client.tensor(M, "worker:0"), M, task="worker:1").numpy().tolist() == MM


@row("rename-local-job", differs=True)
@pytest.mark.parametrize("first", ["abc", "localhost"])
def test_rename(start, first):
    cluster = start({"worker": 1})
    client = cluster.connect(name=f"{first}:0")
    before = client.variable(1.0)
    client.switch(cluster, name="def:0")
    after = client.variable(1.0)
    assert [variable.device.split("/")[1] for variable in (before, after)] == [f"job:{first}", "job:def"]
    with raises("FAILED_PRECONDITION"):
        before.numpy()


@row("connect-twice")
def test_connect_twice(start):
    import tensorflow as tf

    cluster = start(JOBS)
    cluster.attach_tensorflow()
    cluster.attach_tensorflow()
    with tf.device("/job:ps/task:1"):
        assert "/job:ps/replica:0/task:1" in tf.add(1, 1).device


@row("connect-inside-other-device-scope", differs=True)
def test_connect_inside_scope(start):
    import tensorflow as tf

    cluster = start(JOBS)
    cluster.attach_tensorflow()
    with tf.device("/job:worker/task:1"):
        cluster.attach_tensorflow()
        assert "/job:worker/replica:0/task:1" in tf.add(1, 1).device


@row("connect-local-master", differs=True)
def test_empty_cluster():
    with pytest.raises(ConfigError, match="at least one job"):
        Cluster({})


@row("connect-in-graph-mode")
def test_graph_mode(start):
    import tensorflow as tf

    cluster = start(JOBS)
    with tf.Graph().as_default(), pytest.raises(ValueError, match="eager"):
        cluster.attach_tensorflow()


@row("connect-without-default-device")
def test_no_default_device(start):
    import tensorflow as tf

    start(JOBS).attach_tensorflow()
    variable = tf.Variable(0)
    variable.assign_add(1)
    assert "/job:localhost" in variable.device
    assert variable.numpy() == 1


@row("check-alive")
def test_check_alive(start):
    cluster, client = peers(start, 3)
    client.close()
    with pytest.raises(ValueError, match="closed"):
        client.is_alive("worker:1")
    client.switch(cluster)
    assert client.is_alive("worker:0")
    assert client.is_alive("worker:1")
    with raises("INVALID_ARGUMENT"):
        client.is_alive("worker:10")


@row("reset-to-local-only", differs=True)
def test_closed_client_is_not_local(start):
    client = start({"worker": 2}).connect()
    client.close()
    with raises("FAILED_PRECONDITION"):
        client.op("AddV2", 1, 1)


@row("share-variable-across-contexts")
def test_shared_variable(start):
    cluster, first = peers(start, 3)
    second = cluster.connect(name="worker:0")
    first.variable(1.2, "worker:1", shared_name="v")
    value = second.variable(None, "worker:1", shared_name="v").numpy()
    assert (value.dtype, value) == ("float32", pytest.approx(1.2))
    assert all("/job:worker/replica:0/task:1/device:CPU:0" in client.devices for client in (first, second))


@row("share-variable-survives-update")
@pytest.mark.parametrize("timeout", [60, 300])
def test_shared_variable_survives(start, timeout):
    cluster, first = peers(start, 3, timeout=timeout)
    second = cluster.connect(name="worker:0", timeout=timeout)
    first.variable(1.2, "worker:2", shared_name="v")
    cluster.replace("worker:1")
    assert second.variable(None, "worker:2", shared_name="v").numpy() == pytest.approx(1.2)


@row("single-host-server-def")
def test_single_host(start):
    cluster = start({"worker": {1: None}})
    narrow = cluster.connect(tasks=["worker:1"])
    narrow.variable(1.2, "worker:1", shared_name="v")
    cluster.add("worker")
    assert len(narrow.devices) == 2
    assert cluster.connect().variable(None, "worker:1", shared_name="v").numpy() == pytest.approx(1.2)
