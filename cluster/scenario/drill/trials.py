"""Turns a drill's runs into scenarios, runs them, and judges how they ended."""

import functools
import os
import time
from collections.abc import Sequence
from typing import Any

from cluster.control import logs
from cluster.errors import ConfigError, ProgramError, RemoteError
from cluster.events import Call, Calls, FaultEvent, History, StepFinished, TaskEvent
from cluster.scenario.drill.result import DrillRun, Verdict
from cluster.scenario.drill.strikes import NETWORK_FAULTS, Plain, Strike
from cluster.scenario.drill.survey import Course, Survey
from cluster.scenario.runner import Performer, performing
from cluster.scenario.saving import to_yaml
from cluster.scenario.scenario import Entry, Modifiers, Scenario
from cluster.scenario.stage import Stage
from cluster.scenario.step import MismatchError
from cluster.topology.config import ClusterConfig
from cluster.topology.fields import MAX_SECONDS, Duration
from cluster.topology.names import TaskName

# A run hangs if it takes this long, and as many clean runs' time again as it has faults, plus two.
_HANG_SECONDS = 25.0


class Trials:
    """`launch` has the fields of that step, and `keeps` those of each `keep`."""

    def __init__(
        self,
        config: ClusterConfig,
        launch: Plain,
        keeps: Sequence[Plain],
        tolerance: float,
        timeout: float | None,
        history: History,
    ) -> None:
        self.log_dir: str | None = None
        self._config = config
        self._launch = launch
        self._keeps = [{"keep": {"name": f"clean_{number}", **keep}} for number, keep in enumerate(keeps, 1)]
        self._expects = [{"expect_same": {"name": one["keep"]["name"], "tolerance": tolerance}} for one in self._keeps]
        self._timeout = timeout
        self._history = history
        self._kept: dict[str, Any] = {}
        self._clean_seconds = 0.0
        self._count = 0
        entries = list(map(Entry.parse, [{"launch": launch}, *self._keeps, *self._expects]))
        try:
            Scenario("", config, entries).check(None)
        except ConfigError as error:
            raise ConfigError(str(error)) from None

    @property
    def compared(self) -> list[str]:
        return [name for _, result in self._kept.values() for name in result]

    def clean(self, title: str) -> tuple[Course, Exception | None]:
        """The first one's results are kept, and the second is compared with them."""
        course, limit = Course(), {"timeout": self._timeout} if self._timeout else {}
        survey = Entry(Survey(course), Modifiers(timeout=Duration(MAX_SECONDS)), 0, "follow the program")
        launch = Entry.parse({"launch": self._launch | {"hold": True}, **limit})
        performer = self._perform(
            title, [launch, survey, *map(Entry.parse, self._expects if self._kept else self._keeps)], {}
        )
        steps = [event for event in self._history.events if isinstance(event, StepFinished) and event.verb == "survey"]
        course.seconds = steps[-1].seconds if steps else 0
        self._clean_seconds = max(self._clean_seconds, course.seconds)
        self._kept = performer.stage.kept
        return course, performer.error

    def _steps(self, strikes: Sequence[Strike]) -> list[Plain]:
        grace = Duration.parse(self._launch.get("grace", 0)) * any(strike.fault == "preempt" for strike in strikes)
        limit = self._timeout or round(_HANG_SECONDS + (2 + len(strikes)) * self._clean_seconds + grace)
        restarts = max(self._launch.get("max_restarts", 0), sum(strike.restarts_needed for strike in strikes))
        steps = [step for strike in strikes for step in strike.steps()]
        return [
            {"launch": self._launch | {"max_restarts": restarts, "new_scratch": True, "hold": True}, "timeout": limit},
            # The launch's own limit comes first, and tells more.
            *(step | {"timeout": limit + 60} if next(iter(step)).startswith("wait_for") else step for step in steps),
            {"wait": None},
            *self._expects,
        ]

    def strike(self, title: str, strikes: Sequence[Strike]) -> DrillRun:
        first_event, began = len(self._history.events), time.time()
        line_times: dict[int, float] = {}
        touched: list[Call] = []

        def note_calls(calls: Calls) -> None:
            for strike in strikes:
                hits = (
                    call
                    for call in calls.calls
                    if strike.task in call[:2] and self._is_under_a_fault(call, first_event)
                )
                touched.extend([call for call in hits if strike.fault == "delay" or call.status != "OK"][:1])

        tracers = [note_calls] * any(strike.fault in NETWORK_FAULTS for strike in strikes)
        self._history.tracers += tracers
        try:
            performer = self._perform(title, list(map(Entry.parse, self._steps(strikes))), line_times)
        finally:
            self._history.tracers[:] = [one for one in self._history.tracers if one not in tracers]
        verdict, detail = _judge(performer)
        if verdict is Verdict.RECOVERED and tracers and not touched:
            verdict, detail = Verdict.MISSED, "No call met the fault."
        recoveries = _recovery_seconds(self._history.events[first_event:], line_times)
        return DrillRun(tuple(map(str, strikes)), verdict, detail, time.time() - began, recoveries)

    def _is_under_a_fault(self, call: Call, first_event: int) -> bool:
        faults = [one for one in self._history.events[first_event:] if isinstance(one, FaultEvent)]
        before = [fault.active for fault in faults if fault.time < call.ended]
        return bool(before) and (before[-1] or call.began < faults[len(before) - 1].time)

    def _perform(self, title: str, entries: list[Entry], line_times: dict[int, float]) -> Performer:
        self._count += 1
        log_dir = self.log_dir and os.path.join(self.log_dir, str(self._count))
        with performing(
            Scenario(title, self._config, entries), self._history, len(entries), log_dir=log_dir
        ) as performer:
            performer.stage.folder, performer.stage.kept = "", dict(self._kept)
            performer.stage.output = functools.partial(_note_first_line, performer.stage, line_times)
            all(map(performer.perform, entries))
        return performer

    def to_yaml(self, strikes: Sequence[Strike], comment: str, folder: str) -> str:
        """A scenario, to be saved in `folder`, with a clean run and then the one that fails."""

        def moved(fields: Any, origin: str) -> Any:
            """Paths are relative to the file."""
            keys = [key for key in ("script", "file") if isinstance(fields, dict) and fields.get(key)]
            paths = {key: os.path.join(origin, fields[key]) for key in keys if not fields[key].startswith("{scratch}")}
            return (
                fields | {key: os.path.relpath(path, folder or ".") for key, path in paths.items()} if paths else fields
            )

        cluster = self._config.to_plain()
        cluster["jobs"] = {name: moved(job, self._config.folder) for name, job in cluster["jobs"].items()}
        steps = [{"launch": self._launch}, *self._keeps, *self._steps(strikes)]
        steps = [{key: moved(fields, "") for key, fields in step.items()} for step in steps]
        return to_yaml(cluster, steps, comment)


