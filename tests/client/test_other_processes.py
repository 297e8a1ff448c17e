"""Clients in other processes: many at once, killed, stopped, and forked."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from support import background, dequeue, enqueue, eventually, keeps_no_memory, new_queue, python, raises

from cluster import Cluster
from cluster.native import addresses

pytestmark = pytest.mark.slow

PRELUDE = """
import os, sys, threading, time
from cluster import Cluster
client = Cluster.attach(sys.argv[1]).connect()
"""


@contextlib.contextmanager
def client_process(cluster, source):
    """Runs until it has printed a line."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source), cluster.name]
    with background(command, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ready\n"
        yield process


def take_lock(client):
    return client.op("MutexLock", client.op("MutexV2", task="ps:0", attrs={"shared_name": "lock"}))


HOLDS_THINGS = """
    lock = client.op("MutexLock", client.op("MutexV2", task="ps:0", attrs={"shared_name": "lock"}))
    variable = client.variable(7, "ps:0")
    shared = client.variable(8, "ps:0", shared_name="shared")
"""


@pytest.mark.parametrize("network", ["direct", "proxied"])
def test_a_killed_clients_locks_and_waits_go_and_shared_state_stays(start, network):
    cluster = start({"ps": 1}, name="killed", network=network)
    client = cluster.connect(timeout=30)
    source = (
        HOLDS_THINGS
        + """
    attrs = {"component_types": ["float32"]}
    queue = client.op("FIFOQueueV2", task="ps:0", attrs={**attrs, "shared_name": "queue"})
    for _ in range(20):
        threading.Thread(target=lambda: client.op("QueueDequeueV2", queue, attrs=attrs)).start()
    time.sleep(0.5)
    if not os.fork():
        # A child that lives on must not keep its parent's state alive.
        os.read(0, 1)
        os._exit(0)
    print("ready", flush=True)
    time.sleep(100)
    """
    )
    with client_process(cluster, source) as process:
        with cluster.pause("ps:0"):
            process.kill()
            process.wait()
        take_lock(client)
        assert client.variable(None, "ps:0", "int32", "shared").numpy() == 8
        assert eventually(lambda: cluster.state.clients == (client.name,))
    time.sleep(0.5)
    enqueue(client, queue := new_queue(client, "ps:0", shared_name="queue"), 1)
    assert dequeue(client, queue).numpy() == 1


def test_ended_clients_leave_no_tensors_and_no_pools(start):
    cluster = start({"ps": 1}, name="ended")
    task = psutil.Process(cluster.tasks["ps:0"].pid)
    before, endings = task.num_threads(), ["os._exit(0)", "client.close()"] * 5
    source = """
        queue = client.op("FIFOQueueV2", task="ps:0", attrs={"component_types": ["float32"]})
        client.op("QueueEnqueueV2", queue, [client.op("Fill", [10**7], 1.0, task="ps:0")])
        kept = client.op("Fill", [10**7], 1.0, task="ps:0")
    """

    def use_and_end():
        python(PRELUDE + textwrap.dedent(source) + endings.pop(), cluster.name)

    assert keeps_no_memory(task.pid, use_and_end, 6e7)
    # TensorFlow never ends the four threads on which a context waits for answers.
    assert eventually(lambda: task.num_threads() <= before + 4 * 10 + 10)


def test_a_stopped_client_loses_nothing(start):
    cluster = start({"ps": 1}, name="stopped")
    source = (
        HOLDS_THINGS
        + """
    print("ready", flush=True)
    input()
    print(variable.numpy())
    """
    )
    with client_process(cluster, source) as process:
        process.send_signal(signal.SIGSTOP)
        with raises("DEADLINE_EXCEEDED"):
            take_lock(cluster.connect(timeout=2))
        process.send_signal(signal.SIGCONT)
        assert process.communicate("\n")[0] == "7\n"


def test_clients_that_join_a_new_task_at_once_do_not_crash_it(start):
    if not addresses.are_available():
        pytest.skip("the guard against this needs TensorFlow's private symbols")
    cluster = start({"worker": 1}, name="joining")
    source = """
    from cluster import RemoteError
    def work():
        while True:
            try:
                assert client.op("Neg", 1, task="worker:0").numpy() == -1
            except RemoteError:
                time.sleep(0.001)
    threading.Thread(target=work, daemon=True).start()
    print("ready", flush=True)
    input()
    """
    with client_process(cluster, source), client_process(cluster, source), client_process(cluster, source):
        for _ in range(25):
            task = cluster.restart("worker:0")
            time.sleep(0.08)
            assert task.state == "running", task.ending


def test_collectives_work_after_an_update_and_after_the_first_client_has_died(start):
    if not addresses.are_available():
        pytest.skip("the guard against this needs TensorFlow's private symbols")
    cluster = start({"ps": 2}, name="collective")

    def add_up():
        attrs = {"merge_op": "Add", "final_op": "Id"}
        with client.together():
            sums = [client.op("CollectiveReduceV2", [1.0], 2, 1, 1, [], task=f"ps:{n}", attrs=attrs) for n in (0, 1)]
        return [total.numpy().item() for total in sums]

    with client_process(cluster, HOLDS_THINGS + "    print('ready', flush=True); input()"):
        client = cluster.connect()
        assert add_up() == [2, 2]
        cluster.add("ps")
        assert add_up() == [2, 2]
    take_lock(client)
    assert add_up() == [2, 2]


@pytest.mark.parametrize("attached", [False, True], ids=["owned", "attached"])
def test_a_task_is_live_for_owner_and_attached_alike(start, attached):
    owner = start({"worker": 2}, name="alike")
    with Cluster.attach("alike") if attached else contextlib.nullcontext(owner) as cluster:
        first, other = cluster.tasks.values()
        with owner.pause(first):
            assert first.state == "paused"
        os.kill(first.pid, signal.SIGTERM)
        assert eventually(lambda: first.state == "dead")
        second = cluster.restart(first)
        assert (first.exit_status, first.ending, second.state) == (-15, "was killed by SIGTERM", "running")
        assert second is cluster.tasks["worker:0"] and second == owner.tasks["worker:0"] != first
        owner.remove(second)
        assert second.state == "dead"
        cluster.down()
        assert other.state == "dead"


def test_a_forked_child_is_refused_and_its_parent_unharmed():
    source = """
        import os, sys, threading
        import numpy as np
        from cluster import Cluster, ClusterError

        with Cluster({"worker": 2}, name="forked") as c, c.connect(timeout=20) as client, c.pause("worker:1") as fault:
            attached = Cluster.attach("forked")
            tensor, variable = client.op("Neg", 1, task="worker:0"), client.variable(np.ones(10**5), "worker:0")
            double = client.function(lambda x: client.op("AddV2", x, x, task="worker:0"))
            assert double(tensor).numpy() == -2
            attempts = [
                tensor.numpy, variable.numpy, lambda: variable.assign_add(variable), lambda: double(tensor), double.remove,
                lambda: client.op("Neg", 2, task="worker:0"), lambda: client.is_alive("worker:0"), client.wait, client.cancel,
                c.connect, c.attach_tensorflow, lambda: c.kill("worker:0"), lambda: c.tasks, c.down, fault.undo, attached.connect,
                lambda: Cluster({"worker": 1}, in_process=True).start(),
            ]
            for leave in (os._exit, sys.exit):
                if not (child := os.fork()):
                    for attempt in attempts:
                        try:
                            attempt()
                            os._exit(10 + attempts.index(attempt))
                        except ClusterError as error:
                            assert "fork" in str(error) and "spawn" in str(error), error
                    assert attached.tasks["worker:1"].state == "paused"
                    del attempts, attempt, tensor, variable, double
                    leave(0)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
                assert (attached.tasks["worker:1"].state, variable.numpy().sum()) == ("paused", 10**5)
            fault.undo()
            assert [client.op("Neg", n, task="worker:0").numpy() for n in range(9)] == [-n for n in range(9)]
            assert (double(tensor).numpy(), tensor.to("worker:1").numpy()) == (-2, -1)
    """
    python(source)


def test_a_child_forked_before_any_client_can_attach_and_start_clusters():
    python("""
        import multiprocessing
        from cluster import Cluster

        def work(number):
            with Cluster.attach("early") as attached, Cluster({"worker": 1}) as own:
                return [int(each.connect().op("Neg", number, task="worker:0")) for each in (attached, own)]

        with Cluster({"worker": 1}, name="early") as c, multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map_async(work, [1, 2]).get(60) == [[-1, -1], [-2, -2]]
            assert c.connect().op("Neg", 3, task="worker:0").numpy() == -3
    """)


def test_forks_during_work_give_no_wrong_value():
    python("""
        import multiprocessing, threading
        from cluster import Cluster

        with Cluster({"worker": 1}) as c:
            client, done, results = c.connect(timeout=30), threading.Event(), []

            def work():
                while not done.is_set():
                    results.append(None)
                    results[-1] = client.op("Neg", len(results), task="worker:0").numpy() == -len(results)

            (thread := threading.Thread(target=work)).start()
            for _ in range(10):
                (child := multiprocessing.get_context("fork").Process(target=client.close)).start()
                child.join(30)
                assert child.exitcode == 0
            done.set()
            thread.join()
            assert results and all(results)
    """)
