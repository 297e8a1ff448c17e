"""Tells the task that brought a program down from those that fell with it."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.control import logs
from cluster.control.owner.slot import Life
from cluster.control.programs import error_text
from cluster.events import Event, FaultEvent, TaskEvent
from cluster.topology.fault_kind import FaultKind
from cluster.topology.state import State

_LOST_A_TASK = re.compile(
    r"\b(Unavailable|Aborted|Cancelled|DeadlineExceeded)Error\b|\b(UNAVAILABLE|ABORTED): |[Cc]oordination service"
    r"|Collective ops is aborted|\bPSUnavailableError\b"
)
# The peer of these may as well be a database.
_LOST_A_CONNECTION = re.compile(r"\b(Connection(Reset|Refused)?|BrokenPipe)Error\b")
_LOG_LINES, _SEARCHED_LINES = 20, 400
# TensorFlow takes 10 s to miss a peer, and more to say so.
_RECENT_SECONDS = 30.0
_IN_STEP = "Every worker must run the same collectives: the same number of batches, and each save too."


class Circumstances(NamedTuple):
    """What the owner knows as a task fails: the other tasks in its TF_CONFIG, and what happened in this attempt."""

    peers: Sequence[Life] = ()
    faults: Sequence[FaultKind] = ()
    events: Sequence[Event] = ()


class Finding(NamedTuple):
    task: str
    what: str
    advice: str = ""


def _last_words(life: Life) -> str:
    return life.traceback.rstrip() or logs.tail(life.own_logs[-1:], _LOG_LINES)


def _lost_a_peer(words: str) -> bool:
    return bool(_LOST_A_TASK.search(words) or _LOST_A_CONNECTION.search(words))


def looks_like_casualty(life: Life) -> bool:
    """Judged by what it said, because the first exit seen need not be the cause."""
    status = life.task.exit_status
    by_own_hand = status is None or status > 0 or status == -signal.SIGABRT
    return by_own_hand and not life.was_asked_to_end and _lost_a_peer(_evidence(life))


def _evidence(life: Life) -> str:
    """A command's traceback is only in its log, and so is the line that comes before an abort's stacks."""
    if life.traceback:
        return life.traceback
    log = logs.tail(life.own_logs[-1:], _SEARCHED_LINES)
    return "\n".join([_error_in_log(life, log) or "", *log.splitlines()[-5:]])


def _error_in_log(life: Life, log: str) -> str | None:
    if life.task.exit_status in (-signal.SIGABRT, 128 + signal.SIGABRT):
        return error_text.fatal_error_in(log)
    return error_text.exception_in(log) if life.task.exit_status == 1 and error_text.has_traceback(log) else None


def describe_failure(life: Life) -> str:
    if error := error_text.exception_in(life.traceback):
        return f"raised {error}"
    error = None if life.was_asked_to_end else _error_in_log(life, logs.tail(life.own_logs[-1:], _SEARCHED_LINES))
    return f"{life.task.ending} ({error})" if error else life.task.ending


def find_cause(failed: Sequence[Life]) -> Life:
    """Of those that failed. One that had come to the end of its program is the last to be suspected."""
    return min(failed, key=lambda life: (looks_like_casualty(life), bool(life.finished_at), life.failed_at or 0))


def findings(task: str, known: Circumstances) -> Iterator[Finding]:
    """Why `task` may have lost a peer, the likeliest first."""
    peers, now = {life.task.name: life for life in known.peers}, time.monotonic()
    recent = [event for event in reversed(known.events) if time.time() - event.time < _RECENT_SECONDS]
    for name, life in peers.items():
        if life.is_over and life.was_asked_to_end and not life.finished_at:
            yield Finding(name, life.task.ending)
    for name, life in peers.items():
        if life.task.state is State.PAUSED:
            yield Finding(name, "was paused")
    for fault in known.faults:
        for here, there in ((a, b) for a in fault.tasks for b in fault.tasks if {a, b} <= {task, *peers}):
            if fault.cuts(here, there):
                name, other = (here, there) if there == task else (there, here)
                yield Finding(name, f"was cut off from {other}")
    for event in recent:
        if isinstance(event, TaskEvent) and event.change == "killed" and event.task in peers:
            yield Finding(
                event.task, "was restarted alone", "MultiWorkerMirroredStrategy needs the whole group to restart."
            )
    for name, life in peers.items():
        if life.resumed_at and now - life.resumed_at < _RECENT_SECONDS:
            yield Finding(name, "had been paused")
    for _, name in sorted((life.finished_at, name) for name, life in peers.items() if life.finished_at):
        yield Finding(name, "had already finished", _IN_STEP)
    past = [(event.description, event.tasks) for event in recent if isinstance(event, FaultEvent)]
    for description, tasks in [*((str(fault), fault.tasks) for fault in known.faults), *past]:
        if hit := next((name for name in [*peers, task] if name in tasks), None):
            yield Finding(hit, f"was under the fault {description}")


@dataclass(frozen=True)
class Setback:
    """One failure of a program: its cause, and the tasks that failed because of it."""

    task: str
    ending: str
    last_words: str
    casualties: tuple[str, ...]
    also_failed: tuple[str, ...]

    @classmethod
    def of(cls, first: Life, failed: Sequence[Life], finding: Finding | None = None) -> Setback:
        """`first` is the best suspect among the failed. A `finding` says why even that one only lost a peer."""
        task, ending, words = str(first.task.name), describe_failure(first), _last_words(first)
        if finding:
            task, ending = finding.task, f"{finding.what} when {task} {ending}"
            words = "\n\n".join(filter(None, [words, finding.advice]))
        others = [life for life in failed if life.task.name != task]
        by_themselves = tuple(life.task.name for life in others if life.traceback and not _lost_a_peer(life.traceback))
        casualties = tuple(life.task.name for life in others if life.task.name not in by_themselves)
        return cls(task, ending, words, casualties, by_themselves)

    def __str__(self) -> str:
        groups = {"casualties": self.casualties, "failed by themselves too": self.also_failed}
        return f"{self.task} {self.ending}" + "".join(
            f"; {title}: {', '.join(tasks)}" for title, tasks in groups.items() if tasks
        )


def explain(first: Life, known: Circumstances) -> Finding | None:
    """Asked before the others are stopped, while it can still be seen what state they were in."""
    lost_a_task = looks_like_casualty(first) and _LOST_A_TASK.search(_evidence(first))
    return next(findings(first.task.name, known), None) if lost_a_task else None
