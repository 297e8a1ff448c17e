"""The handle of one life of a task."""

from typing import Protocol

from cluster.topology.state import ClusterState, State, TaskStatus


class _HasState(Protocol):
    @property
    def state(self) -> ClusterState: ...


class Task:
    """One process of a cluster. It is always up to date, also in a process that has attached to the cluster.

    It has a `name` such as "worker:0", an `address`, a `pid`, a `host` (None for this machine), and `is_program`.
    `restart` and `replace` begin another life with a Task of its own, and this one stays dead.
    """

    def __init__(self, cluster: _HasState, status: TaskStatus) -> None:
        self.name = status.name
        self.address = status.address
        self.pid = status.pid
        self.host = status.host
        self.is_program = status.is_program
        self._cluster = cluster
        self._first = status

    @property
    def state(self) -> State:
        """running, paused or dead."""
        return self._status().state

    @property
    def exit_status(self) -> int | None:
        """Negative for a signal. None while it lives, or if it was lost with its host."""
        return self._status().exit_status

    @property
    def ending(self) -> str:
        """How it ended, such as "was killed by SIGKILL". Empty while it lives."""
        return self._status().ending

    def _status(self) -> TaskStatus:
        state, life = self._cluster.state, self._first.life
        current = state.tasks.get(self.name)
        return current if current and current.life == life else state.superseded.get(life, self._first)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and other._first.life == self._first.life

    def __hash__(self) -> int:
        return self._first.life

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Task {self.name} at {self.address}, pid {self.pid}: {self.state}>"
