"""What each task uses over a short time, and which one the others wait for."""

import statistics
import time
from collections.abc import Mapping, Sequence

from cluster.control import logs
from cluster.control.owner.slot import Life
from cluster.control.stacks import Stacks, is_in_tensorflow
from cluster.hosts.stacks import Snapshot
from cluster.topology.names import TaskName
from cluster.topology.state import State, Usage

_SAMPLE_SECONDS = 0.03
# A straggler waits this much less of the time than the typical one of its peers.
_STRAGGLER_GAP = 0.35
_FEWEST_SAMPLES = 5


def snapshot_of(life: Life) -> Snapshot | None:
    life.asked_for_stack_at = time.monotonic()
    is_live = life.task.is_program and life.task.state is State.RUNNING
    return life.site.host.snapshot(life.task.life) if is_live else None


def stacks_of(lives: Sequence[Life]) -> Stacks:
    return Stacks.of({life.task.name: (life.task, snapshot_of(life)) for life in lives})


def measure(lives: Sequence[Life], peers: Sequence[TaskName], seconds: float) -> dict[TaskName, Usage]:
    """`peers` are the tasks that work in step."""
    before = {life: _cpu_clock(life) for life in lives}
    samples: dict[Life, list[Snapshot]] = {life: [] for life in lives}
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for life in lives:
            if (snapshot := snapshot_of(life)) and snapshot.threads:
                samples[life].append(snapshot)
        time.sleep(_SAMPLE_SECONDS)
    after = {life: _cpu_clock(life) for life in lives}
    waiting = {life.task.name: statistics.fmean(map(_waits, seen)) for life, seen in samples.items() if seen}
    known = {life.task.name: waiting[life.task.name] for life in lives if len(samples[life]) >= _FEWEST_SAMPLES}
    known |= {life.task.name: 0.0 for life in lives if life.task.state is State.PAUSED}
    slow = stragglers({name: share for name, share in known.items() if name in peers})
    usage = {}
    for life in lives:
        task, places = (
            life.task,
            [Stacks.of({life.task.name: (life.task, one)}).groups[0].place for one in samples[life]],
        )
        memory = None if life.is_over else life.site.host.memory(task.life)
        cpu = max(after[life][0] - before[life][0], 0) / (after[life][1] - before[life][1])
        usage[task.name] = Usage(
            None if life.is_over else round(100 * cpu, 1),
            memory,
            waiting.get(task.name),
            statistics.mode(places) if places else "",
            task.name in slow,
            logs.last_line(life.own_logs),
        )
    return usage


def _cpu_clock(life: Life) -> tuple[float, float]:
    return 0 if life.is_over else life.site.host.activity(life.task.life).cpu_seconds, time.monotonic()


def _waits(snapshot: Snapshot) -> bool:
    """Not while a generator or a `py_function` runs, even if that only sleeps or reads."""
    runs_python = any(frame.file.endswith("/script_ops.py") for stack in snapshot.threads for frame in stack)
    return is_in_tensorflow(snapshot.threads[0]) and not (snapshot.is_computing or runs_python)


def stragglers(waiting: Mapping[TaskName, float]) -> set[TaskName]:
    typical = statistics.median_high(waiting.values()) if waiting else 0
    return {name for name, share in waiting.items() if share < min(typical - _STRAGGLER_GAP, typical / 2)}
