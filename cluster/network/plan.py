"""What a proxy is told: where each task really is, and which faults are in force."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from cluster.events import Calls, Traffic
from cluster.topology.fault_kind import FaultKind, LinkFault
from cluster.topology.names import TaskName


class Destination(NamedTuple):
    """`gateway` is the proxy of the task's host, or None where the task is on this one.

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
class ProxyPlan:
    """Routes are keyed by the address that the cluster advertises, on which the proxy listens."""

    routes: Mapping[str, Destination] = field(default_factory=dict)
    faults: Mapping[int, FaultKind] = field(default_factory=dict)


class Identity(NamedTuple):
    """One cluster's key and self-signed certificate, in PEM. Its proxies trust nothing else."""

    key: bytes
    certificate: bytes

    def __repr__(self) -> str:
        return "Identity(...)"


class ProxyControl(Protocol):
    """What the owner of a cluster asks of a host's proxy."""

    def listen(self, host: str, port: int) -> int:
        """Serve an advertised address. Returns its port, or 0 if that is taken."""

    def unlisten(self, address: str) -> None: ...

    def open_gateway(self, identity: Identity, port: int) -> int:
        """Serve other hosts, if they hold this cluster's key. Returns the port, or 0 if that is taken."""

    def follow(self, plan: ProxyPlan) -> None: ...

    def reset(self, link: LinkFault) -> None: ...

    def traffic(self) -> dict[tuple[str, str], Traffic]: ...

    def take_calls(self, go_on: bool) -> Calls:
        """Those since the last time. Calls are kept only after this has been asked with `go_on`."""


TLS_NAME = "tfcluster"