def describe_mismatch(error: MismatchError, first: str, second: str) -> str:
    return f"{error.subject} differs\n{first}: {error.wanted}\n{second}: {error.got}"


def _judge(performer: Performer) -> tuple[Verdict, str]:
    error, run = performer.error, performer.stage.last_run
    if error is None:
        return Verdict.RECOVERED, ""
    if isinstance(error, MismatchError):
        return Verdict.DIFFERENT, describe_mismatch(error, "clean run", " this run")
    if isinstance(error, ProgramError):
        return Verdict.HUNG if run and run.has_timed_out else Verdict.CRASHED, str(error)
    if isinstance(error, RemoteError):
        return Verdict.MISSED, str(error).partition("\n")[0]
    raise error


def _note_first_line(stage: Stage, line_times: dict[int, float], name: str, _line: str, _is_stdout: bool) -> None:
    """For each attempt. Lines come a little late, so the one at hand may be of an earlier attempt than the task's."""
    if task := stage.cluster.state.tasks.get(TaskName(name)):
        for attempt in set(range(1, task.attempt + 1)) - line_times.keys():
            if logs.last_line(files := task.log_files[2 * attempt : 2 * attempt + 2]):
                line_times[attempt] = max(map(os.path.getmtime, files))


def _recovery_seconds(events: Sequence[object], line_times: dict[int, float]) -> tuple[float, ...]:
    """From the first end in an attempt until the next attempt's first line."""
    ends = [event for event in events if isinstance(event, TaskEvent) and event.change in ("killed", "died")]
    first_ends = {event.attempt + 1: event.time for event in reversed(ends) if event.attempt is not None}
    return tuple(round(moment - first_ends[at], 2) for at, moment in sorted(line_times.items()) if at in first_ends)
