"""The hosts of a cluster, and which task goes on which."""

from __future__ import annotations

import contextlib
import itertools
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cluster import rpc
from cluster.errors import ConfigError, StartError, unknown
from cluster.hosts.host import Host, Notify
from cluster.hosts.local import LocalHost
from cluster.installation import network_identity
from cluster.network.plan import ProxyControl
from cluster.topology.config import LOOPBACK, Address, ClusterConfig, Job

if TYPE_CHECKING:
    from cluster.hosts.remote.host import RemoteHost


@dataclass(eq=False)
class Site:
    """A host in use. `name` is None for the owner's machine, and `address` is where other hosts reach it."""

    host: Host
    name: str | None = None
    address: str = LOOPBACK
    gpus_in_use: set[str] = field(default_factory=set)
    # An earlier site with the same loopback interface, whose proxy serves this one too.
    neighbour: Site | None = None

    @property
    def proxy(self) -> ProxyControl:
        return rpc.stand_in(ProxyControl, self.host.ask_proxy)

    @property
    def is_lost(self) -> bool:
        return bool(getattr(self.host, "loss", None))

    def take_gpus(self, job: Job) -> tuple[str, ...]:
        free = (gpu for gpu in map(str, itertools.count()) if gpu not in self.gpus_in_use)
        own = tuple(itertools.islice(free, job.gpus.each))
        self.gpus_in_use.update(own)
        return own or job.gpus.shared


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
        self._turns: dict[tuple[str, ...], Iterator[int]] = {}

    @property
    def with_proxies(self) -> list[Site]:
        return [site for site in (self.home, *self.remote) if not (site.is_lost or site.neighbour)]

    def connect(self) -> None:
        """Reach every other host, and check its install, before any task starts."""
        if not (self._config.hosts or self._config.slurm):
            return
        from cluster.hosts.remote import reach
        from cluster.hosts.remote.host import RemoteHost

        wanted = reach.slurm_hosts(self._config.hosts) if self._config.slurm else self._config.hosts
        command = reach.srun_command if self._config.slurm else reach.ssh_command
        for host in wanted:
            self._connections.append(RemoteHost(host.name, command(host), self._notify))
        networks = {network_identity(): self.home}
        for host, connection in zip(wanted, self._connections, strict=True):
            network, seen_at = connection.greet()
            address, own_address = _route_to(host.address or seen_at or host.name)
            self.remote.append(site := Site(connection, host.name, address, neighbour=networks.get(network)))
            networks.setdefault(network, site)
            if not site.neighbour:
                self.home.address = own_address
        for site in self.remote:
            site.address = site.neighbour.address if site.neighbour else site.address

    def choose(self, job: Job, address: Address) -> Site:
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
        return sites[next(self._turns.setdefault(tuple(job.hosts), itertools.count())) % len(sites)]

    def close(self) -> None:
        for connection in self._connections:
            connection.begin_closing()
        with contextlib.ExitStack() as cleanup:
            for host in (self.home.host, *self._connections):
                cleanup.callback(host.close)


def _route_to(host: str) -> tuple[str, str]:
    """The host's IP address, and this machine's as that host sees it. No packet is sent."""
    try:
        family, _, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            form = "[{}]" if family == socket.AF_INET6 else "{}"
            return form.format(target[0]), form.format(probe.getsockname()[0])
    except OSError as error:
        raise StartError(f"there is no route to {host} ({error.strerror}); set the host's address") from None
