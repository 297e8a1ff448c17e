"""Whatever follows a write sees it, however the write was made and whatever happened to its caller."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import keeps_no_memory, raises

from cluster.client.calls.scheduler import Scheduler

# So that a large product outlasts a short timeout on any machine.
ONE_THREAD_EACH = {"worker": {"tasks": 2, "threads": 1}, "ps": {"tasks": 1, "threads": 1}}


@pytest.fixture(scope="module")
def running(tf_cluster_factory):
    with tf_cluster_factory(ONE_THREAD_EACH, network="proxied") as cluster:
        yield cluster


@pytest.fixture
def client(running):
    with running.connect() as connected:
        yield connected


def slow_one(client, task):
    big = client.op("RandomUniform", [1800, 1800], task=task, attrs={"dtype": "float32"})
    return client.op("Minimum", client.op("Sum", client.op("MatMul", big, big), [0, 1]), 1.0)


def slow_writer(client):
    inner = client.function(lambda variable: variable.assign(slow_one(client, variable.task)))
    return client.function(lambda variable: inner(variable))


def test_nested_function_that_timed_out_stays_ahead(client):
    variable, write = client.variable(0.0, "ps:0"), slow_writer(client)
    write(variable)
    with client.options(timeout=0.03), raises("DEADLINE_EXCEEDED"):
        write(variable)
    variable.assign(-1)
    slow_one(client, "ps:0")
    assert variable.numpy() == -1


def test_parallel_call_that_timed_out_stays_ahead_on_every_task(client):
    device, write = client.parallel("worker"), slow_writer(client)
    variable = device.variable(0.0)
    device.run(lambda _, part: write(part), variable)
    with client.options(timeout=0.03), raises("DEADLINE_EXCEEDED"):
        device.run(lambda _, part: write(part), variable)
    device.op("AssignVariableOp", variable, -1.0)
    device.run(lambda task: slow_one(client, task))
    assert variable.numpy() == [-1, -1]


def test_another_thread_sees_asynchronous_writes(client):
    variable = client.variable(0.0, "ps:0")
    with client.options(asynchronous=True):
        slow_writer(client)(variable)
        variable.assign_add(1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(variable.numpy).result() == 2


def test_read_placed_elsewhere_follows_a_write(client):
    variable = client.variable(0.0, "ps:0")
    with client.options(asynchronous=True):
        variable.assign(slow_one(client, "worker:1"))
        attrs = {"f": client.function(lambda v: v.read()).concrete(variable), "Tout": ["float32"]}
        value = client.op("StatefulPartitionedCall", [variable.handle], task="worker:0", attrs=attrs)
        del attrs
        client._dispatcher.base.sweep_functions()
        assert value.numpy() == 1


def test_ctrl_c_while_a_call_is_entered_blocks_nothing(client, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    variable = client.variable(0, "ps:0")
    with monkeypatch.context() as patch, client.options(asynchronous=True), pytest.raises(KeyboardInterrupt):
        patch.setattr(Scheduler, "_make_ready", interrupt)
        variable.assign(1)
    assert variable.numpy() == 0


def test_implicit_reads_share_one_timeout(running, client):
    variables = [client.variable(1, "ps:0") for _ in range(12)]
    began = time.monotonic()
    with running.delay("client:0", "ps:0", 0.1), client.options(timeout=0.5), raises("DEADLINE_EXCEEDED"):
        client.op("AddN", variables)
    assert time.monotonic() - began < 1.5


@pytest.mark.parametrize(
    ("source", "target", "inject"),
    [
        ("worker:0", "ps:0", lambda c: c.partition("worker:0", "ps:0")),
        ("worker:0", "ps:0", lambda c: c.fail_rpc("worker:0", "RecvTensor")),
        ("worker:0", "ps:0", lambda c: c.fail_rpc("ps:0", "Enqueue")),
        ("worker:0", "client:0", lambda c: c.fail_rpc("worker:0", "RecvTensor")),
        ("client:0", "ps:0", lambda c: c.fail_rpc("client:0", "RecvTensor")),
    ],
    ids=["cut", "pull", "receiver", "download", "upload"],
)
@pytest.mark.slow
def test_transfers_that_fail_halfway_strand_nothing(start, source, target, inject):
    cluster = start(ONE_THREAD_EACH, network="proxied")
    client = cluster.connect()

    def fail_to_send():
        with raises("UNAVAILABLE"):
            client.op("Fill", [5_000_000], np.float32(1), task=source).to(target)

    with inject(cluster):
        assert keeps_no_memory(cluster.tasks[source].pid if source in cluster.tasks else None, fail_to_send, 20e6)
    assert client.tensor(np.ones(10**5), source).to(target).numpy().sum() == 10**5
