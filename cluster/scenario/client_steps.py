"""Steps for functions, and for clients."""

from typing import Any, ClassVar

import msgspec

from cluster.client import function, tensor
from cluster.client.op_info import op_info
from cluster.errors import FROM_ROOT, CallError, ConfigError, unknown, within
from cluster.scenario.stage import Stage
from cluster.scenario.step import Group, MismatchError, Name, Place, Step, check_places, parse_verb
from cluster.scenario.value_steps import Assign, AssignAdd, AssignSub, Copy, Op, Read, Tensor, ValueStep
from cluster.scenario.values import OpType, operands
from cluster.topology.config import ClusterConfig
from cluster.topology.fields import scalar
from cluster.topology.names import TaskName, known_group

_FUNCTION = (function.Function, "a function")


class Call(ValueStep, frozen=True):
    """Call a function, from the client or from `task`."""

    function: Name
    name: list[Name] = []
    inputs: list[Any] = []
    task: Place | None = None

    def run(self, stage: Stage) -> None:
        with within("function"):
            callee = stage.get(self.function, *_FUNCTION)
        with within("inputs"):
            inputs = operands(stage, self.inputs)
        stage.put(self.name, (callee.on(self.task) if self.task else callee)(*inputs))


class BodyStep:
    """One of the steps that a function can hold."""

    kinds: ClassVar[tuple[type[Step], ...]] = (Op, Read, Tensor, Copy, Assign, AssignAdd, AssignSub, Call)

    @classmethod
    def parse(cls, value: object) -> Step:
        return parse_verb(value, {kind.verb(): kind for kind in cls.kinds})


class Function(ValueStep, frozen=True):
    """Define a function as steps, or load it from a FunctionDef `file`. Its steps see earlier names too."""

    name: Name
    inputs: list[Name] = []
    steps: list[BodyStep] = []
    outputs: list[Name] = []
    attributes: dict[str, str] = {}
    file: str | None = None

    def check(self, stage: Stage) -> None:
        if bool(self.file) == bool(self.steps or self.outputs):
            raise ConfigError("a function has either steps or a file")
        for index, step in self._body():
            with within("steps", index, step.verb()):
                check_places(step, stage.roster.known)
        self.run(stage)

    def _body(self) -> list[tuple[int, Step]]:
        return [(index, step) for index, step in enumerate(self.steps) if isinstance(step, Step)]

    def run(self, stage: Stage) -> None:
        if self.file:
            with within("file"):
                stage.values[self.name] = stage.client.load_function(stage.path(self.file))
            return
        client, visible, here = stage.client, stage.values, stage.position
        captured = {name: visible[name] for name in self._names_used() if name in visible}

        def body(*arguments: Any) -> list[Any]:
            if len(arguments) != len(self.inputs):
                raise CallError(f"{self.name} takes {len(self.inputs)} inputs; got {len(arguments)}")
            given = [item if isinstance(item, tensor.ArrayLike) else client.tensor(item) for item in arguments]
            inner = stage.scope(captured | dict(zip(self.inputs, given, strict=True)))
            # An error here is reported at the definition, although it shows only at a call.
            with within(FROM_ROOT, *here, "function"):
                for index, step in self._body():
                    with within("steps", index, step.verb()):
                        step.run(inner)
                with within("outputs"):
                    return [inner.get(name) for name in self.outputs]

        body.__name__ = self.name
        stage.values[self.name] = client.function(body, {key: scalar(text) for key, text in self.attributes.items()})

    def _names_used(self) -> set[str]:
        found: set[str] = set(self.outputs)
        waiting: list[Any] = [value for _, step in self._body() for value in msgspec.structs.astuple(step)]
        while waiting:
            value = waiting.pop()
            if isinstance(value, str):
                found.add(value)
            elif isinstance(value, list | dict):
                waiting += value.values() if isinstance(value, dict) else value
        return found


class RemoveFunction(ValueStep, frozen=True):
    """Take a function off the client and its tasks."""

    shorthand: ClassVar[int] = 1

    name: Name

    def run(self, stage: Stage) -> None:
        stage.get(self.name, *_FUNCTION).remove()


