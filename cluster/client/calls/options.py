"""The settings of the calls that one thread makes."""

import contextlib
import threading
import time
from collections.abc import Iterator

from cluster.client.calls.scheduler import Call


class Options(threading.local):
    """Each thread starts with the client's defaults. Inside `with`, all waits share one timeout."""

    def __init__(self, timeout: float | None, asynchronous: bool) -> None:
        self.timeout = timeout
        self.asynchronous = asynchronous
        self.batch: list[Call] | None = None
        self._depth = 0
        self._began = 0.0

    def __enter__(self) -> None:
        if not self._depth:
            self._began = time.monotonic()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1

    @contextlib.contextmanager
    def changed(self, timeout: float | None, asynchronous: bool = False) -> Iterator[None]:
        before, self.timeout, self.asynchronous = (self.timeout, self.asynchronous), timeout, asynchronous
        try:
            yield
        finally:
            self.timeout, self.asynchronous = before

    @property
    def time_left(self) -> float | None:
        return self.timeout - (time.monotonic() - self._began) if self.timeout and self._depth else self.timeout
