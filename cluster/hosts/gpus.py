"""The GPUs of this machine that tasks may use. Finding them loads no driver into this process."""

import contextlib
import glob
import itertools
import os
import re
import subprocess

_LIST_SECONDS = 30


def given_gpus() -> list[str] | None:
    """Those that this process is limited to, as by a scheduler. As for CUDA, the list ends at a word like -1."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return None
    names = (name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return list(itertools.takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names))


def usable_gpus() -> list[str]:
    """A text with the names of each, in the order in which a job's `gpus` counts them."""
    if (given := given_gpus()) == []:
        return []
    installed = _installed()
    if given is None or installed is None:
        # Without the means to look, as in some containers, the variable is believed. A program checks it again.
        return given or installed or []
    by_index = {str(index): text for index, text in enumerate(installed)}
    found = (
        by_index.get(name, "") if name.isdigit() else next((text for text in installed if name in text), "")
        for name in given
    )
    return list(itertools.takewhile(bool, found))


def _installed() -> list[str] | None:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_LIST_SECONDS).stdout
        # MIG devices are indented below their GPU.
        return re.findall(r"^GPU \d+:.*(?:\n .*)*", listing, re.MULTILINE)
    return glob.glob("/dev/nvidia[0-9]*") or None
