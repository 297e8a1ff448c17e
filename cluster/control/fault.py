"""The handle of a lasting fault."""

import os
from typing import Protocol, Self

from cluster.topology.fault_kind import FaultKind


class _Undoes(Protocol):
    def _undo(self, *fault_ids: int) -> None: ...


class Fault:
    """In force from the call that made it until `undo`, or the end of its `with`. Undoing twice is harmless."""

    def __init__(self, cluster: _Undoes, fault_id: int, fault: FaultKind) -> None:
        self._cluster = cluster
        self._pid = os.getpid()
        self.id = fault_id
        self.tasks = fault.tasks
        self._description = str(fault)

    def undo(self) -> None:
        """Take the fault away."""
        self._cluster._undo(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A forked child leaves the block too when it exits, and the fault is its parent's.
        if os.getpid() == self._pid:
            self.undo()

    def __str__(self) -> str:
        return self._description

    def __repr__(self) -> str:
        return f"<Fault {self}>"
