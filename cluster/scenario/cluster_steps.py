"""Steps that change the cluster or break it. Each is also a command, and only calls the method of its name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from cluster.control.cluster import Cluster
from cluster.control.fault import Fault
from cluster.control.task import Task
from cluster.errors import Code, ConfigError, unknown
from cluster.scenario.step import Group, Name, Place, Step
from cluster.topology import faults
from cluster.topology.fields import ByteRate, Duration, Signal, signal_name
from cluster.topology.names import TaskName, known_group, known_task
from cluster.topology.state import KillOutcome

if TYPE_CHECKING:
    from cluster.scenario.stage import Stage


class ClusterStep(Step, frozen=True):
    def apply(self, cluster: Cluster) -> Any:
        fields = msgspec.structs.asdict(self)
        fields.pop("name", None)
        return getattr(cluster, self.verb())(**fields)

    def check(self, stage: Stage) -> None:
        if isinstance(task := getattr(self, "task", None), Place) and not self.needs_proxy:
            known_task(task, stage.roster.current)
        if name := getattr(self, "name", None):
            stage.faults[name] = []

    def run(self, stage: Stage) -> str | None:
        result = self.apply(stage.cluster)
        if isinstance(result, Fault):
            # Faults that share a name are undone together.
            stage.faults.setdefault(getattr(self, "name", None) or "", []).append(result)
        return self.describe(result)

    def describe(self, result: Any) -> str | None:
        return f"{result.name} at {result.address}" if isinstance(result, Task) else None


class Add(ClusterStep, frozen=True):
    """Start one more task in a job."""

    job: str

    def check(self, stage: Stage) -> None:
        stage.roster.add(self.job)


class Remove(ClusterStep, frozen=True):
    """Kill a task and take it out of the cluster."""

    task: Place

    def check(self, stage: Stage) -> None:
        stage.roster.current.remove(known_task(self.task, stage.roster.current))


class Replace(ClusterStep, frozen=True):
    """Kill a task and start it again on a new port."""

    task: Place


class Restart(ClusterStep, frozen=True):
    """Kill a task and start it again on the same port."""

    task: Place


class Kill(ClusterStep, frozen=True):
    """Kill a task, with SIGKILL or another signal."""

    task: Place
    signal: Signal = Signal(9)

    def describe(self, result: KillOutcome) -> str | None:
        if result is KillOutcome.SURVIVED:
            return f"{self.task} survived {signal_name(self.signal)}, and is still running"
        return f"{self.task} was already dead" if result is KillOutcome.ALREADY_DEAD else None


class Pause(ClusterStep, frozen=True):
    """Freeze a task's process."""

    task: Place
    name: Name | None = None

    def check(self, stage: Stage) -> None:
        super().check(stage)
        if stage.config.in_process:
            raise ConfigError(faults.CANNOT_PAUSE)


class Resume(ClusterStep, frozen=True):
    """Let a paused task run again."""

    task: Place


class FailGraphPass(ClusterStep, frozen=True):
    """Make a graph optimization pass in a task fail for functions that place a node there."""

    task: Place
    code: Code = Code.INTERNAL
    message: str = "injected failure"
    node: str | None = None
    name: Name | None = None


class FailKernel(FailGraphPass, frozen=True):
    """Make a task fail to build the kernels of functions that place a node there."""


class LinkStep(ClusterStep, frozen=True):
    shorthand: ClassVar[int] = 2
    needs_proxy: ClassVar[bool] = True

    source: Group
    target: Group

    def check(self, stage: Stage) -> None:
        super().check(stage)
        source, target = (known_group(end, stage.roster.known) for end in (self.source, self.target))
        faults.LinkFault(source, target, one_way=False)


class Partition(LinkStep, frozen=True):
    """Fail the calls between two tasks, jobs or groups."""

    one_way: bool = False
    name: Name | None = None


class Delay(LinkStep, frozen=True):
    """Hold each message between two tasks, jobs or groups."""

    seconds: Duration
    one_way: bool = False
    name: Name | None = None


class LimitBandwidth(LinkStep, frozen=True):
    """Limit the bytes a second between two tasks, jobs or groups."""

    bytes_per_second: ByteRate
    one_way: bool = False
    name: Name | None = None


class ResetConnections(LinkStep, frozen=True):
    """Break the connections between two tasks, jobs or groups, once."""


class FailRpc(ClusterStep, frozen=True):
    """Fail requests that a task serves: the next few, the nth, or all."""

    needs_proxy: ClassVar[bool] = True

    task: Place
    method: str | None = None
    code: Code = Code.UNAVAILABLE
    times: int | None = None
    nth: int | None = None
    name: Name | None = None

    def check(self, stage: Stage) -> None:
        super().check(stage)
        faults.RpcFailure.of(TaskName.parse(self.task), self.method, self.code, self.times, self.nth)


class Heal(ClusterStep, frozen=True):
    """Undo every network fault."""


class Undo(ClusterStep, frozen=True):
    """Undo every lasting fault."""

    name: Name | None = None

    def check(self, stage: Stage) -> None:
        if self.name and self.name not in stage.faults:
            raise ConfigError(unknown("fault", self.name, stage.faults))

    def run(self, stage: Stage) -> None:
        if not self.name:
            self.apply(stage.cluster)
        for fault in stage.faults.pop(self.name, ()) if self.name else ():
            fault.undo()


CLUSTER_STEPS: tuple[type[ClusterStep], ...] = (
    *(Add, Remove, Replace, Restart, Kill, Pause, Resume, FailGraphPass, FailKernel),
    *(Partition, Delay, LimitBandwidth, ResetConnections, FailRpc, Heal, Undo),
)
