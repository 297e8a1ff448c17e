"""Shows events as they happen: a line for each step that passes, and the whole story of one that fails."""

import shutil
import sys
import textwrap
import threading
import time

import click

from cluster.events import (
    Event,
    FaultEvent,
    Remark,
    ScenarioFinished,
    ScenarioStarted,
    StepFinished,
    StepStarted,
    TaskEvent,
)
from cluster.report.summary import describe_failure, printable

_TICK_SECONDS = 0.1
_ERASE_LINE = "\r\x1b[K"


def describe(event: Event) -> str | None:
    if isinstance(event, FaultEvent):
        return event.description if event.active else f"undone: {event.description}"
    if isinstance(event, Remark):
        return event.text
    if not isinstance(event, TaskEvent):
        return None
    if event.change == "blamed":
        return event.detail
    if event.change in ("killed", "survived", "died", "finished"):
        log = "\n" + textwrap.indent(event.log_tail, "    ") if event.log_tail else ""
        return f"{event.task} {event.detail}{log}"
    return f"{event.task} {event.change}" + (f": {event.detail}" if event.detail else "")


class ScenarioPrinter:
    """Results go to stdout, or with `quiet` only failures, to stderr. A terminal gets a live line as well."""

    def __init__(self, quiet: bool = False, every_step: bool = True) -> None:
        self._quiet = quiet
        self._every_step = every_step and not quiet
        self._lock = threading.Lock()
        self._scenario = ScenarioStarted(file="", steps=0)
        self._passed = 0
        self._failed = False
        self._doing: tuple[str, float] | None = None
        self._is_live_line_shown = False
        if sys.stderr.isatty():
            threading.Thread(target=self._tick, daemon=True).start()

    def __call__(self, event: Event) -> None:
        match event:
            case ScenarioStarted():
                self._scenario, self._passed, self._failed = event, 0, False
                self._doing = ("starting the cluster", event.time)
            case StepStarted():
                self._doing = (f"[{event.number}/{self._scenario.steps}] {event.summary}", event.time)
            case StepFinished(failure=None):
                self._passed += 1
                if self._every_step:
                    result = f" -> {event.result}" if event.result else ""
                    self._write(
                        "  ok", "green", f"{event.line or event.number:>4}  {event.summary}{result}".replace("\n", " ")
                    )
            case StepFinished():
                self._failed = True
                story = textwrap.indent(describe_failure(self._scenario.file, event), " " * 11)
                self._write("FAIL", "red", f"{event.line or event.number:>4}  {event.summary}\n{story}")
            case TaskEvent(change="blamed") | Remark() if not self._quiet:
                self._write("    ", "yellow", f"      {describe(event)}")
            case ScenarioFinished():
                self._doing = None
                self._conclude(event)

    def _conclude(self, event: ScenarioFinished) -> None:
        scenario, failed = self._scenario, self._failed or event.error is not None
        count = f"{self._passed} of {max(scenario.steps, self._passed + self._failed)}" if failed else self._passed
        text = f"{scenario.file}: {count} step{'s' * (count != 1)} passed in {event.time - scenario.time:.2f} s"
        if failed or not self._quiet:
            self._write("FAILED" if failed else "PASSED", "red" if failed else "green", text)
        with self._lock:
            self._erase()

    def _write(self, mark: str, color: str, text: str) -> None:
        with self._lock:
            self._erase()
            click.echo(f"{click.style(mark, fg=color)} {printable(text)}", err=self._quiet)

    def _erase(self) -> None:
        if self._is_live_line_shown:
            self._is_live_line_shown = False
            click.echo(_ERASE_LINE, nl=False, err=True)

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if doing := self._doing:
                    line = printable(f"{time.time() - doing[1]:5.1f} s  {doing[0]}").replace("\n", " ")
                    click.echo(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1], nl=False, err=True)
                    self._is_live_line_shown = True


def table(rows: list[list[str]]) -> str:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows)
    return printable("\n".join(lines))
