"""What a proxy or a tunnel is told: where each task really is, and which faults are in force."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from cluster.events import Calls, Traffic
from cluster.topology.fault_kind import FaultKind, LinkFault
from cluster.topology.names import TaskName

# A tunnel only carries bytes between hosts. It has a gateway, and a proxy has faults, traffic and calls.
type RelayKind = Literal["proxy", "tunnel"]


class Destination(NamedTuple):
    """`gateway` is where the tunnel of the task's host is reached, if there are tunnels.

    A `patient` task is a program, whose server starts when the program sees fit, so calls wait for it.
    """

    task: TaskName
    port: int
    life: int = 0
    alive: bool = True
    patient: bool = False
    context_id: int = 0
    gateway: str | None = None


@dataclass(frozen=True)
class RelayPlan:
    """Routes are keyed by the address that the cluster advertises, on which the relays listen."""

    routes: Mapping[str, Destination] = field(default_factory=dict)
    faults: Mapping[int, FaultKind] = field(default_factory=dict)
    is_proxied: bool = False


class Identity(NamedTuple):
    """One cluster's key and self-signed certificate, in PEM. Its tunnels trust nothing else."""

    key: bytes
    certificate: bytes

    def __repr__(self) -> str:
        return "Identity(...)"


class RelayControl(Protocol):
    """What the owner of a cluster asks of a host's proxy or tunnel."""

    def listen(self, host: str, port: int) -> int:
        """Serve an advertised address. Returns its port, or 0 if that is taken."""

    def unlisten(self, address: str) -> None: ...

    def open_gateway(self, identity: Identity, port: int) -> int:
        """Serve other hosts, if they hold this cluster's key. Returns the port, or 0 if that is taken."""

    def follow(self, plan: RelayPlan) -> None: ...

    def reset(self, link: LinkFault) -> None: ...

    def traffic(self) -> dict[tuple[str, str], Traffic]: ...

    def take_calls(self, go_on: bool) -> Calls:
        """Those since the last time. Calls are kept only after this has been asked with `go_on`."""


TLS_NAME = "tfcluster"
