"""Reads task logs, in bounded memory however large they grow."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

_TAIL_BYTES = 64 * 2**10
_MAX_LINE_BYTES = 2**20
STDOUT_SUFFIX = ".out"


def tail(files: Iterable[str], lines: int) -> str:
    """The last lines of each file."""
    kept: list[str] = []
    for path in files:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - max(_TAIL_BYTES, lines * 1024)))
            kept += file.read().decode(errors="replace").splitlines()[-lines:] if lines else []
    return "\n".join(kept)


class LogReader:
    """Remembers how far it has read in each file."""

    def __init__(self) -> None:
        self._offsets: dict[str, int] = {}

    def skip_to_end(self, files: Iterable[str]) -> None:
        for _ in self.new_lines(files, complete=False):
            pass

    def new_lines(self, files: Iterable[str], *, complete: bool) -> Iterator[tuple[str, str]]:
        """Each file's path and line. A line without its newline is held back, unless the log is `complete`."""
        for path in files:
            with contextlib.suppress(FileNotFoundError):
                # A fast writer must not keep the reader in one file for ever.
                end, offset = os.stat(path).st_size, self._offsets.get(path, 0)
                if end == offset:
                    continue
                with open(path, "rb") as file:
                    file.seek(offset)
                    while offset < end and (line := file.readline(_MAX_LINE_BYTES)):
                        if not (complete or line.endswith(b"\n") or len(line) == _MAX_LINE_BYTES):
                            break
                        self._offsets[path] = offset = offset + len(line)
                        yield path, line.decode(errors="replace").rstrip("\r\n")
