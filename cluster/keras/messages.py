"""What the fixes tell the user."""

import functools
import sys


class KerasError(RuntimeError):
    """The result of one process cannot be had."""


@functools.cache
def say_once(text: str) -> None:
    print(f"tfcluster: {text}", file=sys.stderr, flush=True)
