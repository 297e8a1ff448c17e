"""Shows a cluster's events from the command's own thread."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Iterator

from cluster.events import Event, History


class Feed:
    """The owner's threads only queue each event, so a reader who is slow or gone cannot hold them up."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self.history = History(self._events.put)

    def until(self, is_over: Callable[[], bool], poll_seconds: float = 0.02) -> Iterator[Event]:
        while not (is_over() and self._events.empty()):
            with contextlib.suppress(queue.Empty):
                if event := self._events.get(timeout=poll_seconds):
                    yield event

    def wake(self) -> None:
        self._events.put(None)
