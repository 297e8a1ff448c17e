"""Where one user's named clusters are found.

A name belongs to whoever holds the lock on its file. The kernel drops the lock of a crashed owner, so no pid is
ever stored, trusted or signalled.
"""

import contextlib
import fcntl
import io
import os
import re
import socket
import stat
import struct
import time
from collections.abc import Iterator

from cluster.errors import ClusterError, ConfigError, unknown
from cluster.forks import closed_in_children

# How often an owner looks whether its record is still there.
CHECK_SECONDS = 0.1
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


def _path(runtime: str | None = None) -> str:
    runtime = runtime_folder() if runtime is None else runtime
    return os.path.join(runtime, "tfcluster") if os.path.isdir(runtime) else f"/tmp/tfcluster-{os.geteuid()}"


def runtime_folder() -> str:
    return os.environ.get("XDG_RUNTIME_DIR", "")


def folder(runtime: str | None = None) -> str:
    path = _path(runtime)
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        status = os.lstat(path)
    except OSError as error:
        raise ClusterError(f"cannot use {path} for named clusters: {error.strerror}") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise ClusterError(f"{path} must be a folder that only you can open; remove it, or set XDG_RUNTIME_DIR")
    return path


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(f"{name[:80]!r} is not a cluster name: use up to 64 letters, digits and _ . -")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _exclusive(path: str) -> Iterator[int]:
    """One process at a time looks at the records, so a look is never mistaken for an owner."""
    with _opened(path) as directory:
        fcntl.flock(directory, fcntl.LOCK_EX)
        try:
            yield directory
        finally:
            # Closing would not do, if another thread has forked meanwhile.
            fcntl.flock(directory, fcntl.LOCK_UN)


def _socket_in(directory: int, name: str) -> str:
    """Through a descriptor, since a socket's path may have only 107 bytes."""
    return f"/proc/self/fd/{directory}/{name}.sock"


def connect(channel: socket.socket, name: str) -> None:
    with _opened(_awaited_folder()) as directory:
        channel.connect(_socket_in(directory, name))


def _try_lock(directory: int, name: str) -> io.FileIO | None:
    lock = io.FileIO(os.open(f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600, dir_fd=directory))
    try:
        fcntl.flock(closed_in_children(lock), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{name}.sock", dir_fd=directory)
    return lock


class Record:
    """A name that this process holds, and the socket at which it is reached."""

    def __init__(self, name: str, lock: io.FileIO, directory: int, runtime: str) -> None:
        self.name = name
        self.listener = closed_in_children(socket.socket(socket.AF_UNIX))
        self.runtime = runtime
        self._lock = lock
        self.listener.bind(path := _socket_in(directory, name))
        os.chmod(path, 0o600)
        self.listener.listen()

    @classmethod
    def claim(cls, name: str, runtime: str) -> Record | None:
        """None if the name is taken."""
        check_name(name)
        with _exclusive(folder(runtime)) as directory:
            lock = _try_lock(directory, name)
            return cls(name, lock, directory, runtime) if lock else None

    def is_in_place(self) -> bool:
        """Logging out removes the runtime folder, and logging in again makes a new one."""
        if self._lock.closed:
            return False
        stem = os.path.join(_path(self.runtime), self.name)
        try:
            is_own_lock = os.path.samestat(os.stat(f"{stem}.lock"), os.fstat(self._lock.fileno()))
        except OSError:
            return False
        return is_own_lock and os.path.exists(f"{stem}.sock")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self._lock.close()


def _awaited_folder() -> str:
    """If it was removed just now, owners need a moment to put their records back."""
    if not os.path.isdir(_path()):
        time.sleep(3 * CHECK_SECONDS)
    return folder()


def running() -> list[str]:
    """The names in use. Records that nobody holds are cleared on the way."""
    names = []
    with _exclusive(_awaited_folder()) as directory:
        for name in sorted(entry.removesuffix(".lock") for entry in os.listdir(directory) if entry.endswith(".lock")):
            if lock := _try_lock(directory, name):
                os.unlink(f"{name}.lock", dir_fd=directory)
                lock.close()
            else:
                names.append(name)
    return names


def resolve(name: str | None) -> str:
    names = running()
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    if not names:
        raise ConfigError("no cluster is running; start one with: tfcluster up --detach -j worker=2")
    if name is None:
        raise ConfigError(f"several clusters are running; pick one with --name: {', '.join(names)}")
    raise ConfigError(unknown("cluster", name, names))


def await_release(name: str, timeout: float) -> bool:
    give_up = time.monotonic() + timeout
    while name in running():
        if time.monotonic() > give_up:
            return False
        time.sleep(0.01)
    return True


def peer_is_this_user(connection: socket.socket) -> bool:
    """Messages are pickles, so neither end may listen to anyone else."""
    _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())
