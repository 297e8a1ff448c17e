import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import dequeue, enqueue, eventually, is_gone, new_queue, port_of, raises

from cluster import ClusterError, ConfigError

JOBS = {"worker": 2, "ps": 1}


@pytest.fixture
def processes_only(in_process):
    if in_process:
        pytest.skip("needs a process for each task")


@pytest.mark.parametrize(("verb", "past"), [("restart", "restarted"), ("replace", "replaced"), ("remove", "removed")])
def test_handles_of_a_lost_task_say_why(start, asynchronous, verb, past):
    cluster = start(JOBS)
    client = cluster.connect(asynchronous=asynchronous)
    tensor, variable, survivor = (
        client.tensor(1, "worker:1"),
        client.variable(2, "worker:1"),
        client.variable(3, "ps:0"),
    )
    add = client.function(lambda x: client.op("AddV2", x, survivor, task="worker:0"))
    assert add(tensor).numpy() == 4
    uses = [tensor.numpy, variable.numpy, lambda: tensor.to("ps:0").numpy(), lambda: add(tensor).numpy()]
    cluster.kill("worker:1")
    for use in uses:
        with raises("UNAVAILABLE", match="worker:1 is dead") as caught:
            use()
        assert (caught.value.task, caught.value.outcome_unknown) == ("worker:1", False)
    getattr(cluster, verb)("worker:1")
    for use in uses:
        with raises("FAILED_PRECONDITION", match=f"worker:1 was {past}"):
            use()
    assert add.on("worker:0")(client.tensor(10)).numpy() == 13


def test_ports_and_indices(start):
    cluster = start(JOBS)
    first = cluster.tasks["worker:1"]
    cluster.kill(first)
    assert first.state == "dead"
    with socket.socket() as caller, pytest.raises(ConnectionError):
        caller.connect(("127.0.0.1", port_of(first.address)))
        caller.recv(1)
    assert cluster.restart("worker:1").address == first.address
    assert cluster.replace("worker:1").address != first.address
    cluster.remove("worker:1")
    assert [cluster.add(job).name for job in ("worker", "evaluator")] == ["worker:2", "evaluator:0"]
    assert list(cluster.tf_config("ps:0")["cluster"]["worker"]) == ["0", "2"]
    with pytest.raises(ConfigError, match="did you mean 'worker'"):
        cluster.add("wroker")


def test_clients_follow_while_another_task_is_down(start):
    cluster = start(JOBS)
    clients = [cluster.connect(), cluster.connect()]
    variables = [client.variable(5, "ps:0") for client in clients]
    cluster.kill("worker:0")
    cluster.add("worker")
    assert [variable.read().to("worker:2").numpy() for variable in variables] == [5, 5]
    assert cluster.connect().op("Neg", 1, task="worker:2").numpy() == -1


def test_packed_variables_work_after_an_update(start):
    cluster = start(JOBS)
    client = cluster.connect()
    packed = client.pack([client.variable(number, task) for number, task in enumerate(cluster.tasks, 1)])
    total = client.function(lambda each: client.op("AddV2", each.read("worker:1"), each.read("ps:0")))
    assert total(packed).numpy() == 5
    cluster.add("worker")
    assert total.on("worker:2")(packed).numpy() == 5


def test_update_waits_for_a_paused_task(start, processes_only):
    cluster = start(JOBS)
    client = cluster.connect()
    variable = client.variable(5, "ps:0")
    with cluster.pause("ps:0"):
        cluster.add("worker")
        cluster.restart("worker:0")
        for newcomer in ("worker:2", "worker:0"):
            with raises("UNAVAILABLE", match="ps:0 is paused"):
                client.tensor(1, newcomer)
        assert client.tensor(1, "worker:1").numpy() == 1
        latecomer = cluster.connect()
        assert latecomer.tensor(1, "worker:2").numpy() == 1
    assert variable.read().to("worker:2").to("worker:0").numpy() == 5
    assert latecomer.tensor(1, "ps:0").numpy() == 1


def test_update_waits_for_a_paused_successor(start, processes_only):
    cluster = start(JOBS)
    client = cluster.connect()
    tensor = client.tensor(1, "worker:0")
    with cluster.pause("ps:0"):
        cluster.restart("worker:0")
        successor_paused = cluster.pause("worker:0")
    del tensor
    cluster.add("worker")
    with raises("UNAVAILABLE", match="worker:0 is paused"):
        client.tensor(1, "worker:2")
    assert client.tensor(1, "ps:0").numpy() == 1
    successor_paused.undo()
    assert client.tensor(1, "worker:0").to("worker:2").numpy() == 1


