"""Cuts TCP sockets that a library in this process owns."""

import contextlib
import errno
import os
import socket
import stat
from collections.abc import Callable, Collection

from cluster.network.guard.port_filter import RESET_ON_CLOSE


def sever(port: int, chosen: Callable[[socket.socket], bool]) -> None:
    """Shut down each chosen socket whose local port is `port`. Its owner sees it end, and closes it."""
    for name in os.listdir("/proc/self/fd"):
        _sever(int(name), port, chosen)


def sever_calls_to(addresses: Collection[str]) -> None:
    """Also those still connecting, whose peer only the kernel's table shows."""
    import psutil

    for found in psutil.Process().net_connections("tcp"):
        if found.laddr and found.raddr and _spellings(found.raddr) & set(addresses):
            _sever(found.fd, found.laddr[1], lambda _: True)


def _spellings(peer: tuple[str, int]) -> set[str]:
    host, port = peer[0].removeprefix("::ffff:"), peer[1]
    return {f"{host}:{port}", f"[{host}]:{port}", *([f"localhost:{port}"] if host in ("127.0.0.1", "::1") else [])}


def _duplicate(descriptor: int) -> socket.socket:
    """Checks are made on a duplicate, as the number may be closed and reused at any moment."""
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        raise OSError(errno.ENOTSOCK, "not a socket")
    # Told that it does not block, Python leaves its flags alone. A default timeout would change them for its owner.
    return socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _is_tcp(candidate: socket.socket) -> bool:
    return candidate.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP


def _sever(descriptor: int, port: int, chosen: Callable[[socket.socket], bool]) -> None:
    with contextlib.suppress(OSError), _duplicate(descriptor) as duplicate:
        if _is_tcp(duplicate) and duplicate.getsockname()[1] == port and chosen(duplicate):
            duplicate.setsockopt(*RESET_ON_CLOSE)
            duplicate.shutdown(socket.SHUT_RDWR)


def disown_calls_to(addresses: Collection[str]) -> None:
    """For a forked child. Its copies of these connections would keep them open after its parent's death."""
    with open(os.devnull) as nowhere:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError), _duplicate(descriptor) as duplicate:
                if _is_tcp(duplicate) and _spellings(duplicate.getpeername()) & set(addresses):
                    # The number stays taken, since gRPC in the child believes it to be its own.
                    os.dup2(nowhere.fileno(), descriptor, inheritable=False)
