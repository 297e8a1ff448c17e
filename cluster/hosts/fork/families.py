"""Passes warnings on to a fork server's programs, and decides when each one is over."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterable

import psutil

from cluster.hosts import processes
from cluster.hosts.fork.family import Family

# A signal that the fork server got itself this recently went to every process, and is not sent a second time.
_ECHO_SECONDS = 2.0
# Warnings for all tasks come one after another, and can share a survey.
_FRESH_SECONDS = 0.02


class Families:
    def __init__(self, tell: Callable[[int, str, int | None], None]) -> None:
        self._tell = tell
        self._families: dict[int, Family] = {}
        # The lives that the owner waits for.
        self._saving: set[int] = set()
        self._heard_at: dict[int, float] = {}
        self._surveyed_at = -math.inf

    @property
    def needs_watching(self) -> bool:
        return any(family.is_saving or family.exit_status is not None for family in self._families.values())

    def add(self, life: int, pid: int) -> None:
        self._families[life], self._surveyed_at = Family(pid), -math.inf

    def on_exit(self, life: int, status: int) -> None:
        self._families[life].exit_status, self._surveyed_at = status, -math.inf

    def hear(self, number: int) -> None:
        """The fork server got the signal itself, as all processes of a Slurm step do."""
        self._heard_at[number] = time.monotonic()
        self._survey()
        for life, family in self._families.items():
            family.broadcasts.add(number)
            if number == signal.SIGTERM:
                family.warn()
                self._tell(life, "preempted", None)

    def warn(self, life: int, number: int) -> None:
        if not (family := self._families.get(life)):
            return
        self._survey()
        if number == signal.SIGTERM:
            family.warn()
            if family.is_saving:
                self._saving.add(life)
            self._tell(life, "saving", family.is_saving)
        elif time.monotonic() - self._heard_at.get(number, -math.inf) > _ECHO_SECONDS and not family.pass_on(number):
            self._tell(life, "unhandled", number)

    def signal(self, life: int, number: int) -> bool:
        """Returns whether it has gone to handlers, so that the process group, wrappers and all, need not get it."""
        if not (family := self._families.get(life)):
            return False
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            self._survey()
            if family.pass_on(number):
                return True
        family.is_killed |= number == signal.SIGKILL
        if family.exit_status is not None:
            processes.send(family.members, number)
        return False

    def is_our_pause(self, life: int) -> bool:
        return self._families[life].has_held_shells

    def watch(self) -> None:
        if not self.needs_watching:
            return
        self._survey()
        for life, family in list(self._families.items()):
            if life in self._saving and not family.is_saving:
                self._saving.remove(life)
                self._tell(life, "saving", False)
            if family.is_over:
                self._end(family)
                del self._families[life]
                self._saving.discard(life)
                self._tell(life, "exited", family.exit_status)

    def close(self) -> None:
        """Once every first process has been reaped."""
        while children := psutil.Process().children():
            _kill_and_reap(children)

    def _end(self, family: Family) -> None:
        """Each one that dies hands its own children to this process, so the loop reaches them all."""
        while children := [child for child, owner in self._children(family).items() if owner is family]:
            _kill_and_reap(children)

    def _survey(self) -> None:
        if time.monotonic() - self._surveyed_at > _FRESH_SECONDS:
            ended = [family for family in self._families.values() if family.exit_status is not None]
            members = {family: set[psutil.Process]() for family in self._families.values()}
            trees = processes.trees_below(os.getpid())
            for root, family in self._owners(trees, ended[-1] if ended else None).items():
                members[family] |= trees[root]
            for family, found in members.items():
                family.update(found)
            self._surveyed_at = time.monotonic()

    def _children(self, default: Family) -> dict[psutil.Process, Family]:
        return self._owners(psutil.Process().children(), default)

    def _owners(self, children: Iterable[psutil.Process], default: Family | None) -> dict[psutil.Process, Family]:
        """Orphans come to the fork server. One that is new and has left its group is taken for `default`'s."""
        by_pid = {family.pid: family for family in self._families.values()}
        known = {process: family for family in self._families.values() for process in family.members}
        owners = {}
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                if family := by_pid.get(child.pid) or known.get(child) or by_pid.get(os.getpgid(child.pid), default):
                    owners[child] = family
        return owners


def _kill_and_reap(children: list[psutil.Process]) -> None:
    for child in children:
        os.kill(child.pid, signal.SIGKILL)
    for child in children:
        os.waitpid(child.pid, 0)
