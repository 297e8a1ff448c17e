"""The hosts of a cluster, and which task goes on which."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from cluster.errors import ConfigError, unknown
from cluster.hosts.host import Host, Notify
from cluster.hosts.local import LocalHost
from cluster.topology.config import LOOPBACK, Address, ClusterConfig, Job


@dataclass(eq=False)
class Site:
    """A host in use. `name` is None for the owner's machine, and `address` is where other hosts reach it."""

    host: Host
    name: str | None = None
    address: str = LOOPBACK
    gpus_in_use: set[str] = field(default_factory=set)
    is_lost: bool = False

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
        self._config = config
        self._notify = notify
        self._turns: dict[tuple[str, ...], Iterator[int]] = {}

    def __iter__(self) -> Iterator[Site]:
        return (site for site in (self.home, *self.remote) if not site.is_lost)

    def connect(self) -> None:
        """Reach every other host, and check its install, before any task starts."""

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
        for site in (*self.remote, self.home):
            site.host.close()
