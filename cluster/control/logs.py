"""Reads task logs, in bounded memory however large they grow."""

import contextlib
import os
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

_TAIL_BYTES = 64 * 2**10
_MAX_LINE_BYTES = 2**20
_FILES_OF_A_LIFE = 2
_BAR_BYTES = 4096
_LAST_LINES = 5
STDOUT_SUFFIX = ".out"
_TERMINAL_CODES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\x08")
# What TensorFlow says in every task as it starts or as a client leaves, though nothing is wrong.
_CHATTER = re.compile(
    r"WARNING: All log messages before absl::InitializeLog|=== Source Location Trace: ==="
    r"|(?:\./)?(?:tensorflow|external)/\S+\.(?:cc|h):\d+$"
    r"|To enable the following instructions: .*rebuild TensorFlow"
    r"|(?:[IWE]\d{4} [\d:.]+ +\d+|[\d-]+ [\d:.]+: [IWE]) (?:\S+/)?(?:"
    r"(?:cuda_(?:platform|driver|diagnostics|dnn|blas|fft)|cudart_stub|cpu_feature_guard|computation_placer|port)\.cc"
    r"|\S+\] (?:Started server with target|Input of GeneratorDatasetOp::Dataset will not be optimized)"
    r"|\S+\] Local rendezvous is aborting with status: ABORTED: Cleanup"
    r")|I\d{4} [\d:.]+ +\d+ (?:coordination_service\w*|grpc_channel)\.cc"
)


def tail(files: Iterable[str], lines: int) -> str:
    """The last lines of each file."""
    return "\n".join(line for path in files for line in _end_of(path, lines).splitlines()[-lines:] if lines)


def _end_of(path: str, lines: int) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - max(_TAIL_BYTES, lines * 1024)))
        return file.read().decode(errors="replace")
    return ""


def as_shown(line: str) -> str:
    """What a terminal would be left with. A progress bar redraws its line."""
    return next(filter(None, reversed(_TERMINAL_CODES.sub("", line).split("\r"))), "")


def is_chatter(line: str) -> bool:
    return bool(_CHATTER.match(line))


def shown_tail(files: Iterable[str], lines: int) -> list[str]:
    """The last lines of each file that say something."""
    each = (map(as_shown, _end_of(path, lines).split("\n")) for path in files)
    return [line for shown in each for line in [one for one in shown if one.strip() and not is_chatter(one)][-lines:]]


def progress_lines(reader: LogReader, files: Sequence[str], complete: bool) -> Iterator[str]:
    """The new lines that say something."""
    lines = (as_shown(line) for _, line in reader.new_lines(files, complete=complete))
    return (line for line in lines if line.strip() and not is_chatter(line))


def describe_end(files: Iterable[str]) -> str:
    lines = shown_tail(files, _LAST_LINES)
    return "\n    ".join(["Its last lines are:", *lines]) if lines else "It has logged nothing."


def last_line(files: Iterable[str]) -> str:
    by_age = []
    for path in files:
        with contextlib.suppress(OSError):
            by_age.append((os.path.getmtime(path), path))
    return "".join(shown_tail([path for _, path in sorted(by_age)], 1)[-1:])


def has_no_room(path: str) -> bool:
    """Whether the disk that holds this log is full."""
    with contextlib.suppress(OSError):
        disk = os.statvfs(path)
        return bool(disk.f_blocks) and not (disk.f_bavail if os.geteuid() else disk.f_bfree)
    return False


class LogReader:
    """Remembers how far it has read in each file. `missing` has those that were gone before it could open them."""

    def __init__(self) -> None:
        self.missing: set[str] = set()
        self._offsets: dict[str, int] = {}
        # The files of each task's latest life stay open, and so can still be read if their folder is removed.
        self._open: dict[str, BinaryIO] = {}
        weakref.finalize(self, _close_all, self._open)

    def new_lines(self, files: Sequence[str], *, complete: bool) -> Iterator[tuple[str, str]]:
        """Each path and line of one task's files. A line with no newline is held back, unless the log is `complete`."""
        for path in files:
            if path not in self._offsets:
                self._offsets[path] = 0
                try:
                    self._open[path] = open(path, "rb")  # noqa: SIM115
                except FileNotFoundError:
                    self.missing.add(path)
            if path in self._open:
                is_over = path not in files[-_FILES_OF_A_LIFE:]
                yield from ((path, line) for line in self._read(path, complete or is_over))
                if is_over:
                    self._open.pop(path).close()

    def progress_bar(self, path: str) -> str:
        """The line that is held back, if it is being redrawn."""
        if not (file := self._open.get(path)):
            return ""
        file.seek(max(self._offsets[path], os.fstat(file.fileno()).st_size - _BAR_BYTES))
        held = file.read(_BAR_BYTES).decode(errors="replace")
        return as_shown(held) if "\r" in held and "\n" not in held else ""

    def close(self) -> None:
        _close_all(self._open)

    def _read(self, path: str, complete: bool) -> Iterator[str]:
        file = self._open[path]
        # A fast writer must not keep the reader in one file for ever.
        end = os.fstat(file.fileno()).st_size
        file.seek(self._offsets[path])
        while self._offsets[path] < end and (line := file.readline(_MAX_LINE_BYTES)):
            if not (complete or line.endswith(b"\n") or len(line) == _MAX_LINE_BYTES):
                return
            self._offsets[path] += len(line)
            yield line.decode(errors="replace").rstrip("\r\n")


def _close_all(files: dict[str, BinaryIO]) -> None:
    while files:
        files.popitem()[1].close()
