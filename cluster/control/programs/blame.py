"""Tells the task that brought a program down from those that fell with it."""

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
    r"\berrors_impl\.(Unavailable|Aborted|Cancelled|DeadlineExceeded)Error\b|\b(UNAVAILABLE|ABORTED): "
    r"|[Cc]oordination service|Collective ops is aborted|\bPSUnavailableError\b"
)
# The peer of these may as well be a database.
_LOST_A_CONNECTION = re.compile(r"\b(Connection(Reset|Refused)?|BrokenPipe)Error\b")
# Lines of source, which may name an error without raising it.
_FRAME = re.compile(r'^( +)File ".*\n(\1 +.*\n)*', re.MULTILINE)
_LOG_LINES, _SEARCHED_LINES = 20, 400
# TensorFlow takes 10 s to miss a peer, and more to say so.
_RECENT_SECONDS = 30.0
IN_STEP = "Every worker must run the same collectives: the same number of batches, and each save too."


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


def lost_a_peer(life: Life) -> bool:
    return bool(_LOST_A_TASK.search(words := _evidence(life)) or _LOST_A_CONNECTION.search(words))


def looks_like_casualty(life: Life) -> bool:
    """Judged by what it said, because the first exit seen need not be the cause."""
    status = life.task.exit_status
    by_own_hand = status is None or status > 0 or status == -signal.SIGABRT
    return by_own_hand and not life.was_asked_to_end and lost_a_peer(life)


def _evidence(life: Life) -> str:
    """A command's traceback is only in its log, and so is the line that comes before an abort's stacks."""
    if life.traceback:
        return _FRAME.sub("", life.traceback)
    log = logs.tail(life.own_logs[-1:], _SEARCHED_LINES)
    said = [error_text.fatal_error_in(log) if _has_aborted(life) else _traceback_in_logs(life), *log.splitlines()[-5:]]
    return _FRAME.sub("", "\n".join(filter(None, said)))


def _has_aborted(life: Life) -> bool:
    return life.task.exit_status in (-signal.SIGABRT, 128 + signal.SIGABRT)


def _traceback_in_logs(life: Life) -> str:
    """A wrapper may have sent stderr to stdout, and may exit with a status of its own."""
    if not 0 < (life.task.exit_status or 0) < 128:
        return ""
    tails = (logs.tail([path], _SEARCHED_LINES) for path in reversed(life.own_logs))
    return next(filter(None, map(error_text.closing_traceback, tails)), "")


def _error_in_logs(life: Life) -> str | None:
    if _has_aborted(life):
        return error_text.fatal_error_in(logs.tail(life.own_logs[-1:], _SEARCHED_LINES))
    return error_text.exception_in(_traceback_in_logs(life))


def describe_failure(life: Life) -> str:
    if life.was_evicted:
        return "was preempted"
    if error := error_text.exception_in(life.traceback):
        return f"raised {error}"
    error = None if life.was_asked_to_end else _error_in_logs(life)
    return f"{life.task.ending} ({error})" if error else life.task.ending


def failure_in_grace(life: Life) -> str | None:
    """An exit status says nothing here: programs that have saved exit with 0, 1, 42 or 143."""
    if error_text.has_traceback(life.traceback):
        return describe_failure(life)
    if error := _error_in_logs(life):
        return f"{life.task.ending} ({error})"
    status = life.task.exit_status or 0
    return life.task.ending if status < 0 and -status not in (signal.SIGTERM, signal.SIGKILL) else None


def find_cause(failed: Sequence[Life]) -> Life:
    """Of those that failed. One that had come to the end of its program is the last to be suspected."""
    return min(failed, key=lambda life: (looks_like_casualty(life), bool(life.finished_at), life.failed_at or 0))


def findings(task: str, known: Circumstances) -> Iterator[Finding]:
    """Why `task` may have lost a peer, the likeliest first."""
    peers, now = {str(life.task.name): life for life in known.peers}, time.monotonic()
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
        if isinstance(event, TaskEvent) and event.change in ("killed", "survived") and event.task in peers:
            if peers[event.task].finished_at and peers[event.task].was_terminated:
                yield Finding(event.task, "had been stopped by SIGTERM")
            elif event.change == "killed" and not peers[event.task].is_over:
                advice = "MultiWorkerMirroredStrategy needs the whole group to restart."
                yield Finding(event.task, "was restarted alone", advice)
    for name, life in peers.items():
        if life.resumed_at and now - life.resumed_at < _RECENT_SECONDS:
            yield Finding(name, "had been paused")
    for _, name in sorted((life.finished_at, name) for name, life in peers.items() if life.finished_at):
        yield Finding(name, "had already finished", IN_STEP)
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
        by_themselves = tuple(life.task.name for life in others if life.traceback and not lost_a_peer(life))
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
