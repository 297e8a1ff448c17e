"""Stops a launch's programs at the very line or write that someone waits for, so that a fault can land there.

To poll would be far too late: a small checkpoint is written in microseconds. But the kernel can signal a process group
on each inotify event, within the system call that causes it. That signal is SIGSTOP here.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import psutil

from cluster.control.owner.owner import Owner
from cluster.control.owner.slot import Life
from cluster.errors import ClusterError
from cluster.hosts import processes
from cluster.topology.names import TaskName

_MODIFY, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _IS_FOLDER = 0x2, 0x8, 0x40, 0x80, 0x100, 0x40000000
_EVENT = struct.Struct("iIII")
_POLL_SECONDS, _STOP_SECONDS = 0.01, 0.02
_libc = ctypes.CDLL(None, use_errno=True)


class Sighting(NamedTuple):
    """`text` is the line, or the file's path. A file that is written has the task that wrote last."""

    kind: Literal["line", "writing", "written", "moved"]
    task: TaskName | None
    text: str


class _Inotify:
    def __init__(self, stops: int | None = None) -> None:
        self.descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self.descriptor < 0:
            raise ClusterError(f"cannot watch files: {os.strerror(ctypes.get_errno())}")
        self._paths: dict[int, str] = {}
        if stops:
            with contextlib.suppress(ProcessLookupError):
                fcntl.fcntl(self.descriptor, fcntl.F_SETOWN, -stops)
            fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGSTOP)
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)

    def watch(self, path: str, mask: int) -> None:
        self._paths[_libc.inotify_add_watch(self.descriptor, os.fsencode(path), mask)] = path

    def watch_tree(self, root: str) -> None:
        for folder, _, _ in os.walk(root):
            self.watch(folder, _MODIFY | _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _CREATE)

    def read(self) -> Iterator[tuple[int, str]]:
        with contextlib.suppress(BlockingIOError):
            data, position = os.read(self.descriptor, 2**16), 0
            while position < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, position)
                position += _EVENT.size + length
                if name := data[position - length : position].rstrip(b"\0"):
                    yield mask, os.path.join(self._paths[watch], os.fsdecode(name))


class Tripwire:
    """Watches the files under `folder`, and the lines of `speaker`. From a sighting until the next, all stand still."""

    def __init__(self, owner: Owner, folder: str | None = None, speaker: TaskName | None = None) -> None:
        self._owner = owner
        self._folder = folder and os.path.realpath(folder)
        self._speaker = speaker
        self._events = _Inotify()
        self._wires: dict[Life, _Inotify] = {}
        self._being_written: set[str] = set()
        self._last_writer: TaskName | None = None
        self._lock = threading.Lock()
        self._is_released = False
        owner.supervisor.tripwires += 1
        if self._folder:
            self._events.watch_tree(self._folder)

    def await_standstill(self, seconds: float) -> None:
        """For programs that stop by themselves as they start."""
        self._arm()
        _await_stop(list(self._wires), seconds)

    def take_over(self, earlier: Tripwire | None) -> None:
        """Nothing is missed between the two, if that one holds the programs."""
        self._arm()
        if earlier:
            earlier.release(resume=False)

    def sightings(self, is_over: Callable[[], bool], new_lines: Callable[[], Iterator[str]]) -> Iterator[Sighting]:
        """`new_lines` gives those of the speaker."""
        while True:
            is_last = is_over()
            self._arm()
            for wire in self._wires.values():
                list(wire.read())
            for mask, path in self._events.read():
                yield from self._file_sightings(mask, path)
            yield from (Sighting("line", self._speaker, line) for line in new_lines())
            if is_last:
                return
            self._resume()
            select.select([wire.descriptor for wire in (self._events, *self._wires.values())], [], [], _POLL_SECONDS)

    def _arm(self) -> None:
        for life in [life for life in self._wires if life.is_over]:
            os.close(self._wires.pop(life).descriptor)
        for slot in list(self._owner.supervisor.slots.values()):
            life = slot.life
            if (
                life not in self._wires
                and life.task.is_program
                and life.task.pid
                and not (life.is_over or life.task.host)
            ):
                wire = self._wires[life] = _Inotify(stops=life.task.pid)
                if self._folder:
                    wire.watch_tree(self._folder)
                for path in life.own_logs if slot.name == self._speaker else ():
                    wire.watch(path, _MODIFY)

    def _file_sightings(self, mask: int, path: str) -> Iterator[Sighting]:
        if mask & _IS_FOLDER:
            for wire in (self._events, *self._wires.values()):
                wire.watch_tree(path)
        if mask & _MOVED_FROM:
            yield Sighting("moved", self._last_writer, path)
        elif mask & (_CLOSE_WRITE | _MOVED_TO):
            self._being_written.discard(path)
            yield Sighting("written", self._last_writer, path)
        elif path not in self._being_written and not mask & _IS_FOLDER:
            self._being_written.add(path)
            _await_stop(list(self._wires), _STOP_SECONDS)
            for life in [life for life in self._wires if _has_open(life, path)]:
                self._last_writer = life.task.name
                yield Sighting("writing", life.task.name, path)

    def _resume(self) -> None:
        paused = {
            task for fault in self._owner.state().faults.values() if fault.verb == "pause" for task in fault.tasks
        }
        for life in self._wires:
            if life.task.pid and not life.is_over and life.task.name not in paused:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(life.task.pid, signal.SIGCONT)

    def release(self, resume: bool = True) -> None:
        with self._lock:
            if not self._is_released:
                self._is_released = True
                for wire in (self._events, *self._wires.values()):
                    os.close(wire.descriptor)
                if resume:
                    self._resume()
                self._owner.supervisor.tripwires -= 1


def _await_stop(lives: list[Life], seconds: float) -> None:
    give_up = time.monotonic() + seconds
    for life in lives:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(life.task.pid)
            while process.status() != psutil.STATUS_STOPPED and not life.is_over and time.monotonic() < give_up:
                time.sleep(0.0002)


def _has_open(life: Life, path: str) -> bool:
    for process in processes.with_descendants(life.task.pid or 0):
        with contextlib.suppress(psutil.Error):
            if any(file.path == path and file.mode != "r" for file in process.open_files()):
                return True
    return False