def test_pauses_compose(start, processes_only):
    cluster = start(JOBS)
    first, second = cluster.pause("ps:0"), cluster.pause("ps:0")
    first.undo()
    first.undo()
    assert cluster.tasks["ps:0"].state == "paused"
    cluster.restart("ps:0")
    assert (cluster.tasks["ps:0"].state, cluster.faults) == ("running", [])
    with cluster.pause("ps:0"):
        second.undo()
        assert cluster.tasks["ps:0"].state == "paused"
        cluster.kill("ps:0", "term")
    assert cluster.tasks["ps:0"].exit_status == -signal.SIGTERM
    with pytest.raises(ClusterError, match="cannot be paused"):
        cluster.pause("ps:0")


def test_write_that_timed_out_stays_ahead_of_later_ones(start, processes_only):
    cluster = start(JOBS)
    client = cluster.connect()
    variable = client.variable(np.zeros(10**4), "ps:0")
    values = [client.tensor(np.full(10**4, float(number)), "ps:0") for number in range(20)]
    for late, last in zip(values[::2], values[1::2], strict=True):
        with cluster.pause("ps:0"), client.options(timeout=0.02), raises("DEADLINE_EXCEEDED"):
            variable.assign(late)
        variable.assign(last)
        assert np.array_equal(variable.numpy(), last.numpy())


def test_death_is_noticed_and_reported_with_the_log(start, processes_only):
    cluster = start(JOBS)
    client, task = cluster.connect(), cluster.tasks["ps:0"]
    os.kill(task.pid, signal.SIGSEGV)
    assert eventually(lambda: task.state == "dead")
    assert is_gone(task.pid)
    event = cluster.events[-1]
    assert (event.task, event.change, event.detail) == ("ps:0", "died", "was killed by SIGSEGV")
    with raises("UNAVAILABLE", match=r"(?s)ps:0 is dead: it was killed by SIGSEGV.*The log of ps:0 ends"):
        client.tensor(1, "ps:0")


def test_tasks_can_be_restarted_after_their_fork_server_dies(start, processes_only):
    import psutil

    cluster = start({"worker": {"tasks": 1, "env": {"OWN_FORK_SERVER": "yes"}}})
    client, task = cluster.connect(), cluster.tasks["worker:0"]
    psutil.Process(task.pid).parent().kill()
    assert eventually(lambda: task.state == "dead" and is_gone(task.pid))
    cluster.restart(task)
    assert client.tensor(1, task).numpy() == 1


def test_in_process_pause_is_refused(start, in_process):
    if not in_process:
        pytest.skip("runs in the in-process batch")
    with pytest.raises(ConfigError, match="threads of this very process"):
        start().pause("worker:0")


@pytest.mark.slow
def test_many_copies_both_ways_at_once_do_not_deadlock(start):
    client = start({"worker": 2}).connect(timeout=20)
    tensors = [client.tensor(number, f"worker:{number}") for number in range(2)]
    together = threading.Barrier(160, timeout=30)

    def copy(number):
        together.wait()
        return tensors[number % 2].to(f"worker:{1 - number % 2}").numpy()

    with ThreadPoolExecutor(160) as pool:
        for _ in range(10):
            assert list(pool.map(copy, range(160))) == [0, 1] * 80


def test_functions_run_while_another_task_comes_and_goes(start):
    cluster, done = start({"worker": 2}), threading.Event()
    client = cluster.connect()
    double = client.function(lambda x: client.op("AddV2", x, x, task="worker:0"))

    def work(first_size):
        # Each new size is a new function, which every task is told about.
        for size in range(first_size, 10**6, 4):
            assert (double.on("worker:1") if size % 2 else double)(np.ones(size)).numpy().sum() == 2 * size
            if done.is_set():
                return

    with ThreadPoolExecutor(4) as pool:
        working = [pool.submit(work, size) for size in range(4)]
        try:
            for _ in range(15):
                cluster.remove(cluster.add("spare"))
        finally:
            done.set()
        for each in working:
            each.result()


def test_queues_without_a_name_are_distinct_and_outlive_updates(start):
    cluster = start(JOBS)
    client = cluster.connect()
    queues = [new_queue(client, "ps:0") for _ in range(2)]
    for number in (1, 0):
        enqueue(client, queues[number], number)
    cluster.add("worker")
    assert [dequeue(client, queue).numpy() for queue in queues] == [0, 1]
