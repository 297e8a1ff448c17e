"""What a program inherits from whoever launches it."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Shell(NamedTuple):
    variables: Mapping[str, str]
    folder: str
    umask: int
    python: str

    @classmethod
    def of_this_process(cls) -> Shell:
        # `os.umask` tells it only by changing it, under other threads' feet.
        (umask,) = re.findall(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE) or [b"22"]
        return cls(dict(os.environ), working_folder(), int(umask, 8), sys.prefix)


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"
