"""What is known of a running cluster at one moment."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from cluster.topology.fault_kind import MEMBERSHIP_METHODS, FaultKind
from cluster.topology.names import TaskName

STOPPED_WITH_CLUSTER = "was stopped with its cluster"


class State(enum.StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    DEAD = "dead"


class KillOutcome(enum.StrEnum):
    """What a `kill` did. It is true only if the task died of it."""

    KILLED = "killed"
    SURVIVED = "survived"
    ALREADY_DEAD = "already dead"

    def __bool__(self) -> bool:
        return self is KillOutcome.KILLED


@dataclass(frozen=True)
class TaskStatus:
    """One life of a task, at one moment. `fate` says what took its place: restarted, replaced or removed."""

    name: TaskName
    address: str
    life: int
    pid: int | None = None
    state: State = State.DEAD
    host: str | None = None
    is_program: bool = False
    # Of a program, from 0.
    attempt: int = 0
    exit_status: int | None = None
    # When it was last paused, on the monotonic clock of the owner's machine, which is every client's too.
    paused_at: float = field(default=0.0, repr=False)
    ending: str = "has not started"
    fate: str = ""
    log_tail: str = field(default="", repr=False)
    log_files: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Usage:
    """Of a task and all that it has started. `cpu` is in percent of one core, and `memory` in bytes.

    `waiting` is the share of the time that a program sat idle in TensorFlow, as it does in a collective.
    """

    cpu: float | None
    memory: int | None
    waiting: float | None
    place: str
    is_straggler: bool
    last_line: str


@dataclass(frozen=True)
class ClusterState:
    id: int = 0
    version: int = 0
    tasks: Mapping[TaskName, TaskStatus] = field(default_factory=dict)
    clients: tuple[TaskName, ...] = ()
    faults: Mapping[int, FaultKind] = field(default_factory=dict)
    # How each life ended that is no longer in `tasks`.
    superseded: Mapping[int, TaskStatus] = field(default_factory=dict)
    removed: frozenset[TaskName] = frozenset()
    is_direct: bool = True
    is_exposed: bool = False
    stopped: bool = False

    @property
    def addresses(self) -> dict[TaskName, str]:
        return {name: task.address for name, task in self.tasks.items()}

    def is_alive(self, name: TaskName, life: int) -> bool:
        return name in self.tasks and self.tasks[name].life == life and self.tasks[name].state is not State.DEAD

    def is_untouched(self, name: TaskName, life: int) -> bool:
        """Whether that life of the task is running, with no fault on it or on a link of it."""
        is_running = self.is_alive(name, life) and self.tasks[name].state is State.RUNNING
        return is_running and not any(name in fault.tasks for fault in self.faults.values())

    def faults_on(self, name: TaskName) -> list[str]:
        return [str(fault) for fault in self.faults.values() if name in fault.tasks]

    def is_cut(self, caller: TaskName, callee: TaskName) -> bool:
        return any(fault.cuts(caller, callee) for fault in self.faults.values())

    def may_fail(self, callee: TaskName, method: str) -> bool:
        return any(fault.may_fail(callee, method) for fault in self.faults.values())

    def names(self, callee: TaskName, method: str) -> bool:
        return any(fault.names(callee, method) for fault in self.faults.values())

    def update_obstacle(self, client: TaskName, name: TaskName) -> str | None:
        """Why a cluster update from `client` would not get through to a live task."""
        if self.tasks[name].state is State.PAUSED:
            return f"{name} is paused"
        if self.is_cut(client, name):
            return f"{name} is cut off from {client}"
        for method in MEMBERSHIP_METHODS:
            if self.may_fail(name, method):
                return f"{name} is set to fail {method}"
        return None

    def trouble(self, names: Collection[TaskName], client: TaskName) -> tuple[TaskName, str] | None:
        """The task among `names` most likely to have broken a call, and a clause that says what is known."""
        tasks = [self.tasks[name] for name in names if name in self.tasks]
        for task in tasks:
            if task.state is State.DEAD:
                return task.name, f"{task.name} is dead: it {task.ending}"
        for task in tasks:
            for other in (client, *names):
                if self.is_cut(other, task.name) or self.is_cut(task.name, other):
                    return task.name, f"{task.name} is cut off from {other}"
        for task in tasks:
            if task.state is State.PAUSED:
                return task.name, f"{task.name} is paused"
        return None
