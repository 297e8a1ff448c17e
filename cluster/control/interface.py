"""What `Cluster` needs of a running cluster. `Owner` is the real one, and `OwnerProxy` one in another process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from cluster.client.transport.view import ClusterView
from cluster.events import Event, Traffic
from cluster.topology.config import ClusterConfig
from cluster.topology.fault_kind import FaultKind, LinkFault
from cluster.topology.names import TaskName
from cluster.topology.state import ClusterState, KillOutcome, TaskStatus, Usage

if TYPE_CHECKING:
    from cluster.control.stacks import Stacks


class Queries(Protocol):
    """These never wait for a change that is under way."""

    def state(self) -> ClusterState: ...

    def await_change(self, version: int, timeout: float) -> ClusterState: ...

    def config(self) -> ClusterConfig: ...

    def events(self) -> list[Event]: ...


class Requests(Queries, ClusterView, Protocol):
    """All that another process may ask of an owner. Arguments and results are plain data."""

    def stacks(self, tasks: Sequence[TaskName]) -> Stacks: ...

    def usage(self, seconds: float) -> dict[TaskName, Usage]: ...

    def type_into_debugger(self, task: TaskName, token: str, line: str) -> bool: ...

    def traffic(self) -> dict[tuple[str, str], Traffic]: ...

    def add(self, job: str) -> TaskStatus: ...

    def remove(self, task: TaskName) -> None: ...

    def restart(self, task: TaskName) -> TaskStatus: ...

    def replace(self, task: TaskName) -> TaskStatus: ...

    def kill(self, tasks: Sequence[TaskName], number: int) -> KillOutcome: ...

    def preempt(self, tasks: Sequence[TaskName]) -> None: ...

    def inject(self, fault_id: int, fault: FaultKind) -> None: ...

    def undo(self, fault_ids: Sequence[int]) -> None: ...

    def resume(self, task: TaskName) -> None: ...

    def reset(self, link: LinkFault) -> None: ...


class ClusterControl(Requests, Protocol):
    def close(self) -> None:
        """End this process's use of the cluster. If it is the owner, that ends the cluster."""

    def shut_down(self) -> None:
        """End the cluster, whoever owns it."""
