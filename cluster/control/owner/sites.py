"""The hosts of a cluster, and which task goes on which."""

from __future__ import annotations

import collections
import contextlib
import functools
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cluster.errors import ConfigError, StartError, unknown
from cluster.hosts.host import Host, Notify
from cluster.hosts.local import LocalHost
from cluster.installation import network_identity
from cluster.topology.config import ClusterConfig
from cluster.topology.job import LOOPBACK, Address, Job

if TYPE_CHECKING:
    from cluster.hosts.remote.host import RemoteHost


@dataclass(eq=False)
class Site:
    """A host in use. `name` is None for the owner's machine, and `address` is where other hosts reach it."""

    host: Host
    name: str | None = None
    address: str = LOOPBACK
    share: int = 1
    # An earlier site with the same loopback interface, whose relays serve this one too.
    neighbour: Site | None = None

    @property
    def network(self) -> Site:
        return self.neighbour or self

    @property
    def is_lost(self) -> bool:
        return bool(getattr(self.host, "loss", None))

    @functools.cached_property
    def gpus(self) -> list[str]:
        return self.host.gpus()

    def __str__(self) -> str:
        return self.name or "this machine"


class Sites:
    def __init__(self, config: ClusterConfig, notify: Notify, scratch_folder: str | None) -> None:
        if config.in_process:
            from cluster.hosts.in_process import InProcessHost

            self.home = Site(InProcessHost(notify))
        else:
            self.home = Site(LocalHost(notify, scratch_folder))
        self.remote: list[Site] = []
        self._connections: list[RemoteHost] = []
        self._config = config
        self._notify = notify
        # For each list of hosts that a job has, how many tasks went on each.
        self._placed = collections.Counter[tuple[tuple[str, ...], Site]]()

    @property
    def networks(self) -> list[Site]:
        """One site for each loopback interface that is still in reach."""
        return [site for site in (self.home, *self.remote) if not (site.is_lost or site.neighbour)]

    def connect(self) -> None:
        """Reach every other host, and check its install, before any task starts."""
        if not (self._config.hosts or self._config.slurm):
            return
        from cluster.hosts.remote import reach, slurm
        from cluster.hosts.remote.connecting import connect_all

        hosts = self._config.hosts
        reaches = slurm.nodes(hosts) if self._config.slurm else [*map(reach.by_ssh, hosts)]
        self._connections = connect_all(reaches, self._notify, by_ssh=not self._config.slurm)
        networks = {network_identity(): self.home}
        for (host, _, share), connection in zip(reaches, self._connections, strict=True):
            network, seen_at = connection.greet()
            address = _resolve(host.address or seen_at or host.name)
            self.remote.append(site := Site(connection, host.name, address, share, networks.get(network)))
            networks.setdefault(network, site)
            if not site.neighbour:
                self.home.address = _own_address_towards(address) or self.home.address
        for site in self.remote:
            site.address = site.neighbour.address if site.neighbour else site.address

    def choose(self, job: Job, address: Address, has_room: Callable[[Site], bool]) -> Site:
        """Hosts take turns, in proportion to their shares."""
        if not self.remote:
            return self.home
        by_name = {key: site for site in self.remote for key in (site.address, site.name)}
        for name in job.hosts if address.is_loopback else [address.host]:
            if name not in by_name:
                raise ConfigError(unknown("host", name, [site.name for site in self.remote]))
        if not address.is_loopback:
            return by_name[address.host]
        sites = [by_name[name] for name in job.hosts] or self.remote
        sites = [site for site in sites if not site.is_lost] or sites
        sites, key = [*filter(has_room, sites)] or sites, tuple(job.hosts)
        chosen = min(sites, key=lambda site: (self._placed[key, site] + 0.5) / site.share)
        self._placed[key, chosen] += 1
        return chosen

    def close(self) -> None:
        for connection in self._connections:
            connection.begin_closing()
        with contextlib.ExitStack() as cleanup:
            for host in (self.home.host, *self._connections):
                cleanup.callback(host.close)


def _resolve(host: str) -> str:
    try:
        family, _, _, _, target = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)[0]
    except OSError as error:
        raise StartError(f"{host} has no IP address ({error.strerror}); set the host's address") from None
    return _spell(family, str(target[0]))


def _own_address_towards(address: str) -> str | None:
    """None without a route, as to a host behind a bastion. No packet is sent."""
    family = socket.AF_INET6 if address.startswith("[") else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address.strip("[]"), 9))
        return _spell(family, probe.getsockname()[0])
    return None


def _spell(family: int, address: str) -> str:
    return f"[{address}]" if family == socket.AF_INET6 else address
