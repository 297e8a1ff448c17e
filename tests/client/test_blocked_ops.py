"""However many ops wait on a task, it serves, and one that was cancelled takes nothing later."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import dequeue, enqueue, eventually, new_queue, raises

from cluster import RemoteError
from cluster.native import addresses


@pytest.fixture(scope="module")
def running(tf_cluster_factory):
    with tf_cluster_factory({"worker": 1, "ps": 1}) as started:
        yield started


@pytest.fixture
def client(running):
    with running.connect(timeout=40) as connected:
        yield connected


@pytest.mark.slow
def test_hundreds_of_consumers_leave_the_task_serving(start):
    cluster = start({"worker": 1, "ps": 1})
    client, task = cluster.connect(), psutil.Process(cluster.tasks["ps:0"].pid)
    queue, threads_before = new_queue(client, "ps:0"), task.num_threads()
    with ThreadPoolExecutor(300) as pool:
        taken = [pool.submit(lambda: float(dequeue(client, queue))) for _ in range(300)]
        if addresses.are_available():
            assert eventually(lambda: task.num_threads() > 300)
        assert client.tensor(7, "worker:0").to("ps:0").to("worker:0").numpy() == 7
        for number in range(300):
            enqueue(client, queue, number)
        assert sorted(item.result() for item in taken) == list(range(300))
    assert eventually(lambda: task.num_threads() < threads_before + 30, 30)
    assert client.op("QueueSizeV2", queue).numpy() == 0


@pytest.mark.parametrize("task", ["ps:0", None])
def test_of_many_that_open_a_shared_variable_at_once_one_sets_it(client, task):
    together = threading.Barrier(40, timeout=30)

    def open_and_count(name):
        together.wait()
        counter = client.variable(100, task, shared_name=name)
        counter.assign_add(1)
        return counter, client.variable(str(threading.get_ident()), task, shared_name=f"{name} text").numpy()

    with ThreadPoolExecutor(40) as pool:
        for name in "abc":
            counters, texts = zip(*pool.map(open_and_count, [name] * 40), strict=True)
            assert (counters[0].numpy(), len(set(texts))) == (140, 1)


def consume(client, queue, as_function):
    return client.function(lambda q: dequeue(client, q))(queue) if as_function else dequeue(client, queue)


@pytest.mark.parametrize("as_function", [False, True], ids=["op", "function"])
@pytest.mark.parametrize("timeout", [0.0005, 0.002, 0.05])
def test_dequeues_that_timed_out_take_nothing_later(running, client, timeout, as_function):
    name = f"late {timeout} {as_function}"
    queue = new_queue(client, "ps:0", shared_name=name)

    def give_up(_):
        with client.options(timeout=timeout), raises("DEADLINE_EXCEEDED"):
            consume(client, queue, as_function)

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(give_up, range(40)))
    for number in range(3):
        enqueue(client, queue, number)
    assert [float(dequeue(client, queue)) for _ in range(3)] == [0, 1, 2]


@pytest.mark.slow
def test_a_cancelled_dequeue_takes_nothing_from_another_client(running, client):
    with running.connect() as producer:
        mine, theirs = (new_queue(each, "ps:0", shared_name="two clients") for each in (client, producer))
        for number in range(20):
            with client.options(asynchronous=True):
                waiting = dequeue(client, mine)
            threading.Event().wait(number * 1e-4)
            waiting.cancel()
            enqueue(producer, theirs, number)
            assert dequeue(producer, theirs).numpy() == number


def test_a_dequeue_given_up_during_a_pause_takes_nothing_later(running, client):
    queue = new_queue(client, "ps:0")
    for number in range(8):
        with running.pause("ps:0"), client.options(timeout=0.02), raises("DEADLINE_EXCEEDED"):
            dequeue(client, queue)
        enqueue(client, queue, number)
        assert dequeue(client, queue).numpy() == number


@pytest.mark.parametrize("as_function", [False, True], ids=["op", "function"])
def test_a_blocked_call_lives_through_updates(running, client, as_function):
    queue = new_queue(client, "ps:0")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(consume, client, queue, as_function)
        running.remove(running.add("spare"))
        running.restart("worker:0")
        enqueue(client, queue, 5)
        assert waiting.result().numpy() == 5


def test_a_consumer_that_polls_with_a_short_timeout_gets_what_it_took(running, client):
    queue = new_queue(client, "ps:0")
    with ThreadPoolExecutor() as pool, client.options(timeout=0.02):
        # It comes after the timeout, and before the cancellation has been sent.
        producing = pool.submit(lambda: (threading.Event().wait(0.03), enqueue(client, queue, 5)))
        try:
            taken = dequeue(client, queue)
        except RemoteError:
            taken = None
        producing.result()
    assert (dequeue(client, queue) if taken is None else taken).numpy() == 5


@pytest.mark.parametrize("seconds_before_the_pause", [0, 0.5])
def test_a_dequeue_cancelled_during_a_pause_takes_nothing_after_it(start, seconds_before_the_pause):
    cluster = start({"ps": 1})
    consumer, producer = cluster.connect(asynchronous=True), cluster.connect()
    own, shared = (new_queue(each, "ps:0", shared_name="items").wait() for each in (consumer, producer))
    dequeue(consumer, own)
    time.sleep(seconds_before_the_pause)
    with cluster.pause("ps:0"):
        consumer.cancel()
    enqueue(producer, shared, 7)
    assert producer.op("QueueSizeV2", shared).numpy() == 1
