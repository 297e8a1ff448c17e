"""Lasting faults, as data. The host, the proxy and the client each act on the kinds that concern them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from cluster.errors import Code, ConfigError, unknown
from cluster.topology.names import TaskName

CANNOT_PAUSE = "an in-process task cannot be paused: its server is threads of this very process"
# If one of these fails during an update, TensorFlow takes the task for a new one and drops its variables.
MEMBERSHIP_METHODS = ("GetStatus", "CreateContext", "UpdateContext", "KeepAlive", "CloseContext")
RPC_METHODS = (
    *MEMBERSHIP_METHODS,
    *("Enqueue", "StreamingEnqueue", "RunComponentFunction", "WaitQueueDone", "RecvTensor", "RecvBuf"),
    *("CompleteGroup", "CompleteInstance", "GetStepSequence", "MarkRecvFinished"),
    *("CreateWorkerSession", "DeleteWorkerSession", "RegisterGraph", "DeregisterGraph", "RunGraph"),
    *("CleanupGraph", "CleanupAll", "CreateSession", "ExtendSession", "RunStep", "CloseSession", "ListDevices"),
    *("RegisterTask", "Heartbeat", "Barrier", "WaitForAllTasks", "ShutdownTask", "InsertKeyValue", "GetKeyValue"),
)


def _rpc_method(text: str) -> str:
    """Accepts any letter case, and a full `/service/Method` path."""
    for method in RPC_METHODS:
        if method.lower() == text.strip().rpartition("/")[2].lower():
            return method
    raise ConfigError(unknown("RPC method", text, RPC_METHODS), "method")


@dataclass(frozen=True)
class TaskFault:
    task: TaskName

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        return (self.task,)


@dataclass(frozen=True)
class Pause(TaskFault):
    def __str__(self) -> str:
        return f"pause {self.task}"


@dataclass(frozen=True)
class FunctionFailure(TaskFault):
    """Fails a function that places a node, or the node named, on the task."""

    code: Code
    message: str
    node: str | None
    stage: ClassVar[str]

    @property
    def mark(self) -> str:
        """Opens the bracket that follows the message in the error."""
        return f"[{self.stage} on {self.task}"

    def _describe(self, verb: str) -> str:
        return f"{verb} on {self.task} with {self.code}" + (f" at the node {self.node}" if self.node else "")


@dataclass(frozen=True)
class GraphPassFailure(FunctionFailure):
    stage = "graph pass"

    def __str__(self) -> str:
        return self._describe("fail_graph_pass")


@dataclass(frozen=True)
class KernelFailure(FunctionFailure):
    stage = "kernel construction"

    def __str__(self) -> str:
        return self._describe("fail_kernel")


@dataclass(frozen=True)
class RpcFailure(TaskFault):
    """Fails `times` requests (None for all) that the task serves, starting with the `nth`."""

    method: str | None
    code: Code
    times: int | None
    nth: int

    @classmethod
    def of(cls, task: TaskName, method: str | None, code: object, times: int | None, nth: int | None) -> RpcFailure:
        """`nth` alone fails that one request."""
        for name, count in (("times", times), ("nth", nth)):
            if count is not None and not (isinstance(count, int) and count >= 1):
                raise ConfigError(f"{name} is a whole number, at least 1; got {count!r}", name)
        method = None if method is None else _rpc_method(method)
        return cls(task, method, Code.parse(code), times or (nth and 1), nth or 1)

    def matches(self, method: str) -> bool:
        if self.method is None:
            return method not in MEMBERSHIP_METHODS
        # Ops travel by either of the two, depending on the caller's executor.
        return self.method.removeprefix("Streaming") == method.removeprefix("Streaming")

    def __str__(self) -> str:
        return f"fail_rpc {self.method or 'calls'} on {self.task} with {self.code}"


@dataclass(frozen=True)
class LinkFault:
    sources: tuple[TaskName, ...]
    targets: tuple[TaskName, ...]
    one_way: bool

    def __post_init__(self) -> None:
        if len(self.tasks) < 2:
            raise ConfigError(f"a link has two different ends; got only {self.sources[0]}")

    @property
    def tasks(self) -> tuple[TaskName, ...]:
        return tuple(dict.fromkeys(self.sources + self.targets))

    def covers(self, source: str | None, target: str | None) -> bool:
        forward = source in self.sources and target in self.targets
        backward = not self.one_way and source in self.targets and target in self.sources
        return source != target and (forward or backward)

    @property
    def link(self) -> str:
        return f"{','.join(self.sources)} {'->' if self.one_way else '<->'} {','.join(self.targets)}"


@dataclass(frozen=True)
class Partition(LinkFault):
    def __str__(self) -> str:
        return f"partition {self.link}"


@dataclass(frozen=True)
class Delay(LinkFault):
    seconds: float

    def __str__(self) -> str:
        return f"delay {self.link} by {self.seconds:g} s"


@dataclass(frozen=True)
class BandwidthLimit(LinkFault):
    bytes_per_second: float

    def __str__(self) -> str:
        return f"limit_bandwidth {self.link} to {self.bytes_per_second:,.0f} B/s"


AnyFault = TaskFault | LinkFault
NetworkFault = LinkFault | RpcFailure
