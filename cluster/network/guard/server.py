"""The guard's loop: take each connection, look up its user, and reset it or bring it to the server."""

import _thread
import contextlib
import os
import resource
import select
import signal
import socket
import time

from cluster.network.guard import port_filter
from cluster.network.guard.handover import SUPERVISE, Accept
from cluster.network.guard.relay import relay
from cluster.network.guard.socket_table import is_own_user, listeners_beside

_HANDOVER_MILLISECONDS = 2000
_EXEC_SECONDS = 0.1
_FIRST_CHECK_SECONDS, _LAST_CHECK_SECONDS = 0.001, 0.25


class _Port:
    def __init__(self, keeper: socket.socket, secret: bytes) -> None:
        keeper.setblocking(False)
        self.keeper = keeper
        self.inode = os.fstat(keeper.fileno()).st_ino
        host, self._number = keeper.getsockname()[:2]
        self._host = "" if host in ("::", "0.0.0.0") else host.removeprefix("::ffff:")
        self._secret = secret
        # Admitted connections that are not with the server yet, each with the guard's own connection to it.
        self.waiting: dict[socket.socket, socket.socket] = {}
        self.lock = _thread.allocate_lock()

    def admit_or_reset(self) -> None:
        caller, (host, *_) = self.keeper.accept()
        try:
            if not host.endswith(port_filter.GUARD_ADDRESS) and is_own_user(caller):
                _thread.start_new_thread(self._deliver, (caller,))
                return
        except OSError, RuntimeError:
            pass
        caller.setsockopt(*port_filter.RESET_ON_CLOSE)
        caller.close()

    def _deliver(self, caller: socket.socket) -> None:
        """The dial makes the server accept. If it gets the dial itself, gRPC speaks first, and the relay begins."""
        with caller, contextlib.suppress(OSError, RuntimeError), socket.socket() as server:
            with self.lock:
                self.waiting[caller] = server
            with contextlib.suppress(OSError):
                port_filter.dial(server, self._host, self._number, self._secret)
                poll = select.poll()
                poll.register(server, select.POLLIN)
                poll.poll(_HANDOVER_MILLISECONDS)
            with self.lock:
                was_handed_over = self.waiting.pop(caller, None) is None
            if not was_handed_over:
                relay(caller, server)

    def hand_over(self, accept: Accept) -> bool:
        with self.lock:
            if not self.waiting:
                return False
            accept.answer_with(caller := next(iter(self.waiting)))
            with contextlib.suppress(OSError):
                self.waiting.pop(caller).shutdown(socket.SHUT_RDWR)
            return True


class Guard:
    def __init__(self) -> None:
        self._poll = select.epoll()
        self._ports: dict[int, _Port] = {}
        # For each descriptor that reports a process's accepts: its pid, and its memory.
        self._supervised: dict[int, tuple[int, int]] = {}

    def keep(self, keeper: socket.socket, secret: bytes) -> None:
        port = _Port(keeper, secret)
        if any(known.inode == port.inode for known in self._ports.values()):
            keeper.close()
        else:
            self._ports[keeper.fileno()] = port
            self._poll.register(keeper, select.EPOLLIN)

    def serve(self, channel: socket.socket, owner: int) -> None:
        """Until the owner, all who share its channel, and the last server are gone. Without a keeper, one is open."""
        for number in (signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._poll.register(channel, select.EPOLLIN)
        is_wanted, wait = True, _FIRST_CHECK_SECONDS
        while is_wanted or os.getppid() == owner or self._has_servers() or _has_wards():
            wait = wait if is_wanted else min(2 * wait, _LAST_CHECK_SECONDS)
            for descriptor, events in self._poll.poll(None if is_wanted else wait):
                if descriptor in self._ports:
                    self._on_keeper(descriptor, events)
                elif descriptor in self._supervised:
                    self._on_notifier(descriptor, events)
                elif not self._obey(channel):
                    self._poll.unregister(channel)
                    is_wanted = False
        os._exit(0)

    def _obey(self, channel: socket.socket) -> bool:
        try:
            message, descriptors, _, _ = socket.recv_fds(channel, 256, 2)
        except ConnectionError:
            return False
        if message.startswith(SUPERVISE) and len(descriptors) == 2:
            self._supervised[descriptors[0]] = (int(message.split()[1]), descriptors[1])
            self._poll.register(descriptors[0], select.EPOLLIN)
        elif descriptors:
            self.keep(socket.socket(fileno=descriptors[0]), message)
        return bool(message)

    def _on_keeper(self, descriptor: int, events: int) -> None:
        if events & select.EPOLLHUP:
            # Its owner has shut it down.
            self._poll.unregister(descriptor)
            self._ports.pop(descriptor).keeper.close()
            return
        try:
            self._ports[descriptor].admit_or_reset()
        except OSError:
            # Out of descriptors, the keeper stays readable, and this must not spin.
            time.sleep(0.005)

    def _on_notifier(self, descriptor: int, events: int) -> None:
        if not events & select.EPOLLIN:
            # The last process under that filter has ended.
            self._poll.unregister(descriptor)
            os.close(self._supervised.pop(descriptor)[1])
            os.close(descriptor)
            return
        # A call that a signal interrupts is gone at any step, and will be made again.
        with contextlib.suppress(OSError):
            accept = Accept(descriptor, *self._supervised[descriptor])
            if not self._hand_over(accept):
                accept.let_through()

    def _hand_over(self, accept: Accept) -> bool:
        with contextlib.suppress(OSError):
            for port in self._ports.values():
                if port.waiting and accept.listener_inode() in listeners_beside(port.keeper):
                    return port.hand_over(accept)
        return False

    def _has_servers(self) -> bool:
        return any(listeners_beside(port.keeper).keys() - {port.inode} for port in self._ports.values())


def _has_wards() -> bool:
    """Whether a process names this guard in its environment, and so may yet start a server on a kept port."""
    mark = f"{port_filter.GUARD_VARIABLE}={os.getpid()}\0".encode()
    # Twice, for a child that was just being started: during exec, a process shows no environment.
    for pause in (0, _EXEC_SECONDS):
        time.sleep(pause)
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:
                if mark in environment.read():
                    return True
    return False


def main(descriptor: int, owner: int) -> None:
    Guard().serve(socket.socket(fileno=descriptor), owner)
