"""Cuts TCP sockets that a library in this process owns."""

import contextlib
import os
import socket
import stat
from collections.abc import Callable

from cluster.network.keeper import RESET_ON_CLOSE


def sever(port: int, chosen: Callable[[socket.socket], bool]) -> None:
    """Shut down each chosen socket whose local port is `port`. Its owner sees it end, and closes it."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            # The checks are made on a duplicate, as the number may be closed and reused at any moment.
            with socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as duplicate:
                is_tcp = duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
                if is_tcp and duplicate.getsockname()[1] == port and chosen(duplicate):
                    duplicate.setsockopt(*RESET_ON_CLOSE)
                    duplicate.shutdown(socket.SHUT_RDWR)
