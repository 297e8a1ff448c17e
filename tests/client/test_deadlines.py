"""Under every fault, every kind of call ends on time, spares other tasks, and works again afterwards."""

import contextlib
import time
from types import SimpleNamespace

import numpy as np
import pytest
from support import dequeue, new_queue, raises

from cluster import RemoteError
from cluster.client.client import session_of
from cluster.native.context import Context

FAULTS = {
    "pause": (lambda c: c.pause("ps:0"), "DEADLINE_EXCEEDED", "ps:0 is paused"),
    "kill": (lambda c: c.kill("ps:0"), "UNAVAILABLE", "ps:0 is dead"),
    "partition": (lambda c: c.partition("client:0", "ps:0"), "UNAVAILABLE", "ps:0 is cut off from client:0"),
    "delay": (lambda c: c.delay("client:0", "ps:0", "1h"), "DEADLINE_EXCEEDED", "delay client:0 <-> ps:0"),
    "bandwidth": (lambda c: c.limit_bandwidth("client:0", "ps:0", 1), "DEADLINE_EXCEEDED", "limit_bandwidth"),
    "fail_rpc": (lambda c: c.fail_rpc("ps:0", code="INTERNAL"), "INTERNAL", "fail_rpc on ps:0"),
}
CALLS = {
    "op": lambda w: w.client.op("Neg", w.tensor).wait(),
    "fetch": lambda w: w.tensor.numpy(),
    "copy": lambda w: w.tensor.to("worker:0").wait(),
    "function": lambda w: w.function().wait(),
    "write": lambda w: (w.variable.assign(7), w.client.wait()),
}


@contextlib.contextmanager
def on_time(timeout):
    began = time.monotonic()
    yield
    assert time.monotonic() - began < timeout + 1


@pytest.fixture(scope="module")
def cluster(tf_cluster_factory):
    with tf_cluster_factory({"worker": 1, "ps": 1}, network="proxied") as started:
        yield started


@pytest.fixture
def world(cluster, asynchronous):
    client = cluster.connect(asynchronous=asynchronous)
    variable = client.variable(7, "ps:0")
    function = client.function(lambda: variable.read().to("worker:0"))
    function().wait()
    yield SimpleNamespace(
        client=client,
        variable=variable,
        function=function,
        tensor=variable.read().wait(),
        other=client.variable(1, "worker:0"),
    )
    session_of(client).close()
    cluster.undo()
    if cluster.tasks["ps:0"].state == "dead":
        cluster.restart("ps:0")


@pytest.mark.parametrize("call", [*CALLS, "update", "close"])
@pytest.mark.parametrize("fault", FAULTS)
def test_matrix(cluster, world, fault, call):
    inject, code, cause = FAULTS[fault]
    inject(cluster)
    newcomer = None
    timeout = 0.15 if code == "DEADLINE_EXCEEDED" else 5
    with world.client.options(timeout=timeout):
        if call in CALLS:
            with on_time(timeout), raises(code, match=cause) as caught:
                CALLS[call](world)
            assert caught.value.task == "ps:0"
        elif call == "update":
            newcomer = cluster.add("worker")
            with on_time(timeout), contextlib.suppress(RemoteError):
                world.client.tensor(1, newcomer).numpy()
        else:
            with world.client.options(asynchronous=True):
                world.variable.assign(7)
            with on_time(timeout), raises(code):
                world.client.close()
            return
    assert world.other.numpy() == world.client.op("Abs", -1, task="worker:0").numpy() == 1
    cluster.undo()
    if fault != "kill":
        assert world.variable.numpy() == world.function().numpy() == world.tensor.numpy() == 7
    if newcomer:
        assert world.other.read().to(newcomer).numpy() == 1
        cluster.remove(newcomer)


@pytest.mark.parametrize("verb", ["kill", "restart"])
def test_death_ends_a_call_in_flight(start, verb):
    cluster = start()
    client = cluster.connect(timeout=None, asynchronous=True)
    waiting = dequeue(client, new_queue(client, "worker:0"))
    getattr(cluster, verb)("worker:0")
    with raises("UNAVAILABLE", match="worker:0 (is dead|was restarted)") as caught:
        waiting.numpy()
    assert caught.value.outcome_unknown


def test_write_of_unknown_outcome_is_not_repeated(start):
    cluster = start()
    client = cluster.connect()
    variable, one = client.variable(0, "worker:0"), client.tensor(1, "worker:0")
    with (
        cluster.pause("worker:0"),
        client.options(timeout=1),
        raises("DEADLINE_EXCEEDED", match="outcome is unknown"),
    ):
        variable.assign_add(one)
    assert variable.numpy() == 1


def test_failing_component_ends_a_parallel_call_at_once(start):
    client = start().connect(timeout=None)
    queue = new_queue(client, "worker:0")
    with raises("INVALID_ARGUMENT", match="assertion failed"):
        client.parallel("worker").run(
            lambda task: dequeue(client, queue) if task == "worker:0" else client.op("Assert", False, ["no"], task=task)
        )


def test_thousands_of_calls_to_a_paused_task_take_few_threads(start):
    import threading

    cluster = start()
    client = cluster.connect(asynchronous=True)
    tensor, before = client.tensor(1, "worker:0"), threading.active_count()
    with cluster.pause("worker:0"):
        results = [client.op("Neg", tensor) for _ in range(2000)]
        assert threading.active_count() < before + 10
    assert np.all([result.numpy() == -1 for result in results[::100]])


def test_a_task_that_dies_while_a_function_is_registered_fails_the_call(start, monkeypatch):
    cluster = start({"worker": 1})
    client, flush_stream = cluster.connect(timeout=20), Context.flush_stream

    def flush_after_a_kill(context, device):
        cluster.kill("worker:0")
        flush_stream(context, device)

    monkeypatch.setattr(Context, "flush_stream", flush_after_a_kill)
    with raises("UNAVAILABLE", match="worker:0 is dead"):
        client.function(lambda x: client.op("Neg", x)).on("worker:0")(1)
