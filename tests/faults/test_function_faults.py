import os
import time

import pytest
from support import dequeue, eventually, new_queue, raises

from cluster import ClusterError, Code

JOBS = {"worker": 2, "ps": 1}
verbs = pytest.mark.parametrize("verb", ["fail_graph_pass", "fail_kernel"])


@pytest.fixture
def world(start):
    cluster = start(JOBS)
    client = cluster.connect()
    variable = client.variable(2.0, "ps:0")

    @client.function
    def double():
        x = variable.read(name="read0")
        return client.op("AddV2", x, x, task="worker:1", name="add0").to("worker:0")

    return cluster, client, double


@verbs
@pytest.mark.parametrize("caller", ["client:0", "ps:0", "worker:0"])
def test_failure_happens_in_the_task(world, verb, caller, in_process, capfd):
    cluster, _, double = world
    assert double.on(caller)().numpy() == 4
    pid = cluster.tasks["ps:0"].pid
    with getattr(cluster, verb)("ps:0", code="data_loss", message="boom"), raises("DATA_LOSS") as caught:
        double.on(caller)()
    assert f"on ps:0, pid {pid}]" in str(caught.value)
    assert (caught.value.task, pid == os.getpid()) == ("ps:0", in_process)
    log = capfd.readouterr().err if in_process else cluster.logs("ps:0")
    assert f"fails on ps:0 in pid {pid}: 'boom'" in log
    assert double.on(caller)().numpy() == 4


def test_every_code_arrives_as_itself(world):
    cluster, _, double = world
    for code in [*Code] * 3:
        with cluster.fail_graph_pass("ps:0", code=code), raises(code):
            double()


@verbs
def test_only_functions_with_a_node_there_fail(world, verb):
    cluster, client, double = world
    elsewhere = client.function(lambda: client.op("Neg", 1, task="worker:0"))
    with getattr(cluster, verb)("ps:0"):
        assert elsewhere().numpy() == elsewhere.on("ps:0")().numpy() == client.op("Neg", 1, task="ps:0").numpy() == -1
    with getattr(cluster, verb)("ps:0", node="add0"):
        assert double().numpy() == 4
        with getattr(cluster, verb)("worker:1", node="add0"), raises("INTERNAL") as caught:
            double()
    assert caught.value.task == "worker:1"


def test_other_parts_are_cancelled(world):
    cluster, client, _ = world
    queue = new_queue(client, "worker:0")
    blocked = client.function(lambda: (dequeue(client, queue), client.op("Neg", 1.0, task="ps:0")))
    began = time.monotonic()
    with cluster.fail_graph_pass("ps:0"), raises("INTERNAL"):
        blocked()
    assert time.monotonic() - began < 30

    def stays_in_queue():
        client.op("QueueEnqueueV2", queue, 1.0)
        return client.op("QueueSizeV2", queue).numpy()

    assert eventually(stays_in_queue)


def test_node_inside_a_called_function(world):
    cluster, client, double = world
    outer = client.function(lambda: client.op("Neg", double()))
    with cluster.fail_graph_pass("ps:0", node="read0"), raises("INTERNAL"):
        outer()
    assert outer().numpy() == -4


def test_fault_outlives_a_restart(world):
    cluster, client, _ = world
    negate = client.function(lambda: client.op("Neg", 1, task="worker:1"))
    with cluster.fail_graph_pass("worker:1"):
        cluster.restart("worker:1")
        with raises("INTERNAL"):
            negate()
    assert negate().numpy() == -1


def test_refusal_where_the_self_test_fails(world, monkeypatch):
    cluster, _, double = world
    monkeypatch.setattr("cluster.hosts.local._graph_pass_verdict", ["it was killed by SIGSEGV"])
    with pytest.raises(ClusterError, match=r"SIGSEGV.*fail_kernel"):
        cluster.fail_graph_pass("ps:0")
    assert (cluster.faults, double().numpy()) == ([], 4)
