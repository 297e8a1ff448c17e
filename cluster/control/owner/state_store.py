"""The current state of a cluster, which any thread may read or wait on."""

import dataclasses
import secrets
import threading
from collections.abc import Callable
from typing import Any

from cluster.topology.state import ClusterState


class StateStore:
    def __init__(self) -> None:
        self.state = ClusterState(id=secrets.randbits(63))
        self.changed = threading.Condition()
        # Called at each change, before whoever waits for it goes on. They must not wait.
        self.watchers: set[Callable[[], None]] = set()

    def publish(self, **changes: Any) -> None:
        with self.changed:
            self.state = dataclasses.replace(self.state, version=self.state.version + 1, **changes)
            for watcher in list(self.watchers):
                watcher()
            self.changed.notify_all()

    def wait_for(self, condition: Callable[[], object], timeout: float | None) -> bool:
        with self.changed:
            return bool(self.changed.wait_for(condition, timeout))
