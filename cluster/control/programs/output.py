"""Where the lines of a launched program go."""

import sys
from collections.abc import Callable

# Takes the task, the line, and whether that is from stdout.
Output = Callable[[str, str, bool], None]


def print_prefixed(task: str, line: str, is_stdout: bool) -> None:
    print(f"[{task}] {line}\n", end="", file=sys.stdout if is_stdout else sys.stderr, flush=True)
