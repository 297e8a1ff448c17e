"""Brings the calls that the proxies have relayed to a history's trace, for as long as it has one."""

import contextlib
import threading

from cluster.control.owner.fabric import Fabric
from cluster.errors import ClusterError
from cluster.events import History

_POLL_SECONDS = 0.25


class CallFeed:
    def __init__(self, fabric: Fabric, history: History) -> None:
        self._fabric = fabric
        self._history = history
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._is_recording = False
        self._thread: threading.Thread | None = None

    def hand_over(self, go_on: bool = True) -> None:
        """Now. This is also what makes the proxies begin to record, or stop."""
        with self._lock, contextlib.suppress(ClusterError):
            tracers = list(self._history.tracers)
            if self._closed.is_set() or not (self._fabric.is_proxied and (tracers or self._is_recording)):
                return
            self._is_recording = go_on and bool(tracers)
            for calls in self._fabric.take_calls(self._is_recording):
                for tracer in tracers:
                    tracer(calls)
            if not self._thread:
                self._thread = threading.Thread(target=self._poll, name="tfcluster-trace", daemon=True)
                self._thread.start()

    def _poll(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self.hand_over()

    def close(self) -> None:
        self.hand_over(go_on=False)
        self._closed.set()
