"""Joins two connections."""

import _thread
import contextlib
import mmap
import socket

from cluster.network.guard.port_filter import RESET_ON_CLOSE

# Copying through this is as fast as `splice`, and uses none of the quota that a user's pipes share.
_BUFFER_BYTES = 2**18


def relay(caller: socket.socket, server: socket.socket) -> None:
    """Returns when both directions have ended."""
    for end in (caller, server):
        end.setblocking(True)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    answering = _thread.allocate_lock()
    answering.acquire()

    def answer() -> None:
        try:
            _pump(server, caller)
        finally:
            answering.release()

    _thread.start_new_thread(answer, ())
    _pump(caller, server)
    answering.acquire()


def _pump(source: socket.socket, target: socket.socket) -> None:
    try:
        # Mapped, so that a connection with only small messages takes a page of it.
        buffer = memoryview(mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE))
        while count := source.recv_into(buffer):
            target.sendall(buffer[:count])
        target.shutdown(socket.SHUT_WR)
    except OSError:
        # A reset is passed on as one. Ending the reads wakes the other direction's thread.
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.setsockopt(*RESET_ON_CLOSE)
                end.shutdown(socket.SHUT_RD)
