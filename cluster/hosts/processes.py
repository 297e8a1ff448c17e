"""What can be seen of a program's processes from outside."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable

import psutil

from cluster.hosts.site.sitecustomize import SERVES, SWALLOWS_SIGTERM, THREAD_SERVES

# They ignore SIGTERM only so as to outlive the process that started them.
_HELPERS = ("resource_tracker", "cluster.network.guard")
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "busybox")


def with_descendants(pid: int) -> set[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        return {root, *root.children(recursive=True)}
    return set()


def trees_below(pid: int) -> dict[psutil.Process, set[psutil.Process]]:
    """For each child of a process, those of it and its descendants that have not ended."""
    parents = {process: parent_of(process) for process in with_descendants(pid) if process.pid != pid}
    trees: dict[psutil.Process, set[psutil.Process]] = {}
    for process in filter(_is_alive, parents):
        root = process
        while (parent := parents[root]) and parent in parents:
            root = parent
        trees.setdefault(root, set()).add(process)
    return trees


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def parent_of(process: psutil.Process) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        return process.parent()
    return None


def is_shell(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return os.path.basename(process.exe()) in _SHELLS
    return False


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def marks(process: psutil.Process) -> set[str]:
    """What the process says of itself; see `sitecustomize`."""
    links = set()
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(folder := f"/proc/{process.pid}/fd"):
            with contextlib.suppress(OSError):
                links.add(os.readlink(f"{folder}/{descriptor}"))
    return {mark for mark in (SERVES, THREAD_SERVES, SWALLOWS_SIGTERM) if f"/memfd:{mark} (deleted)" in links}


def may_save(process: psutil.Process) -> bool:
    """False if SIGTERM leaves it running only for a reason that is not the program's."""
    with contextlib.suppress(psutil.Error):
        is_helper = any(helper in word for word in process.cmdline() for helper in _HELPERS)
        # Python runs no handler while its main thread sits in `join`.
        return not (is_helper or marks(process) & {SERVES, SWALLOWS_SIGTERM})
    return False


def handles(process: psutil.Process, number: int) -> bool:
    """To block or ignore SIGTERM counts too: that is how a program waits for it, or protects a save under way."""
    if number == signal.SIGTERM:
        return _has(process, number, "SigCgt", "SigBlk", "SigIgn") and may_save(process)
    # For a trap on EXIT, bash catches every fatal signal, and then dies of it all the same.
    return _has(process, number, "SigCgt") and not (is_shell(process) and _has(process, signal.SIGSEGV, "SigCgt"))


def _has(process: psutil.Process, number: int, *masks: str) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/status", errors="replace") as status:
        return any(int(line.split()[1], 16) >> (number - 1) & 1 for line in status if line.startswith(masks))
    return False


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """With that of the children that they have reaped."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total
