"""A program's process and all that it started, as its fork server sees them."""

from __future__ import annotations

import signal

import psutil

from cluster.hosts import processes
from cluster.spawn import WARNINGS


class Family:
    """`heirs` are what the first process left behind, and are now the fork server's own children."""

    def __init__(self, pid: int) -> None:
        self.first: int | None = pid
        self.heirs: set[int] = set()
        self.is_warned = False
        # Since SIGTERM: those that are waited for, and those that are not.
        self._savers: set[psutil.Process] = set()
        self._bystanders: set[psutil.Process] = set()

    def members(self) -> set[psutil.Process]:
        return processes.with_descendants(filter(None, [self.first, *self.heirs]))

    def pass_on(self, number: int) -> bool:
        """Signal the processes that handle it. Any other would die of it, and the run with it."""
        handlers = [process for process in self.members() if processes.handles(process, number)]
        processes.send(handlers, number)
        return bool(handlers)

    def warn(self, has_signal: bool) -> None:
        """Give SIGTERM to those that handle it, unless every process `has_signal` from elsewhere.

        The others go on, since a save may need them: a `tee` behind a pipe, or a peer in a collective.
        """
        if self.is_warned:
            return
        self.is_warned, members = True, self.members()
        if has_signal:
            # By now a handler may have put the default back, so all that survived count.
            handlers = set(filter(processes.may_save, members))
        else:
            handlers = {process for process in members if processes.handles(process, signal.SIGTERM)}
            # Wrappers get it too, and first, or `train && clean_up` would go on to its next command.
            wrappers = _ancestors(handlers, members)
            # A shell runs its trap only once its command has ended.
            others = members if handlers and all(map(processes.is_shell, handlers)) else wrappers
            processes.send(others - handlers, signal.SIGTERM)
            processes.send(handlers, signal.SIGTERM)
        self._savers, self._bystanders = handlers, members - handlers

    def is_saving(self) -> bool:
        """Whether a process that handles SIGTERM is still there, or one that it has started since."""
        if self._savers:
            members = self.members()
            for new in sorted(members - self._savers - self._bystanders, key=lambda process: process.pid):
                (self._bystanders if processes.parent_of(new) in self._bystanders else self._savers).add(new)
            self._savers &= members
        return bool(self._savers)

    def outlives_its_wrapper(self, status: int) -> bool:
        """Whether the first process died of a warning that one below it handles."""
        return -status in WARNINGS and any(processes.handles(process, -status) for process in self.members())


def _ancestors(of: set[psutil.Process], among: set[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    while of := (among - found).intersection(map(processes.parent_of, of)):
        found |= of
    return found
