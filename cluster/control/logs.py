"""Reads task logs, in bounded memory however large they grow."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

_TAIL_BYTES = 64 * 2**10
_MAX_LINE_BYTES = 2**20
_FILES_OF_A_LIFE = 2
STDOUT_SUFFIX = ".out"


def tail(files: Iterable[str], lines: int) -> str:
    """The last lines of each file."""
    kept: list[str] = []
    for path in files:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - max(_TAIL_BYTES, lines * 1024)))
            kept += file.read().decode(errors="replace").splitlines()[-lines:] if lines else []
    return "\n".join(kept)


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

    def skip_to_end(self, files: Sequence[str]) -> None:
        for _ in self.new_lines(files, complete=False):
            pass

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
