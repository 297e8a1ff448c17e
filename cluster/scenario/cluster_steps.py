"""Steps that change the cluster or break it. Each is also a command, and only calls the method of its name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, cast

import msgspec

from cluster.control.cluster import Cluster
from cluster.control.fault import Fault
from cluster.control.task import Task
from cluster.errors import ConfigError, unknown
from cluster.scenario.step import Group, Name, Place, Step
from cluster.topology.fault_kind import FaultKind, LinkFault
from cluster.topology.fields import Signal, fields_of, signal_name
from cluster.topology.names import TaskGroup, TaskName, known_group, known_task
from cluster.topology.state import KillOutcome

if TYPE_CHECKING:
    from cluster.scenario.stage import Stage


class ClusterStep(Step, frozen=True):
    # The command's help for each field that has a default.
    help: ClassVar[Mapping[str, str]] = {}

    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in msgspec.structs.asdict(self).items() if key != "name"}

    def apply(self, cluster: Cluster) -> Any:
        return getattr(cluster, self.verb())(**self.arguments())

    def check(self, stage: Stage) -> None:
        if isinstance(task := getattr(self, "task", None), Place):
            known_task(task, stage.roster.current)

    def run(self, stage: Stage) -> str | None:
        result = self.apply(stage.cluster)
        if isinstance(result, Fault):
            # Faults that share a name are undone together.
            stage.faults.setdefault(getattr(self, "name", None) or "", []).append(result)
            if stage.fault_seconds is not None:
                stage.after(stage.fault_seconds, result.undo)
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
    """Kill a task or a whole job, with SIGKILL or another signal."""

    help: ClassVar[Mapping[str, str]] = {"signal": "By name or number. Default: KILL."}

    task: Group
    signal: Signal = Signal(9)

    def check(self, stage: Stage) -> None:
        known_group(self.task, stage.roster.current)

    def describe(self, result: KillOutcome) -> str | None:
        tasks = ",".join(self.task)
        if result is KillOutcome.SURVIVED:
            return f"{tasks} survived {signal_name(self.signal)}, and is still running"
        return f"{tasks} was already dead" if result is KillOutcome.ALREADY_DEAD else None


class Preempt(ClusterStep, frozen=True):
    """Take a task or a job away as a scheduler does: SIGTERM, the grace, SIGKILL."""

    task: Group

    def check(self, stage: Stage) -> None:
        known_group(self.task, stage.roster.current)


class Resume(ClusterStep, frozen=True):
    """Let a paused task run again."""

    task: Place


class ResetConnections(ClusterStep, frozen=True):
    """Break the connections between two tasks, jobs or groups, once."""

    shorthand: ClassVar[int] = 2
    needs_proxy: ClassVar[bool] = True

    source: Group
    target: Group

    def check(self, stage: Stage) -> None:
        LinkFault.parse(self.arguments(), stage.roster.current, stage.roster.known)


class FaultStep(ClusterStep, frozen=True):
    """The step of a lasting fault, with the fault's fields and a `name` by which to undo it."""

    kind: ClassVar[type[FaultKind]]

    def check(self, stage: Stage) -> None:
        fault = self.kind.parse(self.arguments(), stage.roster.current, stage.roster.known)
        fault.check_config(stage.config.in_process)
        if name := getattr(self, "name", None):
            stage.faults[name] = []


def _step_of(kind: type[FaultKind]) -> type[ClusterStep]:
    as_typed = {TaskName: Place, TaskGroup: Group}
    required = [(key, as_typed.get(field.type, field.type)) for key, field in fields_of(kind).items() if field.required]
    optional = [(key, field.type, field.default) for key, field in fields_of(kind).items() if not field.required]
    # In a step that is written as a list, the name has its place right after `one_way`.
    optional.insert(1 if issubclass(kind, LinkFault) else len(optional), ("name", Name | None, None))
    namespace = {
        "__doc__": kind.__doc__,
        "kind": kind,
        "help": {key: text for base in reversed(kind.__mro__) for key, text in vars(base).get("help", {}).items()},
        "needs_proxy": kind.needs_proxy,
        "shorthand": 2 if issubclass(kind, LinkFault) else 1,
    }
    name = kind.verb.title().replace("_", "")
    step = msgspec.defstruct(name, [*required, *optional], bases=(FaultStep,), namespace=namespace, frozen=True)
    return cast(type[ClusterStep], step)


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
    *(Add, Remove, Replace, Restart, Kill, Preempt, Resume, ResetConnections, Heal, Undo),
    *sorted(map(_step_of, FaultKind.kinds()), key=lambda step: step.verb()),
)
