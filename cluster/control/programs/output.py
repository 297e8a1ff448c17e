"""Where the lines of a launched program go."""

import contextlib
import sys
import time
from collections.abc import Callable

from cluster.control import logs

# Takes the task, the line, and whether that is from stdout.
type Output = Callable[[str, str, bool], None]
_FIRST_BAR_SECONDS, _BAR_SECONDS = 2.0, 10.0


class Screen:
    """An output that a person reads. It is also told of progress bars, the debugger and the launcher's remarks."""

    def __init__(self) -> None:
        # For each task's stream, when its bar is next shown, and what was shown last.
        self._bars: dict[tuple[str, bool], tuple[float, str]] = {}
        self._after_chatter: set[str] = set()

    def __call__(self, task: str, line: str, is_stdout: bool) -> None:
        # Some chatter ends with an empty line.
        if not is_stdout and (logs.is_chatter(line) or (not line and task in self._after_chatter)):
            (self._after_chatter.add if line else self._after_chatter.discard)(task)
        else:
            self._after_chatter.discard(task)
            self.show(task, logs.as_shown(line), is_stdout)

    def show(self, task: str, line: str, is_stdout: bool) -> None:
        print(f"[{task}] {line}\n", end="", file=sys.stdout if is_stdout else sys.stderr, flush=True)

    def show_bars(self, bars: dict[tuple[str, bool], str]) -> None:
        """All that are being drawn now, by task and stream. Each gets a line now and then."""
        now = time.monotonic()
        self._bars = {key: self._bars.get(key, (now + _FIRST_BAR_SECONDS, "")) for key in bars}
        for (task, is_stdout), (due, shown) in self._bars.items():
            if now >= due and (bar := bars[task, is_stdout]) != shown:
                self._bars[task, is_stdout] = now + _BAR_SECONDS, bar
                self.show(task, bar, is_stdout)

    def remark(self, text: str) -> None:
        # With no terminal left to write to, the programs still get their grace.
        with contextlib.suppress(OSError):
            self.show("tfcluster", text, False)

    def debugs(self, task: str) -> None:
        """That task's debugger is about to speak."""

    def prompt(self, task: str, text: str) -> None:
        print(f"[{task}] {text}", end="", flush=True)

    def answered(self, line: str) -> None:
        """A terminal has shown what was typed by itself."""
        if not (sys.stdout.isatty() and sys.stdin and sys.stdin.isatty()):
            print(line, end="", flush=True)


print_prefixed = Screen()
