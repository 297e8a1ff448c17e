"""The process that carries connections between hosts, as bytes under mutual TLS.

On each host it listens at the addresses of the tasks that are elsewhere, and at a gateway for the other hosts. It knows
nothing of gRPC, which makes it quick, and leaves faults and traces to `proxy.py`.
"""

import contextlib
import mmap
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator

from cluster import rpc
from cluster.network import tls
from cluster.network.guard import port_filter
from cluster.network.orders import take_orders
from cluster.network.plan import Destination, Identity, RelayPlan

_CONNECT_SECONDS = 10.0
# A connection between hosts begins with the address that it is for, padded to this length.
_ADDRESS_BYTES = 32
# Strangers can reach the gateway, and must not use up the threads and descriptors that the cluster's calls need.
_HANDSHAKES_AT_ONCE = 256

type End = socket.socket | tls.TlsConnection


class Tunnel:
    def __init__(self) -> None:
        self._plan = RelayPlan()
        self._listeners: dict[str, tuple[socket.socket, int]] = {}
        # The sockets of each connection, with the address and the life that it is for.
        self._carried: dict[socket.socket, tuple[str, int]] = {}
        self._lock = threading.Lock()
        self._handshakes = threading.Semaphore(_HANDSHAKES_AT_ONCE)
        self._contexts: dict[bool, ssl.SSLContext] = {}

    def listen(self, host: str, port: int, keeper: int) -> None:
        """Serve an advertised address, beside its keeper. That stays open here too, or the server could outlive it."""
        address, listener = f"{host}:{port}", port_filter.bind(host, port, beside_others=True)
        self._listeners[address] = (listener, keeper)
        _serve(listener, lambda caller: self._send_out(caller, address))

    def unlisten(self, address: str) -> None:
        if address in self._listeners:
            listener, keeper = self._listeners.pop(address)
            listener.shutdown(socket.SHUT_RDWR)
            os.close(keeper)

    def open_gateway(self, identity: Identity, port: int) -> int:
        self._contexts = {is_server: tls.new_context(identity, is_server=is_server) for is_server in (True, False)}
        family = port_filter.family()
        try:
            listener = socket.create_server(("", port), family=family, dualstack_ipv6=family == socket.AF_INET6)
        except OSError:
            return 0
        _serve(listener, self._bring_in)
        return int(listener.getsockname()[1])

    def follow(self, plan: RelayPlan) -> None:
        """Calls to a life that is over fail at once, even if its host is lost and sends no reset."""
        with self._lock:
            self._plan = plan
            for end, (address, life) in self._carried.items():
                if not ((route := plan.routes.get(address)) and route.alive and route.life == life):
                    with contextlib.suppress(OSError):
                        end.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _carrying(self, end: socket.socket, address: str) -> Iterator[Destination]:
        with self._lock:
            if not ((route := self._plan.routes.get(address)) and route.alive):
                raise ConnectionRefusedError
            self._carried[end] = (address, route.life)
        try:
            yield route
        finally:
            with self._lock:
                del self._carried[end]

    def _send_out(self, caller: socket.socket, address: str) -> None:
        with self._carrying(caller, address) as route:
            host, _, port = str(route.gateway).rpartition(":")
            with _connect(host.strip("[]"), int(port)) as raw, self._carrying(raw, address):
                gateway = tls.TlsConnection(raw, self._contexts[False])
                gateway.sendall(address.encode().ljust(_ADDRESS_BYTES))
                _join(caller, gateway)

    def _bring_in(self, raw: socket.socket) -> None:
        if not self._handshakes.acquire(blocking=False):
            return
        try:
            caller = tls.TlsConnection(raw, self._contexts[True])
        finally:
            self._handshakes.release()
        header = bytearray(_ADDRESS_BYTES)
        caller.recv_into(memoryview(header))
        address = header.decode(errors="replace").strip()
        with self._carrying(raw, address) as route:
            target = address if self._plan.is_proxied else f"{port_filter.LOOPBACK}:{route.port}"
            host, _, port = target.partition(":")
            with _connect(host, int(port)) as server:
                _join(caller, server)


def _connect(host: str, port: int) -> socket.socket:
    connection = socket.create_connection((host, port), _CONNECT_SECONDS)
    _tune(connection)
    return connection


def _tune(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _serve(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    """On threads, until the listener is shut down."""

    def answer(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            _tune(connection)
            handle(connection)

    def accept_all() -> None:
        # The guard hands a connection over only to an `accept` that begins after it has come.
        poll = select.poll()
        poll.register(listener, select.POLLIN)
        with listener:
            while not poll.poll()[0][1] & select.POLLHUP:
                try:
                    threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()
                except BlockingIOError:
                    pass
                except OSError, RuntimeError:
                    # Out of descriptors or threads, which may pass.
                    time.sleep(0.01)

    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    threading.Thread(target=accept_all, daemon=True).start()


def _join(one: End, other: End) -> None:
    answers = threading.Thread(target=_pump, args=(other, one), daemon=True)
    answers.start()
    _pump(one, other)
    answers.join()


def _pump(source: End, target: End) -> None:
    # Mapped, so that a connection with only small messages takes a page of it.
    buffer = memoryview(mmap.mmap(-1, tls.BUFFER_BYTES, mmap.MAP_PRIVATE))
    with contextlib.suppress(OSError):
        while count := source.recv_into(buffer):
            # To stop reading would reset the source, and could cost it the target's last words.
            with contextlib.suppress(OSError):
                target.sendall(buffer[:count])
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def main(descriptor: int, owner: int) -> None:
    take_orders(descriptor, owner, rpc.on(Tunnel()))
