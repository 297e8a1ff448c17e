"""Decides whether the programs that are left only serve, and so need not be waited for."""

from __future__ import annotations

import time
from collections.abc import Sequence

from cluster.control.owner.slot import Life, Serving
from cluster.control.owner.supervisor import Supervisor

_LOOK_SECONDS = 0.2
_IDLE_SECONDS = 1.5
# A server with no work wakes now and then too.
_IDLE_CPU_SHARE = 0.05


class ServerWatch:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._next_look = 0.0
        self._count = 0
        self._cpu_seconds: dict[Life, float] = {}

    def all_only_serve(self, lives: Sequence[Life]) -> bool:
        """Asked again and again. One that only probably serves must also have been idle for a while."""
        if (now := time.monotonic()) < self._next_look and len(lives) == self._count:
            return False
        waited = now >= self._next_look
        self._next_look, self._count = now + _LOOK_SECONDS, len(lives)
        before, self._cpu_seconds = self._cpu_seconds, {}
        # The first that works settles it, so those that are known to serve come last.
        if not all(map(self._supervisor.look_for_serving, sorted(lives, key=lambda life: life.serving))):
            return False
        unsure = [life for life in lives if life.serving is Serving.PROBABLY]
        self._cpu_seconds = {life: life.site.host.activity(life.task.life).cpu_seconds for life in unsure}
        self._next_look = now + _IDLE_SECONDS
        limit = _IDLE_SECONDS * _IDLE_CPU_SHARE
        return all(
            waited and life in before and used - before[life] < limit for life, used in self._cpu_seconds.items()
        )
