"""Asks the kernel who owns a TCP socket, through NETLINK_SOCK_DIAG."""

import os
import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_REQUEST, _DUMP = 0x1, 0x300
_ESTABLISHED, _LISTEN = 1, 10
_HEADER = struct.Struct("IHHII")
# Of an inet_diag_msg: the state, the local address, the user and the inode.
_ANSWER = struct.Struct("xB6x16s40xII")
_ANY_COOKIE = b"\xff" * 8


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end is a socket of this machine, and of this process's user."""
    (theirs, their_port), (ours, our_port) = connection.getpeername()[:2], connection.getsockname()[:2]
    hosts = [host.removeprefix("::ffff:").partition("%")[0] for host in (theirs, ours)]
    family = socket.AF_INET6 if ":" in hosts[0] else socket.AF_INET
    addresses = b"".join(socket.inet_pton(family, host).ljust(16, b"\0") for host in hosts)
    found = _ask(family, _REQUEST, _ESTABLISHED, struct.pack("!HH", their_port, our_port) + addresses)
    # The answer may be a listener on that port, or a closed socket, which has no inode and reads as root's.
    return any(state == _ESTABLISHED and inode and user == os.geteuid() for state, _, user, inode in found)


def listeners_beside(keeper: socket.socket) -> dict[int, int]:
    """The address family of each socket that listens on the keeper's address, by inode. Its own is among them."""
    host, port = keeper.getsockname()[:2]
    address = socket.inet_pton(keeper.family, host).ljust(16, b"\0")
    return {
        inode: family
        for family in (socket.AF_INET, socket.AF_INET6)
        for _, own_address, _, inode in _ask(family, _REQUEST | _DUMP, _LISTEN, struct.pack("!HH32x", port, 0))
        if own_address == address
    }


def _ask(family: int, flags: int, state: int, ends: bytes) -> list[tuple[int, bytes, int, int]]:
    request = struct.pack("BBxxI", family, socket.IPPROTO_TCP, 1 << state) + ends + bytes(4) + _ANY_COOKIE
    found: list[tuple[int, bytes, int, int]] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, flags, 0, 0) + request)
        while answers := kernel.recv(2**16):
            while answers:
                length, kind, *_ = _HEADER.unpack_from(answers)
                # Anything else is the end of a dump, or says that there is no such socket.
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return found
                found.append(_ANSWER.unpack_from(answers, _HEADER.size))
                answers = answers[(length + 3) & ~3 :]
            if not flags & _DUMP:
                break
    return found
