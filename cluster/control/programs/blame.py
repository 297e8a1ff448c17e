"""Tells the task that brought a program down from those that fell with it."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.control import logs
from cluster.control.owner.supervisor import Life

_LOST_A_PEER = re.compile(
    r"\b(Unavailable|Aborted|Cancelled|DeadlineExceeded|Connection(Reset|Refused)?|BrokenPipe)Error\b"
    r"|\b(UNAVAILABLE|ABORTED): |[Cc]oordination service|Collective ops is aborted"
)
_LOG_LINES = 20


def _last_words(life: Life) -> str:
    return life.traceback.rstrip() or logs.tail(life.own_logs[-1:], _LOG_LINES)


def looks_like_casualty(life: Life) -> bool:
    """Judged by what it said, because the first exit seen need not be the cause."""
    status = life.task.exit_status
    by_own_hand = status is None or status > 0 or status == -signal.SIGABRT
    words = life.traceback or logs.tail(life.own_logs[-1:], 5)
    return by_own_hand and not life.was_asked_to_end and bool(_LOST_A_PEER.search(words))


@dataclass(frozen=True)
class Setback:
    """One failure of a program: its cause, and the tasks that failed because of it."""

    task: str
    ending: str
    last_words: str
    casualties: tuple[str, ...]
    also_failed: tuple[str, ...]

    @classmethod
    def of(cls, cause: Life, failed: Sequence[Life]) -> Setback:
        error = [line for line in cause.traceback.splitlines() if re.match(r"[\w.]+(:|$)", line)]
        ending = f"raised {error[-1][:200]}" if error else cause.task.ending
        others = [life for life in failed if life is not cause]
        by_themselves = tuple(
            life.task.name for life in others if life.traceback and not _LOST_A_PEER.search(life.traceback)
        )
        casualties = tuple(life.task.name for life in others if life.task.name not in by_themselves)
        return cls(cause.task.name, ending, _last_words(cause), casualties, by_themselves)

    def __str__(self) -> str:
        groups = {"casualties": self.casualties, "failed by themselves too": self.also_failed}
        return f"{self.task} {self.ending}" + "".join(
            f"; {title}: {', '.join(tasks)}" for title, tasks in groups.items() if tasks
        )


def find_cause(failed: Sequence[Life]) -> Life:
    return min(failed, key=lambda life: (looks_like_casualty(life), life.failed_at or 0))
