"""Compares what two runs gave: a task's line, or the files at a path."""

import glob
import hashlib
import io
import math
import os
import re
import zipfile
from pathlib import Path
from typing import Any

_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")
# A larger file is compared by its digest.
_MAX_KEPT_BYTES = 2**26
_SHOWN_LENGTH = 200
# By task, or by a file's path. Each is text, or a mapping of named arrays, or a digest.
type Result = dict[str, Any]


def read_files(pattern: str) -> Result:
    """A folder stands for all the files in it."""
    root = os.path.dirname(re.split(r"[*?]", pattern)[0].rstrip("/"))
    found = map(Path, glob.glob(pattern.replace("[", "[[]")))
    files = sorted(file for path in found for file in [path, *path.rglob("*")] if file.is_file())
    return {os.path.relpath(file, root or "."): _content(file) for file in files}


def _content(path: Path) -> Any:
    if path.stat().st_size <= _MAX_KEPT_BYTES:
        data = path.read_bytes()
        try:
            return _arrays(data) if path.suffix in (".npy", ".npz") else data.decode()
        except ValueError, OSError, EOFError, zipfile.BadZipFile:
            pass
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _arrays(data: bytes) -> dict[str, Any]:
    import numpy as np

    loaded = np.load(io.BytesIO(data))
    return {"the array": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)


def difference(wanted: Result, got: Result, tolerance: float) -> tuple[str, str, str] | None:
    """What differs first, with what was wanted and what came."""
    for name in [*wanted, *(name for name in got if name not in wanted)]:
        if name not in got or name not in wanted:
            return name, _shown(wanted.get(name, "")), _shown(got.get(name, ""))
        if sides := _sides(wanted[name], got[name], tolerance):
            return name, *sides
    return None


def _sides(wanted: Any, got: Any, tolerance: float) -> tuple[str, str] | None:
    if isinstance(wanted, str) and isinstance(got, str):
        return None if is_close(wanted, got, tolerance) else _first_lines_that_differ(wanted, got, tolerance)
    if isinstance(wanted, dict) and isinstance(got, dict) and wanted.keys() == got.keys():
        name = next((name for name in wanted if not _are_close(wanted[name], got[name], tolerance)), None)
        return None if name is None else (f"{name} {_shown(wanted[name])}", f"{name} {_shown(got[name])}")
    return None if isinstance(wanted, bytes) and wanted == got else (_shown(wanted), _shown(got))


def is_close(wanted: str, got: str, tolerance: float) -> bool:
    if wanted == got or not tolerance:
        return wanted == got
    # Numbers are at the odd places. Padding may change with them.
    ours, theirs = _NUMBER.split(wanted), _NUMBER.split(got)
    return len(ours) == len(theirs) and all(
        one == other or math.isclose(float(one), float(other), rel_tol=0, abs_tol=tolerance)
        if place % 2
        else one.split() == other.split()
        for place, (one, other) in enumerate(zip(ours, theirs, strict=True))
    )


def _are_close(wanted: Any, got: Any, tolerance: float) -> bool:
    import numpy as np

    if wanted.shape == got.shape and {wanted.dtype.kind, got.dtype.kind} <= set("fc"):
        return bool(np.allclose(wanted, got, rtol=0, atol=tolerance, equal_nan=True))
    return bool(np.array_equal(wanted, got))


def _first_lines_that_differ(wanted: str, got: str, tolerance: float) -> tuple[str, str]:
    ours, theirs = wanted.splitlines(), got.splitlines()
    if len(ours) == len(theirs) == 1:
        return _shown(wanted), _shown(got)
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((at for at, pair in pairs if not is_close(*pair, tolerance)), min(len(ours), len(theirs)))

    def side(lines: list[str]) -> str:
        return f"{len(lines)} lines; " + (
            f"line {at + 1} is {_shown(lines[at])}" if at < len(lines) else "it ends there"
        )

    return side(ours), side(theirs)


def _shown(value: Any) -> str:
    if isinstance(value, bytes):
        return f"bytes with the SHA-256 {value.hex()[:12]}"
    text = " ".join(str(list(value) if isinstance(value, dict) else value).split()) or "nothing"
    return text if len(text) <= _SHOWN_LENGTH else text[: _SHOWN_LENGTH - 3] + "..."
