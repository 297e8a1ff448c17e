"""What every lasting fault is: its fields, and the hooks through which it acts. The kinds are in `cluster.faults`."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import msgspec

from cluster.errors import Code, ConfigError
from cluster.topology.fields import fields_of, fill
from cluster.topology.names import TaskGroup, TaskName, known_group, known_task

# If one of these fails during an update, TensorFlow takes the task for a new one and drops its variables.
MEMBERSHIP_METHODS = ("GetStatus", "CreateContext", "UpdateContext", "KeepAlive", "CloseContext")
# What a fault notes for itself in a proxy, from one message to the next, for as long as it is in force.
type Memory = dict[Any, Any]


class Refusal(NamedTuple):
    code: Code
    message: str


class Means(Protocol):
    """What the owner of a cluster lets a fault ask and do."""

    def ending_of(self, task: TaskName) -> str | None:
        """How the task ended, or None while it lives."""

    def runs_program(self, task: TaskName) -> bool: ...

    def graph_pass_obstacle(self, task: TaskName) -> str | None: ...

    def hold(self, task: TaskName, paused: bool) -> None:
        """Stop the task's process, or let it go on."""

    def arm(self, task: TaskName) -> None:
        """Tell the task which function faults are in force."""

    def inform_proxies(self) -> None:
        """Tell the proxies which network faults are in force."""


class FaultKind(msgspec.Struct, frozen=True, kw_only=True):
    """A kind with a `verb` gets a step, a command and a schema, all from its fields and its docstring.

    The `Cluster` method of that name takes the same fields. Each hook does nothing unless a kind overrides it.
    """

    verb: ClassVar[str]
    # The command's help for each field that has a default.
    help: ClassVar[Mapping[str, str]] = {}
    needs_proxy: ClassVar[bool] = False
    # Otherwise it belongs to the task's name, and holds for the next life too.
    ends_with_process: ClassVar[bool] = False
    # Whether the calls that it cuts wait for the undo, rather than fail.
    is_silent: ClassVar[bool] = False

    @classmethod
    def parse(cls, fields: Mapping[str, Any], tasks: Collection[TaskName], clients: Collection[TaskName]) -> Self:
        """From what a user gave. Only a network fault can name a client."""
        known = [*dict.fromkeys([*tasks, *clients])] if cls.needs_proxy else tasks
        given = dict(fields)
        for key, field in fields_of(cls).items():
            if field.type is TaskName:
                given[key] = known_task(given[key], known)
            elif field.type is TaskGroup:
                given[key] = known_group(given[key], known)
        fault: Self = fill(given, cls)
        return fault

    @classmethod
    def kinds(cls) -> list[type[FaultKind]]:
        """Those that have been imported, which are all that `Cluster` has a method for."""
        below = [kind for subclass in cls.__subclasses__() for kind in subclass.kinds()]
        return [cls, *below] if "verb" in vars(cls) else below

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        raise NotImplementedError

    # In the owner

    def check_config(self, in_process: bool) -> None:
        """Raises ConfigError if no such cluster can take the fault. A scenario asks before anything starts."""

    def check(self, means: Means) -> None:
        """Raises a ClusterError if the running cluster cannot take the fault now."""

    def enforce(self, means: Means, is_in_force: bool) -> None:
        """After the fault was injected or undone."""
        means.inform_proxies()

    # In proxies, and in clients that explain an error

    def cuts(self, caller: str | None, callee: str) -> bool:
        """Whether calls do not get through."""
        return False

    def on_message(self, source: str | None, target: str | None, size: int, memory: Memory) -> float:
        """For how many seconds to hold a request or an answer."""
        return 0

    def may_fail(self, callee: str, method: str) -> bool:
        """Whether `on_request` is to see such requests."""
        return False

    def on_request(self, method: str, memory: Memory) -> Refusal | None:
        """Fail a request before it reaches its task, or let it pass."""
        return None

    def names(self, callee: str, method: str) -> bool:
        """Whether the user asked for this very request, so that a client must not find a way around it."""
        return False


class TaskFault(FaultKind, frozen=True, kw_only=True):
    task: TaskName

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        return (self.task,)


class LinkFault(FaultKind, frozen=True, kw_only=True):
    help: ClassVar[Mapping[str, str]] = {"one_way": "Only from SOURCE to TARGET."}
    needs_proxy: ClassVar[bool] = True

    source: TaskGroup
    target: TaskGroup
    one_way: bool = False

    def __post_init__(self) -> None:
        if len(self.tasks) < 2:
            raise ConfigError(f"a link has two different ends; got only {self.source[0]}")

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        return tuple(dict.fromkeys(self.source + self.target))

    def covers(self, source: str | None, target: str | None) -> bool:
        forward = source in self.source and target in self.target
        backward = not self.one_way and source in self.target and target in self.source
        return source != target and (forward or backward)

    @property
    def link(self) -> str:
        return f"{','.join(self.source)} {'->' if self.one_way else '<->'} {','.join(self.target)}"

    def __str__(self) -> str:
        return f"{self.verb} {self.link}"
