"""How tasks reach each other: directly, or through the proxy on each host."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

from cluster.control.owner.sites import Site, Sites
from cluster.errors import ClusterError, StartError
from cluster.events import Calls, Traffic
from cluster.network.plan import Destination, ProxyPlan
from cluster.network.sockets import sever_calls_to
from cluster.topology.config import ClusterConfig, Network
from cluster.topology.fault_kind import FaultKind, LinkFault
from cluster.topology.job import LOOPBACK, Address

T = TypeVar("T")
_LISTEN_ATTEMPTS = 20
_REFUSE_SECONDS = 0.2
_NO_PORT = "the proxies found no port that is free on all hosts"


class Fabric:
    def __init__(self, config: ClusterConfig, sites: Sites) -> None:
        self._sites = sites
        self._gateway_port = config.gateway_port or 0
        self.is_exposed = config.network is Network.TRUSTED
        self.is_proxied = config.network is Network.PROXIED or (
            bool(config.hosts or config.slurm) and not self.is_exposed
        )
        self._routes: dict[str, tuple[Site, Destination]] = {}
        self._faults: Mapping[int, FaultKind] = {}
        self.gateways: dict[Site, str] = {}
        self._lock = threading.RLock()
        self._unreachable: frozenset[str] = frozenset()
        self._closed = threading.Event()
        self._front_hosts: dict[Site, str] = {}

    def open(self) -> None:
        if self.is_proxied and len(self._sites.with_proxies) > 1:
            from cluster.network.identity import new_identity

            identity = new_identity()
            for site in self._sites.with_proxies:
                if not (port := site.proxy.open_gateway(identity, self._gateway_port)):
                    raise StartError(f"the gateway port {self._gateway_port} cannot be opened on {site}; is it in use?")
                self.gateways[site] = f"{site.address}:{port}"

    def reserve(self, site: Site, wanted: Address) -> tuple[int, str]:
        """The port for a server to listen on, and the address that the cluster advertises for it."""
        if not self.is_proxied:
            port = site.host.reserve(wanted.port, self.is_exposed)
            return port, f"{site.address if self._sites.remote else wanted.host}:{port}"
        if self._sites.remote:
            return self._reserve_on_all_hosts(site)
        port = site.host.reserve(0, False)
        if not (front := self._listen(LOOPBACK, wanted.port)):
            raise StartError(f"port {wanted.port} cannot be kept: it is in use")
        return port, f"{LOOPBACK}:{front}"

    def _reserve_on_all_hosts(self, site: Site) -> tuple[int, str]:
        """A server listens on the port of its own entry, and a chief passes that entry on. So both ports are one."""
        for _ in range(_LISTEN_ATTEMPTS):
            if self._listen(host := self._front_host(site), port := site.host.reserve(0, False)):
                return port, f"{host}:{port}"
            site.host.release(port)
        raise StartError(_NO_PORT)

    def advertise(self, site: Site, port: int) -> str:
        """For a client's server, which has its port already."""
        if not self.is_proxied:
            return f"{site.address}:{port}"
        for _ in range(_LISTEN_ATTEMPTS):
            if front := self._listen(host := self._front_host(site), 0):
                return f"{host}:{front}"
        raise StartError(_NO_PORT)

    def _front_host(self, site: Site) -> str:
        # Every task is given one ClusterDef, so an address must be free on all hosts. A loopback host that stands
        # for one site of one cluster makes that all but certain.
        unique = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
        return self._front_hosts.setdefault(site, unique) if self._sites.remote else LOOPBACK

    def _listen(self, host: str, port: int) -> int:
        home, *others = self._sites.with_proxies
        front = home.proxy.listen(host, port)
        if front and not all(self._ask(others, lambda site: site.proxy.listen(host, front))):
            self.withdraw(f"{host}:{front}")
            return 0
        return front

    def withdraw(self, address: str) -> None:
        if self.is_proxied:
            with self._lock:
                self._routes.pop(address, None)
                self._ask(self._sites.with_proxies, lambda site: site.proxy.unlisten(address))
                self._publish()

    def route(self, routes: Mapping[str, tuple[Site, Destination]]) -> None:
        if self.is_proxied:
            with self._lock:
                self._routes.update(routes)
                self._publish()

    def mark_down(self, site: Site, address: str, life: int) -> None:
        """Have calls to a life that is over fail at once. Returns at once itself."""
        if self.is_proxied:
            # Not on this thread, which may be the one that reads a host's answers.
            threading.Thread(target=self._close_route, args=(address, life), daemon=True).start()
        elif site.is_lost:
            with self._lock:
                if not self._unreachable:
                    threading.Thread(target=self._refuse_for_lost_hosts, daemon=True).start()
                self._unreachable |= {address}

    def close(self) -> None:
        self._closed.set()

    def _close_route(self, address: str, life: int) -> None:
        with self._lock, contextlib.suppress(ClusterError):
            if (entry := self._routes.get(address)) and entry[1].life == life:
                self.route({address: (entry[0], entry[1]._replace(alive=False))})

    def _refuse_for_lost_hosts(self) -> None:
        """A lost host sends no reset, and TensorFlow would wait for it even to take it out of the cluster."""
        while not self._closed.wait(_REFUSE_SECONDS):
            sever_calls_to(self._unreachable)

    def impose(self, faults: Mapping[int, FaultKind]) -> None:
        with self._lock:
            self._faults = faults
            self._publish()

    def reset(self, link: LinkFault) -> None:
        self._ask(self._sites.with_proxies, lambda site: site.proxy.reset(link))

    def traffic(self) -> dict[tuple[str, str], Traffic]:
        links: dict[tuple[str, str], Traffic] = {}
        for counted in self._ask(self._sites.with_proxies, lambda site: site.proxy.traffic()):
            for link, traffic in counted.items():
                links[link] = links.get(link, Traffic()).plus(*traffic)
        return links

    def take_calls(self, go_on: bool) -> list[Calls]:
        return self._ask(self._sites.with_proxies, lambda site: site.proxy.take_calls(go_on))

    def _publish(self) -> None:
        self._ask(self._sites.with_proxies, lambda site: site.proxy.follow(self._plan_for(site)))

    def _plan_for(self, here: Site) -> ProxyPlan:
        routes = {
            address: route._replace(gateway=self._gateway(site.neighbour or site, here))
            for address, (site, route) in self._routes.items()
        }
        return ProxyPlan(routes, self._faults)

    def _gateway(self, site: Site, seen_from: Site) -> str | None:
        return None if site is seen_from else self.gateways[site]

    def _ask(self, sites: list[Site], request: Callable[[Site], T]) -> list[T]:
        answers = []
        for site in sites:
            try:
                answers.append(request(site))
            except ClusterError:
                # A host that is lost shows as its tasks being down. It must not stop the others from being told.
                if site is self._sites.home:
                    raise
        return answers
