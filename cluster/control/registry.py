"""Where one user's named clusters are found.

A name belongs to whoever holds the lock on its file. The kernel drops the lock of a crashed owner, so no pid is
ever stored, trusted or signalled.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator

from cluster.errors import ClusterError, ConfigError, unknown

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


def folder() -> str:
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    path = os.path.join(runtime, "tfcluster") if os.path.isdir(runtime) else f"/tmp/tfcluster-{os.geteuid()}"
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
def _exclusive() -> Iterator[int]:
    """One process at a time looks at the records, so a look is never mistaken for an owner."""
    descriptor = os.open(folder(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def socket_path(name: str) -> Iterator[str]:
    """Through a descriptor, since a socket's path may have only 107 bytes."""
    descriptor = os.open(folder(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}.sock"
    finally:
        os.close(descriptor)


def _try_lock(directory: int, name: str) -> int | None:
    descriptor = os.open(f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600, dir_fd=directory)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{name}.sock", dir_fd=directory)
    return descriptor


def claim(name: str) -> int | None:
    """The lock's descriptor, or None if the name is taken."""
    check_name(name)
    with _exclusive() as directory:
        return _try_lock(directory, name)


def running() -> list[str]:
    """The names in use. Records that nobody holds are cleared on the way."""
    names = []
    with _exclusive() as directory:
        for name in sorted(entry.removesuffix(".lock") for entry in os.listdir(directory) if entry.endswith(".lock")):
            if (descriptor := _try_lock(directory, name)) is None:
                names.append(name)
            else:
                os.unlink(f"{name}.lock", dir_fd=directory)
                os.close(descriptor)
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
