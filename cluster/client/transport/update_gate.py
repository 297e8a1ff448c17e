"""Keeps a context's calls apart from its cluster updates.

An update swaps the device tables and caches of the client and of each task without locking out the ops that use them.
An op that is being set up just then can fail, or crash its task.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

# Neither side waits for ever. A call this old is past its set-up, and runs long, blocks, or is held by a fault.
_SET_UP_SECONDS, _BLOCKING_SET_UP_SECONDS = 2.0, 0.3
# An update this old is stuck on a task, and the others must stay usable.
_UPDATE_SECONDS = 3.0


class UpdateGate:
    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        # For each call under way, the time after which an update no longer waits for it.
        self._calls: dict[object, float] = {}
        self._closed_until = 0.0

    def enter(self, call: object, may_block: bool = False) -> None:
        with self._changed:
            while (wait := self._closed_until - time.monotonic()) > 0:
                self._changed.wait(wait)
            self._calls[call] = time.monotonic() + (_BLOCKING_SET_UP_SECONDS if may_block else _SET_UP_SECONDS)

    def leave(self, call: object) -> None:
        with self._changed:
            del self._calls[call]
            if self._closed_until:
                self._changed.notify_all()

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        self.enter(token := object())
        try:
            yield
        finally:
            self.leave(token)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """For one update at a time."""
        try:
            with self._changed:
                self._closed_until = time.monotonic() + _SET_UP_SECONDS + _UPDATE_SECONDS
                while (wait := max(self._calls.values(), default=0) - time.monotonic()) > 0:
                    self._changed.wait(wait)
            yield
        finally:
            with self._changed:
                self._closed_until = 0.0
                self._changed.notify_all()
