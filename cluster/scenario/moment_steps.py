"""Steps that wait for a moment in a program: a line, or a file that it writes."""

from __future__ import annotations

import enum
import fnmatch
import glob
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar

from cluster.control import logs
from cluster.errors import Code, ConfigError, RemoteError
from cluster.scenario.stage import Stage
from cluster.scenario.step import DEFAULT_SECONDS, Pattern, Place, Step
from cluster.topology.names import TaskName, known_task
from cluster.topology.state import State

if TYPE_CHECKING:
    from cluster.control.programs.tripwire import Sighting

_POLL_SECONDS = 0.01


class _Moment(Step, frozen=True):
    keeps_own_time: ClassVar[bool] = True
    takes_hold: ClassVar[bool] = True

    def _check_counting(self, stage: Stage, nth: int, needs_launch: bool) -> None:
        if nth < 1:
            raise ConfigError(f"nth counts from 1; got {nth}", "nth")
        if needs_launch and not stage.has_launched:
            raise ConfigError("this follows a launched program, and no launch comes before it")


def await_sighting(
    stage: Stage,
    is_wanted: Callable[[Sighting], object],
    hold: bool,
    folder: str | None = None,
    speaker: TaskName | None = None,
    new_lines: Callable[[], Iterator[str]] = lambda: iter(()),
) -> Sighting | str:
    """Or else why there was none."""
    assert stage.last_run
    run, seconds = stage.last_run, stage.timeout or DEFAULT_SECONDS
    give_up, tripwire = time.monotonic() + seconds, stage.new_tripwire(folder, speaker)
    earlier, stage.tripwire = stage.tripwire, tripwire
    found = None
    try:
        tripwire.take_over(earlier)
        found = next(
            filter(is_wanted, tripwire.sightings(lambda: run.is_finished or time.monotonic() > give_up, new_lines)),
            None,
        )
    finally:
        if not (found and hold):
            tripwire.release()
    if not found and run.is_finished:
        # If the program failed, that is the cause.
        run.wait()
    return found or ("the program has ended" if run.is_finished else f"{seconds:g} s have passed")


def _counting(nth: int, matches: Callable[[Sighting], object]) -> Callable[[Sighting], bool]:
    count = 0

    def is_wanted(sighting: Sighting) -> bool:
        nonlocal count
        count += bool(matches(sighting))
        return count == nth

    return is_wanted


def _missed(what: str, reason: str, task: TaskName | None, more: str = "") -> RemoteError:
    code = Code.DEADLINE_EXCEEDED if reason.endswith("passed") else Code.UNAVAILABLE
    return RemoteError(f"{what}, and {reason}. {more}".strip(), code, task)


class WaitForLog(_Moment, frozen=True):
    """Wait until a task logs a line with `text`, or one that matches `pattern`."""

    task: Place
    text: str | None = None
    pattern: Pattern | None = None
    nth: int = 1
    attempt: int | None = None
    hold: bool = False

    def check(self, stage: Stage) -> None:
        known_task(self.task, stage.roster.current)
        if (self.text is None) == (self.pattern is None):
            raise ConfigError("give either text or pattern")
        self._check_counting(stage, self.nth, self.hold or self.attempt is not None)

    def run(self, stage: Stage) -> str:
        wanted: str | re.Pattern[str] = re.compile(self.pattern) if self.pattern else self.text or ""
        if self.hold or self.attempt is not None:
            return self._wait_in_an_attempt(stage, re.compile(re.escape(wanted) if isinstance(wanted, str) else wanted))
        if stage.tripwire:
            stage.tripwire.release()
        timeout = stage.timeout or DEFAULT_SECONDS
        return [stage.cluster.wait_for_log(self.task, wanted, timeout) for _ in range(self.nth)][-1]

    def _wait_in_an_attempt(self, stage: Stage, pattern: re.Pattern[str]) -> str:
        """From its first line, and without TensorFlow's chatter, so that `nth` means the same in every run."""
        name, reader = known_task(self.task, stage.cluster.state.tasks), logs.LogReader()
        attempt = stage.cluster.state.tasks[name].attempt if self.attempt is None else self.attempt

        def new_lines() -> Iterator[str]:
            task = stage.cluster.state.tasks[name]
            files = task.log_files[-2:] if task.attempt == attempt else ()
            return logs.progress_lines(reader, files, complete=task.state is State.DEAD)

        is_wanted = _counting(self.nth, lambda sighting: pattern.search(sighting.text))
        if isinstance(found := await_sighting(stage, is_wanted, self.hold, None, name, new_lines), str):
            last = logs.describe_end(stage.cluster.state.tasks[name].log_files[-2:])
            raise _missed(f"{name} has not logged {self.pattern or self.text!r}", found, name, last)
        return found.text


class When(enum.StrEnum):
    EXISTS = "exists"
    WRITING = "writing"
    WRITTEN = "written"


class WaitForFile(_Moment, frozen=True):
    """Wait until a file exists, or until a launched program is writing it or has written it. `*` matches any text."""

    path: str
    when: When = When.EXISTS
    task: Place | None = None
    nth: int = 1
    hold: bool = False

    def check(self, stage: Stage) -> None:
        if self.when is When.EXISTS and (self.hold or self.task or self.nth > 1):
            raise ConfigError("task, nth and hold need `when: writing` or `when: written`")
        self._check_counting(stage, self.nth, self.when is not When.EXISTS)

    def run(self, stage: Stage) -> str:
        path = stage.path(stage.with_scratch(self.path))
        folder = os.path.dirname(re.split(r"[*?]", path)[0])
        # The program may yet have to make it.
        while not os.path.isdir(folder or "."):
            folder = os.path.dirname(folder)
        if self.when is When.EXISTS:
            return os.path.basename(self._wait_until_it_exists(stage, path))
        pattern = os.path.join(os.path.realpath(folder), os.path.relpath(path, folder or ".")).replace("[", "[[]")

        def matches(sighting: Sighting) -> bool:
            is_file = sighting.kind == self.when and fnmatch.fnmatchcase(sighting.text, pattern)
            return is_file and (not self.task or self.task == str(sighting.task))

        if isinstance(found := await_sighting(stage, _counting(self.nth, matches), self.hold, folder or "."), str):
            raise _missed(f"{self.path} was not {'being ' * (self.when is When.WRITING)}written", found, None)
        return os.path.basename(found.text)

    def _wait_until_it_exists(self, stage: Stage, path: str) -> str:
        if stage.tripwire:
            stage.tripwire.release()
        give_up = time.monotonic() + (seconds := stage.timeout or DEFAULT_SECONDS)
        while True:
            has_ended = bool(stage.unawaited_runs and stage.unawaited_runs[-1].is_finished)
            if found := [one for one in glob.glob(path.replace("[", "[[]")) if os.path.isdir(one) or _has_content(one)]:
                return min(found)
            if has_ended:
                stage.unawaited_runs[-1].wait()
            if has_ended or time.monotonic() > give_up:
                reason = "the program has ended" if has_ended else f"{seconds:g} s have passed"
                raise _missed(f"{self.path} is missing or empty", reason, None)
            time.sleep(_POLL_SECONDS)


def _has_content(path: str) -> bool:
    try:
        return os.path.getsize(path) > 0
    except OSError:
        return False


MOMENT_STEPS: tuple[type[Step], ...] = (WaitForLog, WaitForFile)
