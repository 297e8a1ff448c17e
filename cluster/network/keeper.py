"""Holds a port from allocation to shutdown, and keeps everything but loopback away from the server on it.

TensorFlow's servers listen on every interface and authenticate nobody. A keeper listens first, in the same
SO_REUSEPORT group, with a filter by which the kernel hands each new connection to socket 1 (the server) if it
came over loopback, and to socket 0 (the keeper) if not. The keeper resets whatever it gets, so while there is
no server, loopback is turned away at once too.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import select
import socket
import struct
import threading
import time

from cluster.errors import StartError

_SO_ATTACH_REUSEPORT_CBPF = 51
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_INTERFACE_INDEX = 0xFFFFF000 + 8
_LOOPBACK_INDEX = 1
_TO_KEEPER, _TO_SERVER = (_RETURN, 0, 0, 0), (_RETURN, 0, 0, 1)
_NOBODY = [_TO_KEEPER]
_EVERYBODY = [_TO_SERVER]
_LOOPBACK_ONLY = [(_LOAD_WORD, 0, 0, _INTERFACE_INDEX), (_JUMP_IF_EQUAL, 0, 1, _LOOPBACK_INDEX), _TO_SERVER, _TO_KEEPER]
RESET_ON_CLOSE = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
_PICK_ATTEMPTS = 20


class PortKeeper:
    def __init__(self, port: int = 0, *, exposed: bool = False) -> None:
        """Port 0 picks an unused one. An `exposed` port serves other machines too."""
        # Another process can take a port between the pick and the bind.
        for attempts_left in reversed(range(1 if port else _PICK_ATTEMPTS)):
            self.port = port or pick_port()
            self.socket = socket.socket(_family())
            try:
                self._listen(exposed)
                break
            except OSError as error:
                self.socket.close()
                if not attempts_left:
                    reason = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
                    raise StartError(f"port {self.port} cannot be kept: {reason}") from None
        self.socket.setblocking(False)
        _doorman(os.getpid()).watch(self.socket)

    def _listen(self, exposed: bool) -> None:
        if self.socket.family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(("", self.port))
        # Two keepers must never share a port. So this option comes after the bind, and the filter before the
        # listen, which then fails if another keeper that bound at the same moment got there first.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.admit(True, exposed=exposed)
        self.socket.listen(128)

    def admit(self, admitted: bool, *, exposed: bool = False) -> None:
        """With False, not even loopback reaches the server."""
        program = (_EVERYBODY if exposed else _LOOPBACK_ONLY) if admitted else _NOBODY
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
        description = struct.pack("HP", len(program), ctypes.addressof(code))
        self.socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, description)

    def close(self) -> None:
        """Only once the server is gone, or it would be open to everyone."""
        _doorman(os.getpid()).forget(self.socket)
        # A forked copy of this process may hold the descriptor too, and would keep the port listening.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


_family = functools.cache(lambda: socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET)


def pick_port() -> int:
    import portpicker

    return int(portpicker.pick_unused_port())


class _Doorman:
    """One thread that resets the connections of every keeper in the process."""

    def __init__(self) -> None:
        self._poll = select.epoll()
        self._listeners: dict[int, socket.socket] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._turn_away, name="tfcluster-doorman", daemon=True).start()

    def watch(self, listener: socket.socket) -> None:
        with self._lock:
            self._listeners[listener.fileno()] = listener
            self._poll.register(listener, select.EPOLLIN)

    def forget(self, listener: socket.socket) -> None:
        with self._lock:
            if self._listeners.pop(listener.fileno(), None):
                self._poll.unregister(listener)

    def _turn_away(self) -> None:
        while True:
            for descriptor, _ in self._poll.poll():
                try:
                    with self._lock, self._listeners[descriptor].accept()[0] as connection:
                        connection.setsockopt(*RESET_ON_CLOSE)
                except (KeyError, OSError):
                    # Out of descriptors, the listener stays readable, and this must not spin.
                    time.sleep(0.005)


_doormen: dict[int, _Doorman] = {}
_doormen_lock = threading.Lock()


def _doorman(pid: int) -> _Doorman:
    """By pid, since a forked process has none of its parent's threads."""
    with _doormen_lock:
        if pid not in _doormen:
            _doormen[pid] = _Doorman()
        return _doormen[pid]
