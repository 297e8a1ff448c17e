"""A client process that does random work on many threads, and checks every result.

No value may ever be wrong. A call may fail only while a fault is in force, or one of its own tasks is down or changing.
"""

import contextlib
import math
import os
import random
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from cluster.control.cluster import Cluster
from cluster.errors import Code, RemoteError
from cluster.events import Event, FaultEvent, TaskEvent

TIMEOUT_SECONDS = 15.0
# A connection that was just cut can still fail one call.
_AFTERMATH_SECONDS = 0.3
_REST_SECONDS = 0.05
# More than a TensorFlow server has threads for requests.
_MOST_WAITERS = 24
_QUEUE = {"component_types": ["int32"]}


class WrongValueError(Exception):
    pass


def take_lock(client: Any, name: str, task: str) -> Any:
    return client.op("MutexLock", client.op("MutexV2", task=task, attrs={"shared_name": f"workload {name}"}))


def _expect(what: str, got: object, wanted: object) -> None:
    if not np.array_equal(np.asarray(got), np.asarray(wanted)):
        raise WrongValueError(f"{what} gave {got}, not {wanted}")


class _Workload:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self.violations: list[str] = []
        self.rounds = 0
        self.stopping = threading.Event()
        self._cluster = cluster
        self._client = cluster.connect(timeout=TIMEOUT_SECONDS)
        # Held for life. If this process is killed, they show whether the tasks have dropped its state.
        self._locks = []
        for task in cluster.tasks if not cluster.faults else ():
            with contextlib.suppress(RemoteError):
                self._locks.append(take_lock(self._client, name, task))

    def work(self, chance: random.Random) -> None:
        kinds: list[Callable[[random.Random, str, str], None]]
        kinds = [self._copy, self._call, self._share, self._consume, self._cancel]
        while not self.stopping.wait(chance.uniform(0, _REST_SECONDS)) and not self.violations:
            (kind,), began = chance.choices(kinds, [8, 4, 4, 1, 1]), time.time()
            here, there = chance.choices(list(self._cluster.tasks), k=2)
            # A task shows as running only a while after the event of its start.
            was_down = self._is_down((here, there))
            try:
                kind(chance, here, there)
                self.rounds += 1
            except Exception as error:
                # A cancellation that a fault held up may come too late, so that one wrong value has an excuse too.
                is_late_cancellation = kind == self._cancel and isinstance(error, WrongValueError)
                is_excusable = isinstance(error, RemoteError) or is_late_cancellation
                if getattr(error, "code", None) is Code.DEADLINE_EXCEEDED:
                    began = time.time() - TIMEOUT_SECONDS / 2
                if not (is_excusable and (was_down or self._was_disturbed((here, there), began - _AFTERMATH_SECONDS))):
                    self.violations.append(f"{kind.__name__.strip('_')} on {here} and {there}: {error}")

    def _is_down(self, tasks: Collection[str]) -> bool:
        current = self._cluster.tasks
        return any(task not in current or current[task].state != "running" for task in tasks)

    def _was_disturbed(self, tasks: Collection[str], since: float) -> bool:
        is_troubled = bool(self._cluster.faults) or self._is_down(tasks)
        return is_troubled or _last_disturbance(self._cluster.events, tasks) >= since

    def _copy(self, chance: random.Random, here: str, there: str) -> None:
        value = np.arange(chance.choice([3, 100_000])) + chance.randrange(10**9)
        _expect("a copy", self._client.tensor(value, here).to(there).numpy(), value)

    def _call(self, chance: random.Random, here: str, there: str) -> None:
        double = self._client.function(lambda x: self._client.op("AddV2", x, x, task=here))
        value = np.array([chance.randrange(10**9)])
        _expect("a function", (double.on(there) if chance.random() < 0.5 else double)(value).numpy(), 2 * value)

    def _share(self, chance: random.Random, here: str, there: str) -> None:
        # The name changes with the clock, so that many threads and processes race to make each one.
        counter = self._client.variable(0, here, shared_name=f"workload counter {int(time.time())}")
        before = int(counter)
        counter.assign_add(1)
        _expect("a shared counter's growth", int(counter) > before, True)

    def _consume(self, chance: random.Random, here: str, there: str) -> None:
        queue, count = self._client.op("FIFOQueueV2", task=here, attrs=_QUEUE), chance.randint(1, _MOST_WAITERS)
        began = time.monotonic()
        with ThreadPoolExecutor(count) as pool:
            taken = [pool.submit(self._dequeue, queue, TIMEOUT_SECONDS) for _ in range(count)]
            try:
                time.sleep(_REST_SECONDS)
                self._copy(chance, there, here)
                for number in range(count):
                    self._client.op("QueueEnqueueV2", queue, [number])
            except RemoteError:
                # Closing the queue frees the consumers. While a fault lasts it fails too, and they time out.
                while not all(item.done() for item in taken):
                    with contextlib.suppress(RemoteError):
                        self._client.op("QueueCloseV2", queue)
                    time.sleep(_REST_SECONDS)
                raise
            # On a starved machine, calls that each come in time can together use up the consumers' one deadline.
            if time.monotonic() - began > TIMEOUT_SECONDS / 2:
                numbers = [item.result() for item in taken if not item.exception()]
                _expect("the consumers", sorted(numbers), sorted(set(numbers) & set(range(count))))
            else:
                _expect("the consumers", sorted(item.result() for item in taken), range(count))

    def _cancel(self, chance: random.Random, here: str, there: str) -> None:
        queue, count = self._client.op("FIFOQueueV2", task=here, attrs=_QUEUE), chance.randint(1, _MOST_WAITERS)
        with ThreadPoolExecutor(count) as pool:
            for _ in range(count):
                pool.submit(self._dequeue, queue, chance.uniform(0.001, 0.05))
        self._client.op("QueueEnqueueV2", queue, [1])
        _expect("the size of a queue whose consumers had timed out", int(self._client.op("QueueSizeV2", queue)), 1)

    def _dequeue(self, queue: Any, timeout: float) -> int:
        with self._client.options(timeout=timeout):
            return int(self._client.op("QueueDequeueV2", queue, attrs=_QUEUE))


def _last_disturbance(events: list[Event], tasks: Collection[str]) -> float:
    times = (
        event.time
        for event in events
        if isinstance(event, FaultEvent) or (isinstance(event, TaskEvent) and event.task in tasks)
    )
    return max(times, default=-math.inf)


def main(descriptor: int, _owner: int) -> None:
    """Answers its order once it is at work, and the next message with its rounds and violations."""
    # At the end of the channel the owner is gone, and nobody waits for the verdict.
    with Connection(descriptor) as channel, contextlib.suppress(EOFError, ConnectionError):
        cluster_name, name, thread_count, seed = channel.recv()
        workload = _Workload(Cluster.attach(cluster_name), name)
        chances = [random.Random(f"{seed} {number}") for number in range(thread_count)]
        threads = [threading.Thread(target=workload.work, args=(chance,), daemon=True) for chance in chances]
        for thread in threads:
            thread.start()
        channel.send(None)
        channel.recv()
        workload.stopping.set()
        for thread in threads:
            thread.join()
        channel.send((workload.rounds, workload.violations))
    os._exit(0)
