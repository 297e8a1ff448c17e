"""Decides whether the programs that are left only serve, and so need not be waited for."""

import math
import time
from collections.abc import Callable, Sequence

from cluster.control.owner.slot import Life, Serving
from cluster.control.owner.supervisor import Supervisor

_LOOK_SECONDS = 0.2
_IDLE_SECONDS = 1.5
_MENTION_SECONDS = 10.0
# A server with no work wakes now and then too.
_IDLE_CPU_SHARE = 0.05


class ServerWatch:
    def __init__(self, supervisor: Supervisor, say: Callable[[str], None]) -> None:
        self._say = say
        self._awaited_since: dict[Life, float] = {}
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
            self._mention_awaited(lives, now)
            return False
        unsure = [life for life in lives if life.serving is Serving.PROBABLY]
        self._cpu_seconds = {life: life.site.host.activity(life.task.life).cpu_seconds for life in unsure}
        self._next_look = now + _IDLE_SECONDS
        limit = _IDLE_SECONDS * _IDLE_CPU_SHARE
        return all(
            waited and life in before and used - before[life] < limit for life, used in self._cpu_seconds.items()
        )

    def _mention_awaited(self, lives: Sequence[Life], now: float) -> None:
        """Once. A server whose main thread sleeps for ever cannot be told from a program with work left."""
        if due := [life for life in lives if now - self._awaited_since.setdefault(life, now) > _MENTION_SECONDS]:
            self._awaited_since |= dict.fromkeys(due, math.inf)
            awaited = [life for life in due if not life.serving and life.site.host.activity(life.task.life).has_server]
            if names := ", ".join(life.task.name for life in awaited):
                self._say(f"still waiting for {names}; a job that only serves needs --serve")
