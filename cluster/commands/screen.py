"""How `launch` shows the output of its programs."""

import contextlib
import datetime
import shutil
import sys
import threading
from collections.abc import Collection

import click

from cluster.control.programs.output import Screen
from cluster.report.summary import printable

_UP_AND_ERASE = "\x1b[A\x1b[2K"


class LaunchScreen(Screen):
    """On a terminal, progress bars are redrawn in place below the lines. `only` has tasks and jobs, or is empty."""

    def __init__(self, only: Collection[str], has_timestamps: bool) -> None:
        super().__init__()
        self._only = only
        self._has_timestamps = has_timestamps
        self._is_terminal = sys.stdout.isatty() and sys.stderr.isatty()
        self._drawn: list[str] = []
        self._debugged: set[str] = set()
        self._lock = threading.RLock()

    def _is_shown(self, task: str) -> bool:
        return not self._only or bool({task, task.partition(":")[0]} & {*self._only, *self._debugged})

    def show(self, task: str, line: str, is_stdout: bool) -> None:
        if self._is_shown(task):
            self._write(f"[{task}] {line}", is_stdout)

    def remark(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._write(f"tfcluster: {text}", False)

    def _write(self, text: str, is_stdout: bool) -> None:
        stamp = f"{datetime.datetime.now():%H:%M:%S.%f}"[:-3] + " " if self._has_timestamps else ""
        with self._lock:
            self._draw([])
            click.echo(stamp + printable(text), err=not is_stdout)

    def show_bars(self, bars: dict[tuple[str, bool], str]) -> None:
        if not self._is_terminal:
            super().show_bars(bars)
            return
        # A line that wrapped or scrolled away could not be erased.
        width, height = shutil.get_terminal_size()
        lines = [printable(f"[{task}] {bar}").expandtabs() for (task, _), bar in bars.items() if self._is_shown(task)]
        self._draw([line[: width - 1] for line in lines[: height - 2]])

    def _draw(self, lines: list[str]) -> None:
        with self._lock:
            if lines != self._drawn:
                text = _UP_AND_ERASE * len(self._drawn) + "".join(f"{line}\n" for line in lines)
                click.echo(text, nl=False, err=True, color=True)
                self._drawn = lines

    def debugs(self, task: str) -> None:
        self._debugged.add(task)

    def prompt(self, task: str, text: str) -> None:
        self._draw([])
        super().prompt(task, printable(text))
