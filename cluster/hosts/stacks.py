"""Reads the Python stacks of a running program from outside, even while TensorFlow holds its GIL.

`sitecustomize` has Python's fault handler write the stack of any thread that gets a signal. Each thread is asked by
itself, since to read another thread's frames while it runs can crash the process.
"""

import contextlib
import ctypes
import linecache
import os
import re
import threading
import time
from typing import NamedTuple

import psutil

from cluster.hosts import processes
from cluster.hosts.site.sitecustomize import STACK_SIGNAL, STACKS

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_ANSWER_SECONDS, _BEGIN_SECONDS, _POLL_SECONDS = 1.0, 0.005, 0.0002
# These never run Python.
_GRPC_THREADS = ("event_engine", "grpc", "lifeguard", "TF_", "default-exec", "resolver-exe", "timer_manager")
_WAITS_FOR_A_CHILD = ("/subprocess.py", "/multiprocessing/popen_fork.py")
_lock = threading.Lock()


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""

    @property
    def is_ours(self) -> bool:
        return bool(re.search(r"/cluster/(hosts|keras)/|^<(string|frozen runpy)>$", self.file))

    @property
    def is_users(self) -> bool:
        return not (self.is_ours or re.search(r"/lib(64)?/python3|-packages/|^<frozen |__autograph_gen", self.file))

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


type Stack = tuple[Frame, ...]


class Snapshot(NamedTuple):
    """The main thread comes first, and in each stack the innermost frame. There are none for what is not Python."""

    threads: tuple[Stack, ...] = ()
    is_computing: bool = False


def take(pid: int) -> Snapshot:
    """Of the program's first Python process that is not merely a wrapper around another."""
    snapshot = Snapshot()
    with _lock:
        for process in sorted(processes.with_descendants(pid), key=_age):
            if not processes.is_helper(process) and (path := processes.open_files(process).get(STACKS)):
                with contextlib.suppress(OSError):
                    snapshot = _ask(process.pid, path)
                if snapshot.threads and not snapshot.threads[0][0].file.endswith(_WAITS_FOR_A_CHILD):
                    break
    return snapshot


def _age(process: psutil.Process) -> tuple[float, int]:
    with contextlib.suppress(psutil.Error):
        return process.create_time(), process.pid
    return 0, process.pid


def _ask(pid: int, path: str) -> Snapshot:
    statuses = {thread: _status(pid, thread) for thread in map(int, os.listdir(f"/proc/{pid}/task"))}
    if statuses[pid].get("State", "T").startswith("T"):
        return Snapshot()
    os.truncate(path, 0)
    give_up = time.monotonic() + _ANSWER_SECONDS
    for thread in sorted(statuses, key=lambda thread: thread != pid):
        if _is_deaf(statuses[thread]) or (thread != pid and statuses[thread].get("Name", "").startswith(_GRPC_THREADS)):
            continue
        _ask_thread(pid, thread, path, give_up)
    with open(path, errors="replace") as file:
        stacks = [tuple(map(_frame, _FRAME.findall(dump))) for dump in file.read().split("Stack (most recent")]
    is_computing = any(map(_is_running, statuses.values()))
    return Snapshot(tuple(filter(None, stacks)), is_computing)


def _ask_thread(pid: int, thread: int, path: str, give_up: float) -> None:
    """The signal is pending, then blocked while its handler runs. In between it is neither, and the thread runs."""
    size = os.path.getsize(path)
    # A thread that has never run Python writes nothing.
    begins_by = give_up if thread == pid else time.monotonic() + _BEGIN_SECONDS
    ctypes.CDLL(None).tgkill(pid, thread, STACK_SIGNAL)
    while (now := time.monotonic()) < give_up:
        has_begun, status = os.path.getsize(path) > size, _status(pid, thread)
        if not _is_deaf(status) and (has_begun or not _is_running(status) or now > begins_by):
            return
        time.sleep(_POLL_SECONDS)


def _status(pid: int, thread: int) -> dict[str, str]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/status", errors="replace") as file:
        return dict(re.findall(r"^(Name|State|SigPnd|SigBlk):\s+(.*)", file.read(), re.MULTILINE))
    return {}


def _is_running(status: dict[str, str]) -> bool:
    return status.get("State", "").startswith(("R", "D"))


def _is_deaf(status: dict[str, str]) -> bool:
    return any(int(status.get(mask, "0"), 16) >> (STACK_SIGNAL - 1) & 1 for mask in ("SigPnd", "SigBlk"))


def _frame(found: tuple[str, str, str]) -> Frame:
    file, line, function = (_ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), part) for part in found)
    return Frame(file, int(line), function, linecache.getline(file, int(line)).strip())
