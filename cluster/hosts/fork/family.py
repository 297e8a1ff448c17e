"""A program's process and all that it started, as its fork server sees them."""

import signal
import time

import psutil

from cluster.hosts import processes
from cluster.spawn import WARNINGS

# For a wrapper such as `timeout` to pass SIGTERM on by itself. A second one would kill a handler that has stepped down.
_FORWARD_SECONDS = 0.5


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
        self._warned_at = 0.0
        # Handlers below other handlers, which are yet to get SIGTERM from us.
        self._inner: set[psutil.Process] = set()
        # Shells that are stopped, so that their traps clean nothing up under a save.
        self._held: set[psutil.Process] = set()
        self.has_held_shells = False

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
            shells = set(filter(processes.is_shell, handlers))
            if shells and shells == handlers:
                # A shell runs its trap only once its command has ended.
                processes.send([*handlers, *self.members - handlers], signal.SIGTERM)
            else:
                wrappers = _ancestors(handlers - shells, self.members)
                self._held, self.has_held_shells = shells & wrappers, bool(shells & wrappers)
                processes.send(self._held, signal.SIGSTOP)
                self._inner = {one for one in handlers if _ancestors({one}, self.members) & handlers - shells}
                # Wrappers get it too, and first, or `train && clean_up` would go on to its next command.
                processes.send([*wrappers - handlers, *handlers - self._inner], signal.SIGTERM)
        self._is_warned, self._warned_at = True, time.monotonic()
        self._savers, self._bystanders = handlers, self.members - handlers

    @property
    def is_saving(self) -> bool:
        """Whether a process that handles SIGTERM is still there, or one that it has started since."""
        return bool(self._savers)

    def update(self, members: set[psutil.Process]) -> None:
        self.members = members
        if self._inner and time.monotonic() - self._warned_at > _FORWARD_SECONDS:
            processes.send([one for one in self._inner if processes.handles(one, signal.SIGTERM)], signal.SIGTERM)
            self._inner.clear()
        if self._savers:
            for new in sorted(members - self._savers - self._bystanders, key=lambda process: process.pid):
                (self._bystanders if processes.parent_of(new) in self._bystanders else self._savers).add(new)
            if self._held and not self._savers & members - self._held:
                processes.send(self._held, signal.SIGCONT)
                self._held.clear()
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
