"""How tasks reach each other: directly, unless there are hosts to cross or faults to apply.

Between hosts, connections go through each host's tunnel. On a proxied network, they then go through the proxy on the
callee's host. Both are relays, which listen at the addresses that the cluster advertises.
"""

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cluster import rpc
from cluster.control.owner.sites import Site, Sites
from cluster.errors import ClusterError, StartError
from cluster.events import Calls, Traffic
from cluster.network.plan import Destination, RelayControl, RelayKind, RelayPlan
from cluster.network.sockets import sever_calls_to
from cluster.topology.config import ClusterConfig, Network
from cluster.topology.fault_kind import FaultKind, LinkFault
from cluster.topology.job import LOOPBACK, Address

_LISTEN_ATTEMPTS = 20
_REFUSE_SECONDS = 0.2
_NO_PORT = "no port was found that is free on all hosts"


class Relay(NamedTuple):
    site: Site
    kind: RelayKind

    @property
    def control(self) -> RelayControl:
        return rpc.stand_in(RelayControl, functools.partial(self.site.host.ask_relay, self.kind))


class Fabric:
    def __init__(self, config: ClusterConfig, sites: Sites) -> None:
        self._sites = sites
        self._gateway_port = config.gateway_port or 0
        self.is_exposed = config.network is Network.TRUSTED
        self.is_proxied = config.network is Network.PROXIED
        self.gateways: dict[Site, str] = {}
        self._routes: dict[str, tuple[Site, Destination]] = {}
        self._faults: Mapping[int, FaultKind] = {}
        self._lock = threading.RLock()
        self._unreachable: frozenset[str] = frozenset()
        self._closed = threading.Event()
        self._front_hosts: dict[Site, str] = {}

    @property
    def is_tunnelled(self) -> bool:
        return bool(self.gateways)

    @property
    def _is_relayed(self) -> bool:
        return self.is_proxied or self.is_tunnelled

    @property
    def _proxies(self) -> list[Relay]:
        return [Relay(site, "proxy") for site in self._sites.networks] if self.is_proxied else []

    @property
    def _relays(self) -> list[Relay]:
        return self._proxies + ([Relay(site, "tunnel") for site in self._sites.networks] if self.is_tunnelled else [])

    def open(self) -> None:
        if self.is_exposed or len(sites := self._sites.networks) < 2:
            return
        from cluster.network.identity import new_identity

        identity = new_identity()
        with ThreadPoolExecutor(len(sites)) as pool:
            tunnels = [Relay(site, "tunnel").control for site in sites]
            ports = list(pool.map(lambda tunnel: tunnel.open_gateway(identity, self._gateway_port), tunnels))
        for site, port in zip(sites, ports, strict=True):
            if not port:
                raise StartError(f"the gateway port {self._gateway_port} cannot be opened on {site}; is it in use?")
            self.gateways[site] = f"{site.address}:{port}"

    def reserve(self, site: Site, wanted: Address) -> tuple[int, str]:
        """The port for a server to listen on, and the address that the cluster advertises for it."""
        if not self._is_relayed:
            port = site.host.reserve(wanted.port, self.is_exposed)
            return port, f"{site.address if self._sites.remote else wanted.host}:{port}"
        if self._sites.remote:
            return self._reserve_on_all_hosts(site)
        port = site.host.reserve(0, False)
        if not (front := Relay(site, "proxy").control.listen(LOOPBACK, wanted.port)):
            raise StartError(f"port {wanted.port} cannot be kept: it is in use")
        return port, f"{LOOPBACK}:{front}"

    def _reserve_on_all_hosts(self, site: Site) -> tuple[int, str]:
        """A server listens on the port of its own entry, and a chief passes that entry on. So both ports are one."""
        # With no proxy, callers on the task's own host go straight to its port.
        relays = self._tunnels_towards(site) + ([Relay(site.network, "proxy")] if self.is_proxied else [])
        for _ in range(_LISTEN_ATTEMPTS):
            if self._listen(relays, host := self._front_host(site), port := site.host.reserve(0, False)):
                return port, f"{host}:{port}"
            site.host.release(port)
        raise StartError(_NO_PORT)

    def advertise(self, site: Site, port: int) -> str:
        """For a client's server, which has its port already."""
        if not self._is_relayed:
            return f"{site.address}:{port}"
        own = Relay(site, "proxy" if self.is_proxied else "tunnel")
        for _ in range(_LISTEN_ATTEMPTS):
            front = own.control.listen(host := self._front_host(site), 0)
            if front and self._listen(self._tunnels_towards(site), host, front):
                return f"{host}:{front}"
        raise StartError(_NO_PORT)

    def _tunnels_towards(self, site: Site) -> list[Relay]:
        return [Relay(other, "tunnel") for other in self._sites.networks if other is not site.network]

    def _front_host(self, site: Site) -> str:
        # Every task is given one ClusterDef, so an address must be free on all hosts. A loopback host that stands
        # for one site of one cluster makes that all but certain.
        unique = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
        return self._front_hosts.setdefault(site, unique) if self._sites.remote else LOOPBACK

    def _listen(self, relays: list[Relay], host: str, port: int) -> bool:
        """On all, or on none."""
        if not (is_free := all(self._ask(relays, lambda relay: relay.listen(host, port)))):
            self.withdraw(f"{host}:{port}")
        return is_free

    def withdraw(self, address: str) -> None:
        if self._is_relayed:
            with self._lock:
                self._routes.pop(address, None)
                self._ask(self._relays, lambda relay: relay.unlisten(address))
                self._publish()

    def route(self, routes: Mapping[str, tuple[Site, Destination]]) -> None:
        if self._is_relayed:
            with self._lock:
                self._routes.update(routes)
                self._publish()

    def mark_down(self, site: Site, address: str, life: int) -> None:
        """Have calls to a life that is over fail at once. Returns at once itself."""
        if self._is_relayed:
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
        self._ask(self._proxies, lambda proxy: proxy.reset(link))

    def traffic(self) -> dict[tuple[str, str], Traffic]:
        links: dict[tuple[str, str], Traffic] = {}
        for counted in self._ask(self._proxies, lambda proxy: proxy.traffic()):
            for link, traffic in counted.items():
                links[link] = links.get(link, Traffic()).plus(*traffic)
        return links

    def take_calls(self, go_on: bool) -> list[Calls]:
        return self._ask(self._proxies, lambda proxy: proxy.take_calls(go_on))

    def _publish(self) -> None:
        routes = {
            address: route._replace(gateway=self.gateways.get(site.network))
            for address, (site, route) in self._routes.items()
        }
        self._ask(self._relays, lambda relay: relay.follow(RelayPlan(routes, self._faults, self.is_proxied)))

    def _ask[T](self, relays: list[Relay], request: Callable[[RelayControl], T]) -> list[T]:
        answers = []
        for relay in relays:
            try:
                answers.append(request(relay.control))
            except ClusterError:
                # A host that is lost shows as its tasks being down. It must not stop the others from being told.
                if relay.site is self._sites.home:
                    raise
        return answers
