import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rows import matmul_function, peers, row
from support import MM, M, port_of, raises

from cluster import StartError
from cluster.network.keeper import PortKeeper

ONES = np.ones((2, 2), np.float32)


def is_twos(tensor):
    return tensor.numpy().tolist() == [[2, 2], [2, 2]]


def square(client, task, source="worker:1"):
    ones = client.tensor(ONES, source)
    return client.op("MatMul", ones, ones, task=task)


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


def repeat(times, job, lock=None):
    def loop():
        results = []
        for _ in range(times):
            with lock or contextlib.nullcontext():
                results.append(job())
        return results

    return loop


@pytest.fixture
def three(start, asynchronous):
    return peers(start, 3, asynchronous=asynchronous)


@pytest.fixture
def traced(three):
    cluster, client = three
    function, ones = matmul_function(client), client.tensor(ONES)
    assert is_twos(function(ones, ones))
    return cluster, client, lambda task: function.on(task)(ones, ones)


@row("update-unchanged")
def test_unchanged(start, asynchronous):
    cluster, client = peers(start, 2, asynchronous=asynchronous)
    matrix = client.tensor(M, "worker:1")
    assert client.op("MatMul", matrix, matrix).numpy().tolist() == MM
    cluster.remove(cluster.add("worker"))
    assert client.op("MatMul", matrix, matrix).numpy().tolist() == MM


@row("stale-resource-after-replace")
def test_stale_resource(start, asynchronous):
    cluster, client = peers(start, 2, asynchronous=asynchronous)
    local, remote = client.variable(1.0), client.variable(2.0, "worker:1")
    assert remote.numpy() == 2
    cluster.replace("worker:1")
    client.op("DestroyResourceOp", local)
    client.wait()
    with raises("FAILED_PRECONDITION", match="worker:1 was replaced"):
        client.op("DestroyResourceOp", remote)
        client.wait()


@row("failed-update-recovers", differs=True)
def test_task_that_cannot_start_is_never_added(start, asynchronous, monkeypatch):
    cluster, client = peers(start, 2, asynchronous=asynchronous)
    with monkeypatch.context() as patch:
        taken = port_of(cluster.addresses["worker"][0])
        patch.setattr("cluster.hosts.local.PortKeeper", lambda _: PortKeeper(taken))
        with pytest.raises(StartError, match="worker:2 could not start"):
            cluster.add("worker")
    assert list(cluster.tasks) == ["worker:1"]
    assert client.op("MatMul", M, M, task="worker:1").numpy().tolist() == MM


@row("add-task-ops")
def test_add_ops(three):
    cluster, client = three
    old = client.tensor(ONES, "worker:1")
    new = client.tensor(ONES, cluster.add("worker"))
    assert all(is_twos(client.op("MatMul", old, new, task=task)) for task in ("worker:3", "worker:2"))


@row("remove-task-ops")
def test_remove_ops(three):
    cluster, client = three
    cluster.remove("worker:2")
    assert is_twos(square(client, "worker:1"))
    with raises("INVALID_ARGUMENT", match="unknown device"):
        square(client, "worker:2")


@row("replace-task-ops")
def test_replace_ops(three):
    cluster, client = three
    ones = client.tensor(ONES, "worker:1")
    cluster.replace("worker:2")
    assert is_twos(client.op("MatMul", ones, ones, task="worker:2"))


@row("add-task-function")
def test_add_function(traced):
    cluster, client, call = traced
    assert is_twos(call(cluster.add("worker")))
    ones = client.tensor(ONES, "worker:3")
    assert is_twos(matmul_function(client, "worker:1").on("worker:1")(ones, ones))


@row("remove-task-function")
def test_remove_function(traced):
    cluster, _, call = traced
    cluster.remove("worker:2")
    assert is_twos(call("worker:1"))
    with raises("INVALID_ARGUMENT", match="unknown device"):
        call("worker:2")


@row("readd-task-function", differs=True)
def test_readd_function(traced):
    cluster, _, call = traced
    assert is_twos(call(cluster.add("worker")))
    cluster.remove("worker:3")
    assert is_twos(call("worker:1"))
    assert cluster.add("worker").name == "worker:4"
    assert is_twos(call("worker:4"))


@row("replace-task-function")
def test_replace_function(traced):
    cluster, _, call = traced
    assert is_twos(call("worker:2"))
    assert is_twos(call(cluster.replace("worker:2")))


@row("register-functions-during-updates")
def test_register_during_updates(three):
    cluster, client = three
    ones = client.tensor(ONES)
    _, results = together(
        repeat(30, lambda: cluster.replace("worker:2")),
        repeat(30, lambda: is_twos(matmul_function(client).on("worker:1")(ones, ones))),
    )
    assert all(results)


@row("threads-and-updates-locked")
def test_locked_threads(traced):
    cluster, _, call = traced
    lock = threading.Lock()
    *results, _ = together(
        repeat(10, lambda: is_twos(call("worker:1")), lock),
        repeat(10, lambda: is_twos(call("worker:2")), lock),
        repeat(10, lambda: cluster.replace("worker:2"), lock),
    )
    assert results == [[True] * 10] * 2


@row("add-task-distributed-function")
def test_add_distributed_function(three):
    cluster, client = three
    function, ones = matmul_function(client, "worker:2"), client.tensor(ONES, "worker:1")
    assert is_twos(function(ones, ones))
    assert is_twos(function.on(cluster.add("worker"))(ones, ones))


@row("distributed-function-during-resize")
def test_function_during_resize(start):
    cluster, client = peers(start, 3)
    function, ones = matmul_function(client, "worker:2"), client.tensor(ONES, "worker:1")
    resized = threading.Event()

    def resize():
        repeat(10, lambda: cluster.remove(cluster.add("worker")))()
        resized.set()

    def call():
        results = []
        while len(results) < 10 or not resized.is_set():
            results.append(is_twos(function.on("worker:1")(ones, ones)))
        return results

    assert all(together(resize, call)[1])


@row("ps-with-two-executors")
def test_two_threads_during_updates(start):
    cluster, client = peers(start, 5)
    first, second = client.variable(0, "worker:1"), client.variable(0, "worker:2")

    @client.function
    def step():
        first.assign_add(1)
        second.assign_add(2)
        return client.op("AddV2", first, second)

    *results, _ = together(
        repeat(100, lambda: step.on("worker:3")().numpy()),
        repeat(100, lambda: step.on("worker:4")().numpy()),
        repeat(15, lambda: cluster.remove(cluster.add("worker"))),
    )
    assert np.sum(results) > 0
    assert (first.numpy(), second.numpy()) == (200, 400)
