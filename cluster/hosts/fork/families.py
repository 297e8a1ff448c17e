"""Passes warnings on to programs, and decides when each one is over."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable

import psutil

from cluster.hosts import processes
from cluster.hosts.fork.family import Family

# A signal that the fork server got itself this recently went to every process, and is not sent a second time.
_ECHO_SECONDS = 2.0


class Families:
    """A life lasts until its first process has ended, and nothing that it left is still saving."""

    def __init__(self, tell: Callable[[int, str, int | None], None]) -> None:
        self._tell = tell
        self._families: dict[int, Family] = {}
        # Of the lives whose first process has ended: its pid, which names its group, and its exit status.
        self._ended: dict[int, tuple[int, int]] = {}
        self._saving: set[int] = set()
        self._killed: set[int] = set()
        self._heard_at: dict[int, float] = {}

    @property
    def needs_watching(self) -> bool:
        return bool(self._ended or self._saving)

    def add(self, life: int, pid: int) -> None:
        self._families[life] = Family(pid)

    def hear(self, number: int) -> None:
        """The fork server got the signal itself, as all processes of a Slurm step do."""
        self._heard_at[number] = time.monotonic()
        for life, family in self._families.items() if number == signal.SIGTERM else ():
            family.warn(has_signal=True)
            self._tell(life, "preempted", None)

    def warn(self, life: int, number: int) -> None:
        if not (family := self._families.get(life)):
            return
        if number == signal.SIGTERM:
            family.warn(has_signal=False)
            if is_saving := family.is_saving():
                self._saving.add(life)
            self._tell(life, "saving", is_saving)
        elif time.monotonic() - self._heard_at.get(number, -math.inf) > _ECHO_SECONDS and not family.pass_on(number):
            self._tell(life, "unhandled", number)

    def signal(self, life: int, number: int) -> None:
        """Called after the first process and its group have had the signal, if that is still there."""
        if life in self._families and number == signal.SIGKILL:
            self._killed.add(life)
        elif life in self._ended:
            processes.send(self._families[life].members(), number)

    def on_exit(self, life: int, pid: int, status: int) -> None:
        self._families[life].first = None
        self._ended[life] = (pid, status)

    def watch(self) -> None:
        self._adopt_orphans()
        for life in [life for life in self._saving if not self._families[life].is_saving()]:
            self._saving.remove(life)
            self._tell(life, "saving", False)
        for life, (_, status) in list(self._ended.items()):
            family = self._families[life]
            # After a warning it is known whom to wait for.
            goes_on = family.is_saving() if family.is_warned else family.outlives_its_wrapper(status)
            if life in self._killed or not goes_on:
                del self._families[life], self._ended[life]
                self._saving.discard(life)
                self._killed.discard(life)
                self._kill_orphans()
                self._tell(life, "exited", status)

    def close(self) -> None:
        self._families.clear()
        self._kill_orphans()

    def _orphans(self) -> set[int]:
        """The fork server's children that belong to no life. Those in a life's process group are given to it."""
        orphans = {child.pid for child in psutil.Process().children()}
        groups = {}
        for life, family in self._families.items():
            family.heirs &= orphans
            orphans -= {family.first, *family.heirs}
            groups[family.first or self._ended[life][0]] = family
        for pid in list(orphans):
            with contextlib.suppress(ProcessLookupError, KeyError):
                groups[os.getpgid(pid)].heirs.add(pid)
                orphans.remove(pid)
        return orphans

    def _adopt_orphans(self) -> None:
        """One that has left its group came from the life that ended last."""
        if self._ended:
            self._families[list(self._ended)[-1]].heirs.update(self._orphans())

    def _kill_orphans(self) -> None:
        """Each one that dies hands its own children to this process, so the loop reaches them all."""
        while orphans := self._orphans():
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
            for pid in orphans:
                os.waitpid(pid, 0)
