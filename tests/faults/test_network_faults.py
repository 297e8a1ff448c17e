import time

import numpy as np
import psutil
import pytest
from support import dequeue, eventually, new_queue, port_of, raises

from cluster import ConfigError, RemoteError
from cluster.client.client import session_of


@pytest.fixture(scope="module")
def shared(tf_cluster_factory, pytestconfig):
    options = {"network": "proxied", "in_process": pytestconfig.getoption("--in-process")}
    with tf_cluster_factory({"worker": 2, "ps": 1}, **options) as cluster:
        yield cluster


@pytest.fixture
def world(shared):
    client = shared.connect()
    yield shared, client, client.variable(1.0, "ps:0")
    shared.undo()
    client.close()


def seconds(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began


def test_cut_fails_only_work_that_needs_the_link(world):
    cluster, client, variable = world
    fetch_to = client.function(lambda task: variable.read().to(task))
    with cluster.partition("worker:0", "ps:0"):
        for blocked in (
            lambda: variable.read().to("worker:0"),
            lambda: fetch_to("worker:0"),
            lambda: client.tensor(1, "worker:0").to("ps:0"),
        ):
            with raises("UNAVAILABLE", match="(worker:0 is cut off from ps:0|ps:0 is cut off from worker:0)"):
                blocked()
        assert fetch_to("worker:1").to("worker:0").numpy() == variable.numpy() == 1
        cluster.remove(cluster.add("worker"))
    assert fetch_to("worker:0").numpy() == 1


def test_task_that_calls_a_function_needs_its_links(world, in_process):
    cluster, client, variable = world
    bump = client.function(lambda: variable.assign_add(1))
    with cluster.partition("worker:0", "ps:0"):
        if in_process:
            # In one process, the proxy takes such a call for the client's.
            bump.on("worker:0")()
        else:
            with raises("UNAVAILABLE"):
                bump.on("worker:0")()
    assert variable.numpy() == 1 + in_process


def test_one_way_and_groups(world):
    cluster, client, variable = world
    with cluster.partition("worker", ["ps:0"], one_way=True):
        assert client.tensor(2, "worker:1").to("ps:0").numpy() == 2
        for task in ("worker:0", "worker:1"):
            with raises("UNAVAILABLE"):
                variable.read().to(task)


def test_cut_hits_one_client_and_defers_its_updates(world):
    cluster, client, variable = world
    with cluster.connect() as other:
        theirs = other.variable(2.0, "ps:0")
        first, second = cluster.partition("client:0", "ps:0"), cluster.partition("ps", "client:0")
        newcomer = cluster.add("worker")
        first.undo()
        with raises("UNAVAILABLE", match="ps:0 is cut off from client:0"):
            variable.numpy()
        with raises("UNAVAILABLE", match="ps:0 is cut off from client:0"):
            client.tensor(1, newcomer)
        assert theirs.read().to(newcomer).numpy() == 2
        second.undo()
    assert variable.read().to(newcomer).numpy() == 1
    cluster.remove(newcomer)


@pytest.mark.parametrize("method", ["UpdateContext", "KeepAlive"])
def test_failing_update_rpcs_cost_no_variable(world, method):
    cluster, client, variable = world
    with cluster.fail_rpc("ps:0", method, times=1):
        newcomer = cluster.add("worker")
        with raises("UNAVAILABLE", match=method):
            client.tensor(1, newcomer)
        assert variable.numpy() == 1
    cluster.remove(newcomer)
    assert variable.numpy() == 1


def test_an_update_that_had_begun_before_the_fault_waits_for_its_undo(world, monkeypatch):
    cluster, client, variable = world
    # As for a client in another process, which has not heard of the fault yet.
    monkeypatch.setattr(type(cluster.state), "update_obstacle", lambda *_: None)
    with cluster.fail_rpc("ps:0", "UpdateContext"), client.options(timeout=0.1):
        newcomer = cluster.add("worker")
    assert variable.read().to(newcomer).numpy() == 1
    cluster.remove(newcomer)


def test_delay_and_bandwidth(world):
    cluster, client, variable = world
    with cluster.delay("client:0", "ps:0", seconds=0.1):
        assert seconds(variable.read) >= 0.2
    with cluster.limit_bandwidth("ps:0", "worker:0", "1MB", one_way=True):
        block = client.tensor(np.zeros(300_000, np.uint8), "ps:0")
        assert seconds(lambda: block.to("worker:0")) >= 0.3
    cluster.delay("client:0", "ps:0", "1h")
    with client.options(asynchronous=True):
        held = variable.read()
    cluster.heal()
    assert held.numpy() == 1


@pytest.mark.parametrize(
    ("options", "pattern"),
    [({"times": 2}, "xx..."), ({"nth": 3}, "..x.."), ({"nth": 2, "times": 3}, ".xxx."), ({}, "xxxxx")],
)
@pytest.mark.parametrize("method", ["RecvTensor", "enqueue", "StreamingEnqueue"])
def test_fail_rpc_counts(world, method, options, pattern):
    cluster, _, variable = world
    tensor = variable.read()
    call = tensor.numpy if method == "RecvTensor" else variable.read
    with cluster.fail_rpc("ps:0", method, code="NOT_FOUND", **options):
        for mark in pattern:
            if mark == "x":
                with raises("NOT_FOUND") as caught:
                    call()
                assert (caught.value.task, caught.value.outcome_unknown) == ("ps:0", False)
            else:
                call()


def test_fail_rpc_counts_messages_of_a_stream(world):
    import grpc

    cluster, client, _ = world
    empty_enqueue = b"\x09" + session_of(client).connection.context.id.to_bytes(8, "little")
    answers = []
    with (
        cluster.fail_rpc("ps:0", "StreamingEnqueue", "ABORTED", nth=3),
        grpc.insecure_channel(cluster.addresses["ps"][0]) as channel,
    ):
        stream = channel.stream_stream("/tensorflow.eager.EagerService/StreamingEnqueue")
        with pytest.raises(grpc.RpcError) as caught:
            for answer in stream(iter([empty_enqueue] * 5), timeout=30):
                answers.append(answer)
    assert (len(answers), caught.value.code()) == (2, grpc.StatusCode.ABORTED)


def test_reset_breaks_connections_and_calls_in_flight(world):
    cluster, client, variable = world

    def connections():
        front = port_of(cluster.addresses["ps"][0])
        return {
            c.laddr
            for c in psutil.Process().net_connections()
            if c.raddr and c.raddr.port == front and c.status == "ESTABLISHED"
        }

    queue, before = new_queue(client, "ps:0"), connections()
    with client.options(asynchronous=True):
        waiting = dequeue(client, queue)
    cluster.reset_connections("client:0", "ps:0")
    with raises("UNAVAILABLE") as caught:
        waiting.numpy()
    assert caught.value.outcome_unknown
    assert eventually(lambda: before - connections())
    assert variable.numpy() == 1


def test_function_made_while_a_task_was_cut_off_reaches_it(world):
    cluster, client, _ = world
    negate = client.function(lambda: client.op("Neg", 1, task="worker:1"))
    with cluster.partition("client:0", "worker:0"):
        assert negate.on("worker:1")().numpy() == -1
    cluster.reset_connections("client:0", "worker:0")
    assert negate.on("worker:0")().numpy() == -1


def test_bad_faults_are_refused(world, start):
    cluster, _, _ = world
    for inject, reason in [
        (lambda: start().partition("worker:0", "worker:1"), 'network="proxied"'),
        (lambda: cluster.partition("ps:0", "ps"), "two different ends"),
        (lambda: cluster.fail_rpc("ps:0", "RecieveTensor"), "did you mean 'RecvTensor'"),
        (lambda: cluster.fail_rpc("ps:0", times=0), "at least 1"),
        (lambda: cluster.delay("ps:0", "worker", -1), "not a duration"),
        (lambda: cluster.limit_bandwidth("ps:0", "worker", "8Mb"), "not a rate in bytes"),
    ]:
        with pytest.raises(ConfigError, match=reason):
            inject()
    assert cluster.faults == []


def test_calls_into_a_black_hole_get_no_answer_until_the_undo(start):
    cluster = start({"worker": 2}, network="proxied")
    client = cluster.connect()
    variable, tensor = client.variable(1.0, "worker:0"), client.tensor(2.0, "worker:0")
    with cluster.black_hole("client:0", "worker:0"):
        with client.options(timeout=0.3), raises("DEADLINE_EXCEEDED", match="worker:0 is cut off from client:0"):
            variable.numpy()
        assert client.op("Neg", 1, task="worker:1").numpy() == -1
        with client.options(asynchronous=True):
            waiting = client.op("Neg", tensor)
        with client.options(timeout=0.3), raises("DEADLINE_EXCEEDED"):
            waiting.wait()
    assert (waiting.numpy(), variable.numpy()) == (-2, 1)
    with cluster.black_hole("worker:1", "worker:0", one_way=True):
        assert client.tensor(3, "worker:1").to("worker:0").numpy() == 3
        with client.options(timeout=0.3), raises("DEADLINE_EXCEEDED"):
            tensor.to("worker:1")
    assert tensor.to("worker:1").numpy() == 2


def test_a_seed_fails_the_same_requests_each_time(start):
    cluster = start({"worker": 1}, network="proxied")
    client = cluster.connect()

    def fails():
        try:
            client.op("Neg", 1, task="worker:0")
        except RemoteError:
            return True
        return False

    def pattern(seed):
        with cluster.fail_rpc("worker:0", probability=0.3, seed=seed):
            return [fails() for _ in range(60)]

    first = pattern(1)
    assert first == pattern(1) != pattern(2)
    assert 5 < sum(first) < 40
