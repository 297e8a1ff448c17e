"""What a client needs from a cluster."""

from typing import Protocol

from cluster.topology.names import TaskName
from cluster.topology.state import ClusterState


class ClusterView(Protocol):
    def state(self) -> ClusterState: ...

    def await_change(self, version: int, timeout: float) -> ClusterState:
        """The state once it differs from `version`, or when the time is up."""

    def admit_client(self, name: TaskName | None) -> TaskName:
        """Reserve a name, by default the first free `client:N`."""

    def route_client(self, name: TaskName, port: int, context_id: int) -> str:
        """The address at which tasks reach the client's own server."""

    def dismiss_client(self, name: TaskName) -> None: ...
