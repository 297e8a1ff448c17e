"""A cluster behaves the same whether this process owns it or is attached to it."""

import pytest
from support import raises, up

from cluster import Cluster, ClusterError, ConfigError


@pytest.fixture(params=["owned", "attached"])
def cluster(request, start):
    if request.param == "owned":
        yield start({"worker": 2}, network="proxied")
    else:
        with up("-j", "worker=2", "--network", "proxied"), Cluster.attach() as attached:
            yield attached


def test_membership(cluster):
    client, first = cluster.connect(), cluster.tasks["worker:0"]
    lost = client.tensor(1, "worker:0")
    assert cluster.add("worker").name == "worker:2"
    assert cluster.restart("worker:0").address == first.address != cluster.replace("worker:0").address
    cluster.remove("worker:1")
    assert (first.state, list(cluster.tasks)) == ("dead", ["worker:0", "worker:2"])
    assert client.op("Neg", client.tensor(1, "worker:2"), task="worker:0").numpy() == -1
    with raises("FAILED_PRECONDITION", match="restarted"):
        lost.numpy()
    assert [cluster.kill("worker:2"), cluster.kill("worker:2")] == ["killed", "already dead"]
    assert "serving worker:0" in cluster.logs("worker:0")
    with pytest.raises(ConfigError, match="worker:1"):
        cluster.kill("worker:1")


def test_faults(cluster):
    client = cluster.connect()
    negate = client.function(lambda: client.op("Neg", 1, task="worker:0"))
    for inject, code in (
        (lambda: cluster.pause("worker:0"), "DEADLINE_EXCEEDED"),
        (lambda: cluster.partition("client:0", "worker"), "UNAVAILABLE"),
        (lambda: cluster.black_hole("client:0", "worker:0"), "DEADLINE_EXCEEDED"),
        (lambda: cluster.delay("client:0", "worker:0", "1m", jitter="1s"), "DEADLINE_EXCEEDED"),
        (lambda: cluster.fail_rpc("worker:0", code="DATA_LOSS"), "DATA_LOSS"),
    ):
        fault = inject()
        assert list(map(str, cluster.faults)) == [str(fault)]
        with client.options(timeout=0.3 if code == "DEADLINE_EXCEEDED" else 60), raises(code):
            client.op("Neg", 1, task="worker:0")
        cluster.undo()
        assert negate().numpy() == -1
    with cluster.fail_kernel("worker:0", "UNIMPLEMENTED"), raises("UNIMPLEMENTED"):
        negate()
    cluster.reset_connections("client:0", "worker:0")
    assert [event.active for event in cluster.events if hasattr(event, "active")] == [True, False] * 7


def test_down(cluster):
    task = cluster.tasks["worker:0"]
    cluster.down()
    assert cluster.state.stopped and task.state == "dead"
    with pytest.raises(ClusterError, match="stopped"):
        cluster.add("worker")