class Functions(ValueStep, frozen=True):
    """Show the client's functions with their attributes, or check that they are `names`."""

    shorthand: ClassVar[int] = 1

    names: list[str] | None = None

    def check(self, stage: Stage) -> None:
        pass

    def run(self, stage: Stage) -> str:
        functions = sorted(stage.client.functions, key=lambda known: known.name)
        if self.names is not None and sorted(self.names) != (names := [known.name for known in functions]):
            raise MismatchError("the list of functions", sorted(self.names), names)
        return ", ".join(f"{known.name} {known.attributes or ''}".strip() for known in functions)


class Cancel(ValueStep, frozen=True):
    """Cancel the call that computes `name`, or every call in flight."""

    shorthand: ClassVar[int] = 1

    name: Name | None = None

    def check(self, stage: Stage) -> None:
        if self.name:
            stage.get(self.name, tensor.Tensor, "a tensor")

    def run(self, stage: Stage) -> None:
        (stage.get(self.name) if self.name else stage.client).cancel()


class OpInfo(Step, frozen=True):
    """Show an op's attributes, and check whether it is `stateful`."""

    type: OpType
    stateful: bool | None = None

    def run(self, stage: Stage) -> str:
        info = op_info(self.type)
        if self.stateful not in (None, info.stateful):
            raise MismatchError(f"whether {self.type} is stateful", self.stateful, info.stateful)
        return ", ".join(f"{name}: {kind}" for name, kind in info.attributes.items())


class IsAlive(ValueStep, frozen=True):
    """Check whether a task answers the client."""

    shorthand: ClassVar[int] = 1

    task: Place
    expect: bool = True

    def check(self, stage: Stage) -> None:
        pass

    def run(self, stage: Stage) -> None:
        if (alive := stage.client.is_alive(self.task)) != self.expect:
            raise MismatchError(f"whether {self.task} is alive", self.expect, alive)


class Connect(ValueStep, frozen=True):
    """Connect another client, which later steps use."""

    keeps_own_time: ClassVar[bool] = False
    shorthand: ClassVar[int] = 1

    name: str | None = None
    tasks: Group | None = None
    explicit_placement: bool = False
    device_filters: dict[str, Group] = {}

    def check(self, stage: Stage) -> None:
        for who, visible in self.device_filters.items():
            with within("device_filters", who):
                known_group([who, *visible], stage.roster.current)
        self.run(stage)

    def run(self, stage: Stage) -> str:
        options = {"explicit_placement": self.explicit_placement, "device_filters": self.device_filters}
        return stage.connect(name=self.name, tasks=self.tasks, **options).name


class Use(ValueStep, frozen=True):
    """Have later steps use an earlier client."""

    shorthand: ClassVar[int] = 1

    client: str

    def run(self, stage: Stage) -> None:
        if (name := TaskName.parse(self.client)) not in stage.clients:
            raise ConfigError(unknown("client", name, stage.clients))
        stage.current_client = stage.clients[name]


class Close(ValueStep, frozen=True):
    """Close the client in use."""

    def check(self, stage: Stage) -> None:
        stage.roster.dismiss(stage.client.name)

    def run(self, stage: Stage) -> None:
        stage.client.close()


class Switch(ValueStep, frozen=True):
    """Start another cluster, run like the first, and move the client to it. Later steps act on that one."""

    keeps_own_time: ClassVar[bool] = False

    jobs: dict[str, Any]

    def _config(self, stage: Stage) -> ClusterConfig:
        jobs = ClusterConfig.parse({"jobs": self.jobs}).jobs
        return ClusterConfig(
            jobs, stage.config.in_process, stage.config.network, stage.config.hosts, stage.config.slurm
        )

    def check(self, stage: Stage) -> None:
        stage.config = self._config(stage)
        stage.config.check_runnable()
        stage.roster = stage.roster.switched_to(stage.config.addresses)
        stage.roster.admit(stage.wanted_names[stage.client.name])

    def run(self, stage: Stage) -> None:
        stage.cluster = stage.cleanup.enter_context(stage.new_cluster(self._config(stage)))
        stage.client.switch(stage.cluster)


CLIENT_STEPS: tuple[type[Step], ...] = (
    *(Function, Call, RemoveFunction, Functions, Cancel, OpInfo),
    *(IsAlive, Connect, Use, Close, Switch),
)
