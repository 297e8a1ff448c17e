"""Gives a server an admitted connection itself, so that its bytes need no relay.

A seccomp filter makes the server's `accept4` wait for the guard, which answers with the caller's socket. This is only
for speed: where it is not available, or fails, the connection is relayed.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct

from cluster.network.guard.port_filter import JUMP_IF_EQUAL, LOAD_WORD, RETURN, assemble

# The first that can add a descriptor and answer with it in one step.
_OLDEST_KERNEL = (5, 14)
_X86_64, _SYS_ACCEPT4, _SYS_SECCOMP = 0xC000003E, 288, 317
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
# For all threads, with no slowdown against speculation, and with a descriptor for the notifications.
_FILTER_FLAGS = 0x1 | 0x10 | 0x4 | 0x8
_FILTER = [
    (LOAD_WORD, 0, 0, 4),
    (JUMP_IF_EQUAL, 0, 3, _X86_64),
    (LOAD_WORD, 0, 0, 0),
    (JUMP_IF_EQUAL, 0, 1, _SYS_ACCEPT4),
    (RETURN, 0, 0, 0x7FC00000),  # Notify.
    (RETURN, 0, 0, 0x7FFF0000),  # Allow.
]
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE, _AND_ANSWER = 1, 2
# Of a seccomp_notif: its id, the thread, and accept4's arguments.
_NOTIFICATION = struct.Struct("QI20x4Q16x")
SUPERVISE = b"supervise"


def offer_accepts(channel: int) -> None:
    """Let the guard at the other end answer this process's accepts. From then on setuid programs gain nothing in it."""
    system = os.uname()
    release = tuple(int(part) for part in system.release.replace("-", ".").split(".")[:2] if part.isdigit())
    with socket.socket(fileno=channel) as guard, contextlib.suppress(OSError):
        if system.machine != "x86_64" or release < _OLDEST_KERNEL:
            return
        libc = ctypes.CDLL(None)
        # Opened here, since the guard is not this process's parent and may not be allowed to.
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            if (notifier := libc.syscall(_SYS_SECCOMP, _SET_MODE_FILTER, _FILTER_FLAGS, assemble(_FILTER))) >= 0:
                socket.send_fds(guard, [b"%s %d" % (SUPERVISE, os.getpid())], [notifier, memory.fileno()])
                os.close(notifier)


class Accept:
    """A call of `accept4` that waits for the guard, in the process `pid` or one that it started."""

    def __init__(self, notifier: int, pid: int, memory: int) -> None:
        self._notifier, self._pid, self._memory = notifier, pid, memory
        fields = _NOTIFICATION.unpack(fcntl.ioctl(notifier, _RECEIVE, bytes(_NOTIFICATION.size)))
        self._id, self._thread, self._listener, self._address, self._length, self._flags = fields

    def listener_inode(self) -> int:
        """Raises OSError for another process than `pid`, whose memory the guard cannot write."""
        return os.stat(f"/proc/{self._pid}/task/{self._thread}/fd/{self._listener & 0xFFFFFFFF}").st_ino

    def answer_with(self, connection: socket.socket) -> None:
        if self._address:
            address = _peer_address(connection)
            room = int.from_bytes(os.pread(self._memory, 4, self._length), "little")
            os.pwrite(self._memory, address[:room], self._address)
            if not os.pwrite(self._memory, len(address).to_bytes(4, "little"), self._length):
                raise OSError("the process has called exec")
        connection.setblocking(not self._flags & socket.SOCK_NONBLOCK)
        # An accepted socket inherits this from gRPC's listener, and the keeper is not that.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        request = struct.pack("QIIII", self._id, _AND_ANSWER, connection.fileno(), 0, self._flags & socket.SOCK_CLOEXEC)
        fcntl.ioctl(self._notifier, _ADD_DESCRIPTOR, request)

    def let_through(self) -> None:
        fcntl.ioctl(self._notifier, _SEND, struct.pack("QqiI", self._id, 0, 0, _CONTINUE))


def _peer_address(connection: socket.socket) -> bytes:
    address, length = ctypes.create_string_buffer(128), ctypes.c_int(128)
    if ctypes.CDLL(None).getpeername(connection.fileno(), address, ctypes.byref(length)):
        raise ConnectionResetError
    return address.raw[: length.value]
