"""A program's process and all that it started, as its fork server sees them."""

from __future__ import annotations

import signal

import psutil

from cluster.hosts import processes
from cluster.spawn import WARNINGS


class Family:
    """`pid` is the first process's, and names its process group. `members` are as the last survey found them."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.exit_status: int | None = None
        self.members: set[psutil.Process] = set()
        self.is_killed = False
        # Those that every process got.
        self.broadcasts: set[int] = set()
        self._is_warned = False
        # Since SIGTERM: those that are waited for, and those that are not.
        self._savers: set[psutil.Process] = set()
        self._bystanders: set[psutil.Process] = set()
        self._quiet_surveys = 0

    def pass_on(self, number: int) -> bool:
        """Signal the processes that handle it. Any other would die of it, and the run with it."""
        handlers = [process for process in self.members if processes.handles(process, number)]
        processes.send(handlers, number)
        return bool(handlers)

    def warn(self) -> None:
        """Give SIGTERM to those that handle it, unless every process has had it.

        The others go on, since a save may need them: a `tee` behind a pipe, or a peer in a collective.
        """
        if self._is_warned:
            return
        if signal.SIGTERM in self.broadcasts:
            # By now a handler may have put the default back, so all that survived count.
            handlers = set(filter(processes.may_save, self.members))
        else:
            handlers = {process for process in self.members if processes.handles(process, signal.SIGTERM)}
            if handlers and all(map(processes.is_shell, handlers)):
                # A shell runs its trap only once its command has ended.
                processes.send([*handlers, *self.members - handlers], signal.SIGTERM)
            else:
                # Wrappers get it too, and first, or `train && clean_up` would go on to its next command.
                processes.send([*_ancestors(handlers, self.members) - handlers, *handlers], signal.SIGTERM)
        self._is_warned, self._savers, self._bystanders = True, handlers, self.members - handlers

    @property
    def is_saving(self) -> bool:
        """Whether a process that handles SIGTERM is still there, or one that it has started since."""
        return bool(self._savers)

    def update(self, members: set[psutil.Process]) -> None:
        self.members = members
        if self._savers:
            for new in sorted(members - self._savers - self._bystanders, key=lambda process: process.pid):
                (self._bystanders if processes.parent_of(new) in self._bystanders else self._savers).add(new)
            # One survey can miss a process that is started as its parent ends.
            self._quiet_surveys = 0 if self._savers & members else self._quiet_surveys + 1
            if self._quiet_surveys > 1:
                self._savers.clear()

    @property
    def is_over(self) -> bool:
        """Once the first process has ended, unless that was a wrapper around a process that is saving."""
        if self.exit_status is None or self.is_killed:
            return self.exit_status is not None
        if self._is_warned:
            return not self.is_saving
        if (number := -self.exit_status) in self.broadcasts:
            return not self.members
        return not (number in WARNINGS and any(processes.handles(process, number) for process in self.members))


def _ancestors(of: set[psutil.Process], among: set[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    while of := (among - found).intersection(map(processes.parent_of, of)):
        found |= of
    return found
