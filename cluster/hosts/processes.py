"""What can be seen of a program's processes from outside."""

import contextlib
import os
import re
import signal
from collections.abc import Callable, Iterable

import psutil

from cluster.hosts.site.sitecustomize import DEBUGS, SERVES, SWALLOWS_SIGTERM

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


def open_files(process: psutil.Process) -> dict[str, str]:
    """The files by which a process speaks to its host, each with a path that opens it; see `sitecustomize`."""
    found = {}
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(folder := f"/proc/{process.pid}/fd"):
            with contextlib.suppress(OSError):
                if name := re.fullmatch(r"/memfd:(tfcluster-.*) \(deleted\)", os.readlink(f"{folder}/{descriptor}")):
                    found[name[1]] = f"{folder}/{descriptor}"
    return found


def marks(process: psutil.Process) -> set[str]:
    return set(open_files(process))


def is_helper(process: psutil.Process) -> bool:
    """Also if it has ended."""
    with contextlib.suppress(psutil.Error):
        return any(helper in word for word in process.cmdline() for helper in _HELPERS)
    return True


def may_save(process: psutil.Process) -> bool:
    """False if SIGTERM leaves it running only for a reason that is not the program's."""
    # Python runs no handler while its main thread sits in `join`.
    return not (is_helper(process) or marks(process) & {SERVES, SWALLOWS_SIGTERM})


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
    return _total(processes, lambda process: sum(process.cpu_times()[:4]))


def bytes_moved(processes: Iterable[psutil.Process]) -> int:
    """To and from files and pipes."""
    return int(_total(processes, lambda process: sum(process.io_counters()[4:6])))


def wakeups(processes: Iterable[psutil.Process]) -> int:
    return int(_total(processes, lambda process: process.num_ctx_switches().voluntary))


def memory(processes: Iterable[psutil.Process]) -> int:
    """The proportional set size, which counts the library that all tasks share only once."""
    return int(_total(processes, lambda process: process.memory_full_info().pss))


def _total(processes: Iterable[psutil.Process], count: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in processes:
        # psutil has no `io_counters` on a kernel that keeps none.
        with contextlib.suppress(psutil.Error, AttributeError):
            total += count(process)
    return total


def type_into_debugger(processes: Iterable[psutil.Process], token: str, line: str) -> bool:
    """The mark of a debugger holds the number of the pipe from which it reads."""
    for process in processes:
        if path := open_files(process).get(f"{DEBUGS}-{token}"):
            with contextlib.suppress(OSError, ValueError), open(path) as mark:
                with open(f"/proc/{process.pid}/fd/{int(mark.read())}", "w", errors="replace") as pipe:
                    pipe.write(line)
                return True
    return False
