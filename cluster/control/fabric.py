"""How tasks reach each other: directly, or through the proxy on each host."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from cluster.control.sites import Site, Sites
from cluster.errors import ClusterError, StartError
from cluster.network.plan import Plan, Route
from cluster.topology.config import LOOPBACK, Address, ClusterConfig, Network
from cluster.topology.faults import LinkFault, NetworkFault

_LISTEN_ATTEMPTS = 20


class Fabric:
    def __init__(self, config: ClusterConfig, sites: Sites) -> None:
        self._sites = sites
        self.is_exposed = config.network is Network.TRUSTED
        self.is_proxied = config.network is Network.PROXIED or (bool(sites.remote) and not self.is_exposed)
        self._routes: dict[str, tuple[Site, Route]] = {}
        self._faults: Mapping[int, NetworkFault] = {}
        self._gateways: dict[Site, str] = {}
        self._lock = threading.RLock()
        # Every task is given one ClusterDef, so an address must be free on all hosts. A loopback host of this
        # cluster's own makes that all but certain.
        self._front_host = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
        if self.is_proxied and sites.remote:
            from cluster.network.identity import new_identity

            identity = new_identity()
            self._gateways = {site: f"{site.address}:{site.host.proxy('open_gateway', identity)}" for site in sites}

    def reserve(self, site: Site, wanted: Address) -> tuple[int, str]:
        """The port for a server to listen on, and the address that the cluster advertises for it."""
        in_front = self.is_proxied and not self._sites.remote
        port = site.host.reserve(0 if in_front else wanted.port, self.is_exposed)
        if not self.is_proxied:
            return port, f"{wanted.host if site.address == LOOPBACK else site.address}:{port}"
        return port, self.advertise(site, port, wanted.port if in_front else 0)

    def advertise(self, site: Site, port: int, fixed_port: int = 0) -> str:
        if not self.is_proxied:
            return f"{site.address}:{port}"
        host = self._front_host if self._sites.remote else LOOPBACK
        for _ in range(1 if fixed_port else _LISTEN_ATTEMPTS):
            front = self._sites.home.host.proxy("listen", host, fixed_port)
            if front and all(self._ask(self._sites.remote, "listen", host, front)):
                return f"{host}:{front}"
            self.withdraw(f"{host}:{front}")
        raise StartError(f"port {fixed_port or port} cannot be kept: it is in use")

    def withdraw(self, address: str) -> None:
        if self.is_proxied:
            with self._lock:
                self._routes.pop(address, None)
                list(self._ask(list(self._sites), "unlisten", address))
                self._publish()

    def route(self, routes: Mapping[str, tuple[Site, Route]]) -> None:
        if self.is_proxied:
            with self._lock:
                self._routes.update(routes)
                self._publish()

    def mark_down(self, address: str, life: int) -> None:
        with self._lock:
            if (entry := self._routes.get(address)) and entry[1].life == life:
                self.route({address: (entry[0], entry[1]._replace(alive=False))})

    def impose(self, faults: Mapping[int, NetworkFault]) -> None:
        with self._lock:
            self._faults = faults
            self._publish()

    def reset(self, link: LinkFault) -> None:
        list(self._ask(list(self._sites), "reset", link))

    def _publish(self) -> None:
        for here in self._sites:
            routes = {
                address: route if site is here else route._replace(gateway=self._gateways[site])
                for address, (site, route) in self._routes.items()
            }
            list(self._ask([here], "follow", Plan(routes, self._faults)))

    def _ask(self, sites: list[Site], command: str, *arguments: object) -> Iterator[Any]:
        for site in sites:
            # A host that is lost shows as its tasks being down. It must not stop the others from being told.
            with contextlib.suppress(*[ClusterError] if site is not self._sites.home else []):
                yield site.host.proxy(command, *arguments)
