"""Notices a run that makes no progress, and says where its tasks are and why they may be stuck."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cluster.control.owner.slot import Life
from cluster.control.programs import blame
from cluster.control.stacks import StackGroup, Stacks, is_in_tensorflow, names_in_short

_LOOKS_PER_STALL, _SHORTEST_LOOK_SECONDS = 10, 0.25
# A task that waits still answers heartbeats, and the clock of its CPU time moves in steps.
_IDLE_CPU_SHARE, _IDLE_CPU_SHARE_OF_ALL, _CPU_TICKS_SECONDS = 0.08, 0.5, 0.03
_IDLE_BYTES_PER_SECOND = 50_000
_ONE_CLIENT = (
    "Several tasks call connect_to_cluster, and each waits for the others to serve it. "
    "Only one task may be the client: give the others plain servers with --serve."
)


class _Counters(NamedTuple):
    cpu_seconds: float
    bytes_moved: int
    log_bytes: int
    wakeups: int


def _counters(life: Life) -> _Counters:
    activity, log_bytes = life.site.host.activity(life.task.life), 0
    for path in life.own_logs:
        with contextlib.suppress(OSError):
            log_bytes += os.path.getsize(path)
    return _Counters(activity.cpu_seconds, activity.bytes_moved, log_bytes, activity.wakeups * activity.has_server)


class StallWatch:
    """Progress is any task's output, its use of the CPU, or its reading and writing of files.

    So is a light step that is done now and then: that wakes the main thread of every task with a server.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._counters: dict[Life, _Counters] = {}
        self._looked_at = self._progressed_at = time.monotonic()
        self._is_known = False

    def has_just_stalled(self, lives: Sequence[Life], is_excused: bool) -> bool:
        """Asked again and again. True once for each stall."""
        waited = time.monotonic() - self._looked_at
        if not self._seconds or waited < max(self._seconds / _LOOKS_PER_STALL, _SHORTEST_LOOK_SECONDS):
            return False
        before, self._counters = self._counters, {life: _counters(life) for life in lives if not life.is_over}
        self._looked_at = time.monotonic()
        if is_excused or before.keys() != self._counters.keys() or self._has_progressed(before, waited):
            self._progressed_at, self._is_known = self._looked_at, False
        elif self._looked_at - self._progressed_at >= self._seconds and not self._is_known:
            self._is_known = True
            return True
        return False

    def _has_progressed(self, before: dict[Life, _Counters], seconds: float) -> bool:
        changes = [
            _Counters._make(new - old for new, old in zip(now, before[life], strict=True))
            for life, now in self._counters.items()
        ]
        busy = [max(change.cpu_seconds - _CPU_TICKS_SECONDS, 0) / seconds for change in changes]
        if any(change.log_bytes for change in changes):
            return True
        if max(busy, default=0) > _IDLE_CPU_SHARE or sum(busy) > _IDLE_CPU_SHARE_OF_ALL:
            return True
        # To be asked for its stack wakes a task too, and has it write.
        if any(self._looked_at - life.asked_for_stack_at < seconds + _SHORTEST_LOOK_SECONDS for life in before):
            return False
        is_reading = any(change.bytes_moved > _IDLE_BYTES_PER_SECOND * seconds for change in changes)
        return is_reading or (len(changes) > 1 and all(change.wakeups > 0 for change in changes))


def likely_cause(stacks: Stacks, finding: blame.Finding | None) -> str:
    return next(_causes(stacks, finding), "")


def _causes(stacks: Stacks, finding: blame.Finding | None) -> Iterator[str]:
    groups = [group for group in stacks if group.threads]
    clients = [task for group in groups if "SetServerDef" in group.threads[0][0].source for task in group.tasks]
    if len(clients) > 1:
        yield _ONE_CLIENT
    waiting = [group for group in groups if is_in_tensorflow(group.threads[0])]
    if finding and (waiting or "finished" not in finding.what):
        yield f"{finding.task} {finding.what}. {finding.advice}".strip()
    groups = [group for group in groups if not _is_in(group, "_show_serving")]
    if waiting and waiting[0] in groups and (others := [group for group in groups if group is not waiting[0]]):
        odd = names_in_short(task for group in others for task in group.tasks)
        yield (
            f"{odd} is elsewhere while {names_in_short(waiting[0].tasks)} wait in TensorFlow, so it may have skipped a "
            f"collective. {blame.IN_STEP}"
        )


def _is_in(group: StackGroup, function: str) -> bool:
    return any(frame.function == function for frame in group.threads[0])
