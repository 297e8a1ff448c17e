"""The stacks of several tasks as one short text."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from cluster.hosts.stacks import Frame, Snapshot, Stack
from cluster.topology import definitions
from cluster.topology.names import TaskName
from cluster.topology.state import State, TaskStatus

# Functions whose names would tell nothing.
_WRAPPERS = ("error_handler", "wrapper", "op_dispatch_handler")


def names_in_short(tasks: Iterable[TaskName]) -> str:
    """Such as `chief:0, worker:0,1,3`."""
    by_job = definitions.by_job(dict.fromkeys(tasks, ""))
    return ", ".join(f"{job}:{','.join(map(str, indices))}" for job, indices in by_job.items())


def is_in_tensorflow(stack: Stack) -> bool:
    """There, a task that uses no CPU waits for a peer. An iterator waits for its input instead."""
    file, _, function, _ = stack[0]
    return "/tensorflow/" in file and not function.startswith(("iterator_", "multi_device_iterator_"))


@dataclass(frozen=True)
class StackGroup:
    """Tasks at the same `place`, such as `train.py:41`, by the same calls. Without `threads`, that is their state.

    The main thread comes first, and in each thread the innermost frame.
    """

    tasks: tuple[TaskName, ...]
    place: str
    threads: tuple[Stack, ...] = ()

    @property
    def headline(self) -> str:
        return f"{names_in_short(self.tasks)} {'at ' * bool(self.threads)}{self.place}"

    def __str__(self) -> str:
        lines = [self.headline]
        for number, stack in enumerate(self.threads):
            lines += ["  and on another thread:"] * bool(number) + [f"    {line}" for line in _describe(stack)]
        return "\n".join(lines)


@dataclass(frozen=True)
class Stacks:
    """Where each task is. Print it, or go through its `groups`, of which the largest comes first."""

    groups: tuple[StackGroup, ...]

    @classmethod
    def of(cls, seen: Mapping[TaskName, tuple[TaskStatus, Snapshot | None]]) -> Stacks:
        found: dict[object, StackGroup] = {}
        for name, (task, snapshot) in seen.items():
            main, *others = (snapshot and snapshot.threads) or [()]
            threads = (main, *(stack for stack in others if any(frame.is_users for frame in stack))) if main else ()
            place = _own_frames(main)[0].place if main else _state(task)
            key = place, tuple(frame[1:] for frame in _own_frames(main))
            earlier = found.get(key, StackGroup((), place, threads))
            found[key] = StackGroup((*earlier.tasks, name), place, earlier.threads)
        return cls(tuple(sorted(found.values(), key=lambda group: (not group.threads, -len(group.tasks)))))

    @property
    def headline(self) -> str:
        return "; ".join(group.headline for group in self.groups)

    def __iter__(self) -> Iterator[StackGroup]:
        return iter(self.groups)

    def __str__(self) -> str:
        details = [str(group) for group in self.groups if group.threads]
        return "\n\n".join(details if len(details) == len(self.groups) == 1 else [self.headline, *details])


def _state(task: TaskStatus) -> str:
    if task.state is State.DEAD:
        return "finished" if task.exit_status == 0 else task.ending
    return "paused" if task.state is State.PAUSED else "in no Python code" if task.is_program else "serving"


def _own_frames(stack: Stack) -> list[Frame]:
    """A program that is installed as a package has none, and is then placed by its innermost frame."""
    return (
        [frame for frame in stack if frame.is_users]
        or [frame for frame in stack if not frame.is_ours][:1]
        or [*stack[:1]]
    )


def _describe(stack: Stack) -> Iterator[str]:
    """The user's frames, and then in one line the library in which the innermost of them waits."""
    own = _own_frames(stack)
    for frame in own:
        yield f"{frame.place} in {frame.function}" + (f": {frame.source}" if frame.source else "")
    if below := [frame for frame in itertools.takewhile(lambda frame: frame not in own, stack) if not frame.is_ours]:
        library = re.sub(r".*(-packages|/python3[\d.]*)/|\.py$", "", below[0].file).split("/")[0]
        named = [frame.function for frame in below if frame.function not in _WRAPPERS] or [below[0].function]
        calls = dict.fromkeys([named[-1], named[0]])
        yield f"inside {library}: {' ... '.join(calls)} ({len(below)} frame{'s' * (len(below) > 1)})"
