"""Cuts TCP sockets that a library in this process owns."""

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Collection

from cluster.network.keeper import RESET_ON_CLOSE


def sever(port: int, chosen: Callable[[socket.socket], bool]) -> None:
    """Shut down each chosen socket whose local port is `port`. Its owner sees it end, and closes it."""
    for name in os.listdir("/proc/self/fd"):
        _sever(int(name), port, chosen)


def sever_calls_to(addresses: Collection[str]) -> None:
    """Also those still connecting, whose peer only the kernel's table shows."""
    import psutil

    for found in psutil.Process().net_connections("tcp"):
        if found.laddr and found.raddr:
            host = found.raddr[0].removeprefix("::ffff:")
            if {f"{host}:{found.raddr[1]}", f"[{host}]:{found.raddr[1]}"} & set(addresses):
                _sever(found.fd, found.laddr[1], lambda _: True)


def _sever(descriptor: int, port: int, chosen: Callable[[socket.socket], bool]) -> None:
    with contextlib.suppress(OSError):
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return
        # The checks are made on a duplicate, as the number may be closed and reused at any moment.
        with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as duplicate:
            is_tcp = duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
            if is_tcp and duplicate.getsockname()[1] == port and chosen(duplicate):
                duplicate.setsockopt(*RESET_ON_CLOSE)
                duplicate.shutdown(socket.SHUT_RDWR)
