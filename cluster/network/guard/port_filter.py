"""Makes the kernel give every connection to a port to its keeper, unless the connection knows a secret.

TensorFlow's servers listen on every interface and authenticate nobody. So a keeper listens first, in the same
SO_REUSEPORT group, with a filter that chooses between socket 0 (the keeper) and socket 1 (the server). The secret
travels in an IP option of the first packet, over loopback, where no other user can see it.
"""

import ctypes
import functools
import os
import socket
import struct

from cluster.network.guard.socket_table import is_own_user

LOOPBACK = "127.0.0.1"
# The guard dials from here, and lets in nothing that comes from here. While a port has no server, its dial comes back.
GUARD_ADDRESS = "127.255.255.254"
# Holds the pid of a guard, which stays for as long as any process has it set.
GUARD_VARIABLE = "TFCLUSTER_GUARD_PID"
SECRET_BYTES = 16
RESET_ON_CLOSE = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

_SO_ATTACH_REUSEPORT_CBPF, _IP_BIND_ADDRESS_NO_PORT = 51, 24
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
# From the start of the IP header. A "record route" option that is already full needs no privilege, and is left alone.
_SECRET_OFFSET = 0xFFF00000 + 24
_OPTION_HEADER = bytes((1, 7, 3 + SECRET_BYTES, 4 + SECRET_BYTES))
type Program = list[tuple[int, int, int, int]]
NOBODY: Program = [(RETURN, 0, 0, 0)]
EVERYBODY: Program = [(RETURN, 0, 0, 1)]
# A kernel that ignored the filter would choose by a hash, and so pass the test once in 16 million times.
_TRIALS = 24


def only_with(secret: bytes) -> Program:
    words, program = struct.unpack("!4I", secret), []
    for index, word in enumerate(words):
        to_keeper = 2 * (len(words) - index) - 1
        program += [(LOAD_WORD, 0, 0, _SECRET_OFFSET + 4 * index), (JUMP_IF_EQUAL, 0, to_keeper, word)]
    return program + EVERYBODY + NOBODY


def assemble(program: Program) -> ctypes.Array[ctypes.c_char]:
    """A sock_fprog, followed by the instructions that it points to."""
    header = struct.Struct("HP")
    code = ctypes.create_string_buffer(bytes(header.size) + b"".join(struct.pack("HBBI", *step) for step in program))
    header.pack_into(code, 0, len(program), ctypes.addressof(code) + header.size)
    return code


def attach(keeper: socket.socket, program: Program) -> None:
    code = assemble(program)
    keeper.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, code.raw[: struct.calcsize("HP")])


@functools.cache
def family() -> socket.AddressFamily:
    """That of gRPC's listeners, which a keeper must share. gRPC takes IPv6 if it can bind ::1."""
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return socket.AF_INET
    return socket.AF_INET6


def bind(host: str, port: int, *, beside_others: bool = False) -> socket.socket:
    """A socket that a gRPC server can join on its address. The host "" means all, and the port 0 an unused one."""
    keeper = socket.socket(family())
    try:
        if keeper.family == socket.AF_INET6:
            keeper.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            host = host and f"::ffff:{host}"
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
        # Two keepers must never share an address, so as a rule this is allowed only after the bind.
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, beside_others)
        keeper.bind((host, port))
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            keeper.setsockopt(socket.SOL_SOCKET, option, 1)
    except OSError:
        keeper.close()
        raise
    return keeper


def listen(keeper: socket.socket, program: Program) -> None:
    # With the filter first, this fails if another keeper that bound at the same moment got there before.
    attach(keeper, program)
    keeper.listen(socket.SOMAXCONN)


def dial(caller: socket.socket, host: str, port: int, secret: bytes | None) -> None:
    """Connect as the guard does. Without the secret, that must never reach the server."""
    caller.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
    caller.bind((GUARD_ADDRESS, 0))
    caller.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, _OPTION_HEADER + secret if secret else b"")
    caller.connect((host or LOOPBACK, port))
    caller.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, b"")


def describe_refusal(reason: str) -> str:
    return (
        f"other users and hosts cannot be kept out, because {reason}. To run all the same, open to whoever can reach "
        'this machine, start the cluster with network="trusted" (--network trusted)'
    )


@functools.cache
def obstacle() -> str | None:
    """Why ports cannot be guarded here, if they cannot. Some sandboxes accept the filter and then ignore it."""
    try:
        return _try_filter() or _try_user_namespace()
    except OSError as error:
        return f"the port filter cannot be used ({error.strerror or error})"


def _try_filter() -> str | None:
    import select

    secret = os.urandom(SECRET_BYTES)
    with bind("", 0) as keeper:
        listen(keeper, only_with(secret))
        with bind("", port := keeper.getsockname()[1], beside_others=True) as server:
            server.listen()
            for given in [secret, os.urandom(SECRET_BYTES), *[None] * _TRIALS]:
                with socket.socket() as caller:
                    caller.settimeout(5)
                    caller.setsockopt(*RESET_ON_CLOSE)
                    dial(caller, LOOPBACK, port, given)
                    poll, wanted = select.poll(), server if given is secret else keeper
                    for listener in (keeper, server):
                        poll.register(listener, select.POLLIN)
                    if [descriptor for descriptor, _ in poll.poll(5000)] != [wanted.fileno()]:
                        return "the kernel does not obey the port filter"
                    with wanted.accept()[0] as accepted:
                        if given is secret and not is_own_user(accepted):
                            return "the kernel does not tell whose a connection is"
    return None


def _try_user_namespace() -> str | None:
    """Inside one, each user that it does not map reads as the same stand-in, which must not be this user."""
    if not os.path.exists("/proc/self/uid_map"):
        return None
    with open("/proc/sys/kernel/overflowuid") as stand_in, open("/proc/self/uid_map") as mapping:
        maps_all = mapping.read().split() == ["0", "0", str(2**32 - 1)]
        return None if maps_all or int(stand_in.read()) != os.geteuid() else "here all other users read as this one"
