"""Shows a cluster's events from the command's own thread."""

import contextlib
import queue
from collections.abc import Callable, Iterator

from cluster.events import Event, History

_POLL_SECONDS = 0.02


class Feed:
    """The owner's threads only queue each event, so a reader who is slow or gone cannot hold them up."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.history = History(self._events.put)

    def until(self, is_over: Callable[[], bool]) -> Iterator[Event]:
        while not (is_over() and self._events.empty()):
            with contextlib.suppress(queue.Empty):
                yield self._events.get(timeout=_POLL_SECONDS)
