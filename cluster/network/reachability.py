"""Tries whether other hosts take connections from this one."""

import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

# Enough for a lost packet to be sent again twice.
_CONNECT_SECONDS = 5.0
_AT_ONCE = 256


def unreachable(addresses: Sequence[str]) -> dict[str, str]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        reasons = zip(addresses, pool.map(_obstacle, addresses), strict=True)
        return {address: reason for address, reason in reasons if reason}


def _obstacle(address: str) -> str | None:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except ConnectionResetError:
        # It was accepted first.
        pass
    except OSError as error:
        return error.strerror or f"no answer in {_CONNECT_SECONDS:g} s"
    return None
