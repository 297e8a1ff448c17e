"""What the owner of a cluster asks of a place where tasks live. Arguments are plain data, so they can travel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from cluster import rpc
from cluster.faults.function_failure import FunctionFailure
from cluster.hosts.shell import Shell
from cluster.hosts.work.kind import Preload, Work
from cluster.network.plan import RelayKind
from cluster.topology.fields import signal_name
from cluster.topology.names import TaskName

if TYPE_CHECKING:
    from cluster.hosts.stacks import Snapshot

START_SECONDS = 120.0


class Loading(NamedTuple):
    """What a fork server loads, and under which variables. Without a `shell`, it inherits those of its host."""

    preload: Preload
    job_env: Mapping[str, str] = {}
    launch_env: Mapping[str, str] = {}
    shell: Shell | None = None


@dataclass(frozen=True)
class TaskSpec:
    """All that a host needs to start one life of a task. `tf_config` and `variables` are for a program."""

    name: TaskName
    life: int
    port: int
    work: Work
    loading: Loading
    tf_config: Mapping[str, Any] | None
    variables: Mapping[str, str]
    grace: float
    threads: int | None
    gpus: tuple[str, ...]
    shares_gpus: bool
    directory: str
    stdout: str
    stderr: str


class Notice(NamedTuple):
    """Something that happened to one life of a task.

    loaded (from a fork server, for no life): a file and its time. spawned: its pid. paused, resumed: nothing.
    exited: the exit status, negative for a signal. lost: why.
    From programs: failing (the traceback), returned (a function's pickled value), preempted (its host got SIGTERM).
    After `warn`: saving (whether a process that handles SIGTERM is still there), unhandled (another signal's number).
    """

    life: int
    kind: Literal[
        "loaded",
        "spawned",
        "paused",
        "resumed",
        "exited",
        "lost",
        "failing",
        "returned",
        "preempted",
        "saving",
        "unhandled",
    ]
    value: Any = None


class Activity(NamedTuple):
    """Of a program and all that it started. `joins` is true if any of them waits in a server's `join`."""

    only_joins: bool = False
    joins: bool = False
    has_server: bool = False
    cpu_seconds: float = 0
    bytes_moved: int = 0
    # Of main threads.
    wakeups: int = 0


type Notify = Callable[[Notice], None]


class Host(Protocol):
    def prepare(self, loading: Loading) -> None:
        """Begin loading what such a task will need, without waiting."""

    def reserve(self, port: int, exposed: bool) -> int: ...

    def release(self, port: int) -> None: ...

    def start(self, spec: TaskSpec) -> None:
        """Returns at once; notices follow."""

    def await_ready(self, life: int) -> None:
        """Wait until a server answers, or raise StartError with the cause."""

    def signal(self, life: int, number: int) -> None: ...

    def warn(self, life: int, number: int) -> None:
        """Send SIGTERM, SIGUSR1 or SIGUSR2 to those of a program's processes that handle it."""

    def activity(self, life: int) -> Activity: ...

    def memory(self, life: int) -> int | None:
        """In bytes, with all that the task has started."""

    def snapshot(self, life: int) -> Snapshot | None: ...

    def type_into_debugger(self, life: int, token: str, line: str) -> bool:
        """False if that debugger is gone."""

    def gpus(self) -> list[str]:
        """For each GPU that tasks may use, a text with all its names."""

    def unreachable(self, addresses: Sequence[str]) -> dict[str, str]:
        """Why each of these that takes no TCP connection from this host does not."""

    def takes_early_calls(self) -> bool:
        """Whether a reserved port takes connections before its server has started."""

    def arm(self, life: int, faults: Mapping[int, FunctionFailure], wait: bool) -> None:
        """Without `wait`, as for a paused task, the faults take effect when it next runs."""

    def graph_pass_obstacle(self) -> str | None:
        """Why the graph pass cannot be used here, if it cannot."""

    def ask_relay(self, kind: RelayKind, request: rpc.Request) -> Any:
        """Pass a request of `RelayControl` to this host's proxy or tunnel, which starts on first use."""

    def close(self) -> None:
        """Kill and reap every task, then free every port."""


def describe_exit(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was killed by {signal_name(-status)}"
