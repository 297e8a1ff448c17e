"""Frees the tensors that a courier made: with its next request, or soon if none comes."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from cluster.native.addresses import TensorId

_SWEEP_SECONDS = 0.05


class FreeList:
    """`free` must not wait, since its task may be paused."""

    def __init__(self, free: Callable[[Sequence[TensorId]], None]) -> None:
        self._free = free
        self._dropped: list[TensorId] = []
        self._doubtful: list[Sequence[TensorId]] = []
        # A finalizer may run after Python has emptied this module.
        self._due = _sweeper.due
        _sweeper.start()

    def add(self, address: TensorId) -> None:
        """Takes no lock, so that a finalizer may call it."""
        self._dropped.append(address)
        self._due.put(self)

    def add_doubtful(self, groups: Iterable[Sequence[TensorId]]) -> None:
        """Each is on the task wholly or not at all. A tensor that is not there fails its request, so they go alone."""
        self._doubtful.extend(groups)
        self._due.put(self)

    def take(self) -> list[TensorId]:
        return _drain(self._dropped)

    def sweep(self) -> None:
        for group in filter(None, (self.take(), *_drain(self._doubtful))):
            self._free(group)


def _drain[T](shared: list[T]) -> list[T]:
    """Other threads, and finalizers in this one, may add to it or drain it meanwhile."""
    taken = []
    with contextlib.suppress(IndexError):
        while shared:
            taken.append(shared.pop())
    return taken


class _Sweeper:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.due: queue.SimpleQueue[FreeList] = queue.SimpleQueue()
        self._once = threading.Lock()

    def start(self) -> None:
        if self._once.acquire(blocking=False):
            threading.Thread(target=self._run, name="tfcluster-sweeper", daemon=True).start()

    def _run(self) -> None:
        while first := self.due.get():
            time.sleep(_SWEEP_SECONDS)
            for free_list in {first, *(self.due.get() for _ in range(self.due.qsize()))}:
                free_list.sweep()


_sweeper = _Sweeper()
os.register_at_fork(after_in_child=_sweeper.reset)
