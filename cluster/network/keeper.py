"""Holds a port from before its server starts until after it is gone, and has the guard decide who reaches it."""

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Callable

from cluster.errors import StartError
from cluster.network.guard import port_filter
from cluster.network.guard.socket_table import listeners_beside
from cluster.network.guard_process import GuardProcess
from cluster.network.sockets import sever

_PROOF_SECONDS = 60.0


class PortKeeper:
    """It serves nobody until `open`."""

    def __init__(self, port: int = 0, host: str = "", *, beside_others: bool = False) -> None:
        """Port 0 picks an unused one. With `beside_others`, one host's keeper may share a port with that for all."""
        self.guard: GuardProcess | None = None
        self.on_guard_death: Callable[[], None] = lambda: None
        self._guard_lock = threading.RLock()
        self._host = host
        self._secret = os.urandom(port_filter.SECRET_BYTES)
        self._is_exposed = False
        # Without the filter a listener would take half of the server's connections, so the port is only bound.
        self._has_filter = not port_filter.obstacle()
        with contextlib.ExitStack() as unless_kept:
            try:
                self.socket = unless_kept.enter_context(port_filter.bind(host, port, beside_others=beside_others))
                if self._has_filter and beside_others:
                    # With a filter already in place, the kernel would not let it listen beside the other.
                    self.socket.listen(socket.SOMAXCONN)
                    port_filter.attach(self.socket, port_filter.NOBODY)
                elif self._has_filter:
                    port_filter.listen(self.socket, port_filter.NOBODY)
            except OSError as error:
                reason = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
                raise StartError(f"port {port} cannot be kept: {reason}") from None
            unless_kept.pop_all()
        self.port: int = self.socket.getsockname()[1]

    def open(self, *, exposed: bool = False) -> None:
        """To this user on this machine, or if `exposed` to everyone."""
        self._is_exposed = exposed
        if self._has_filter:
            port_filter.attach(self.socket, port_filter.EVERYBODY if exposed else port_filter.only_with(self._secret))
            self._hold_guard()
        elif not exposed:
            raise StartError(port_filter.describe_refusal(str(port_filter.obstacle())))

    def shut(self) -> None:
        """For a server that cannot stop. It gets no new connection until `open`."""
        self._turn_everyone_away()
        self._release_guard()

    def has_server(self) -> bool:
        return len(listeners_beside(self.socket)) > 1

    def prove(self) -> None:
        """Call the running server as a stranger would. Raises StartError unless that is refused."""
        if self._is_exposed:
            return
        # The filter has no say over a server of the other address family.
        if set(families := [*listeners_beside(self.socket).values()]) != {self.socket.family} or len(families) < 2:
            raise StartError(port_filter.describe_refusal(f"the server on port {self.port} is outside the port filter"))
        with socket.socket() as stranger, contextlib.suppress(ConnectionError):
            stranger.settimeout(_PROOF_SECONDS)
            try:
                port_filter.dial(stranger, self._host, self.port, None)
                # A gRPC server speaks first.
                is_served = bool(stranger.recv(1))
            except TimeoutError:
                raise StartError(f"the guard of port {self.port} does not answer") from None
            if is_served:
                raise StartError(port_filter.describe_refusal(f"the server on port {self.port} answered a stranger"))

    def cut_off_server(self) -> None:
        """End the listeners and connections of a server in this process, for good."""
        own = os.fstat(self.socket.fileno()).st_ino
        self._turn_everyone_away()
        # Twice, for a connection that was accepted during the first round.
        for _ in range(2):
            sever(self.port, lambda candidate: os.fstat(candidate.fileno()).st_ino != own)

    def close(self) -> None:
        """Only once the server is gone, or it would be open to everyone."""
        # The guard holds the socket too, as may a forked copy of this process, and would keep the port listening.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        self._release_guard()

    def _turn_everyone_away(self) -> None:
        if self._has_filter:
            port_filter.attach(self.socket, port_filter.NOBODY)

    def _hold_guard(self) -> None:
        with self._guard_lock:
            if not (self.guard and self.guard.is_running):
                self._release_guard()
                self.guard = GuardProcess.hold()
                self.guard.on_death.append(self._replace_guard)
                self.guard.watch(self.socket, self._secret)

    def _replace_guard(self) -> None:
        with self._guard_lock:
            if self.guard:
                self.on_guard_death()
                self._hold_guard()

    def _release_guard(self) -> None:
        with self._guard_lock:
            if guard := self.guard:
                self.guard = None
                guard.on_death.remove(self._replace_guard)
                guard.release()
