"""Steps that make, change and check tensors and variables."""

from typing import Any, ClassVar

import numpy as np

from cluster.client import tensor, variable
from cluster.client.function import Function
from cluster.client.parallel import ParallelTensor
from cluster.client.values.node import node_of
from cluster.errors import ConfigError, within
from cluster.native.dtypes import Array, DType
from cluster.native.ops import op_def
from cluster.scenario.stage import Stage
from cluster.scenario.step import Group, MismatchError, Name, Place, Step
from cluster.scenario.values import Data, OpType, operands, show
from cluster.topology.names import Device

_VALUE = ((tensor.Tensor, variable.Variable), "a tensor or a variable")
_PARALLEL = (ParallelTensor, "a parallel tensor")
_ROUNDING_STEPS = 4


class ValueStep(Step, frozen=True):
    """Checked by running it on a client that only works out types and shapes."""

    shorthand: ClassVar[int] = 0
    needs_client: ClassVar[bool] = True
    keeps_own_time: ClassVar[bool] = True

    def check(self, stage: Stage) -> None:
        self.run(stage)


def _field(stage: Stage, key: str, name: str, kind: Any, description: str) -> Any:
    with within(key):
        return stage.get(name, kind, description)


def _value_or_source(stage: Stage, value: Data | None, source: str | None, dtype: DType | None) -> Any:
    if value and source:
        raise ConfigError("give either value or source, not both", "source")
    if source:
        return _field(stage, "source", source, *_VALUE)
    with within("value"):
        return value and value.array(dtype)


class Tensor(ValueStep, frozen=True):
    """Put a value on a task."""

    name: Name
    value: Data
    task: Place | None = None
    dtype: DType | None = None

    def run(self, stage: Stage) -> None:
        value = _value_or_source(stage, self.value, None, self.dtype)
        stage.values[self.name] = stage.client.tensor(value, self.task, self.dtype)


class Variable(ValueStep, frozen=True):
    """Make a variable on a task, or open a shared one."""

    name: Name
    value: Data | None = None
    source: Name | None = None
    task: Place | None = None
    dtype: DType | None = None
    shared_name: str | None = None

    def run(self, stage: Stage) -> None:
        value = _value_or_source(stage, self.value, self.source, self.dtype)
        if value is None and not self.shared_name:
            raise ConfigError("the key 'value' is missing")
        stage.values[self.name] = stage.client.variable(value, self.task, self.dtype, self.shared_name)


class Assign(ValueStep, frozen=True):
    """Set the variable `name` to a value, or to the tensor `source`."""

    name: Name
    value: Data | None = None
    source: Name | None = None

    def run(self, stage: Stage) -> None:
        target = _field(stage, "name", self.name, variable.Variable, "a variable")
        if (value := _value_or_source(stage, self.value, self.source, variable.spec_of(target).dtype)) is None:
            raise ConfigError("the key 'value' is missing")
        getattr(target, self.verb())(value)


class AssignAdd(Assign, frozen=True):
    """Add to a variable."""


class AssignSub(Assign, frozen=True):
    """Subtract from a variable."""


class Read(ValueStep, frozen=True):
    """Show the value of `name`. With `source`, read that variable into the tensor `name` instead."""

    shorthand: ClassVar[int] = 1

    name: Name
    source: Name | None = None
    task: Place | None = None

    def check(self, stage: Stage) -> None:
        self.run(stage) if self.source else stage.get(self.name, *_VALUE)

    def run(self, stage: Stage) -> str | None:
        if not self.source:
            return show(stage.get(self.name, *_VALUE).numpy())
        source = _field(stage, "source", self.source, variable.Variable, "a variable")
        stage.values[self.name] = source.read(self.task, name=stage.node_name(self.name))
        return None


class Op(ValueStep, frozen=True):
    """Run any TensorFlow op. With a parallel tensor among its inputs, it runs on each of that tensor's tasks."""

    type: OpType
    name: list[Name] = []
    inputs: list[Any] = []
    task: Place | None = None
    attrs: dict[str, Any] = {}

    def run(self, stage: Stage) -> None:
        with within("inputs"):
            inputs = operands(stage, self.inputs)
        attrs = self._attrs(stage)
        if parallel := next((item for item in inputs if isinstance(item, ParallelTensor)), None):
            result = parallel.device.op(self.type, *inputs, attrs=attrs)
        else:
            node = stage.node_name(self.name[0]) if self.name else None
            result = stage.client.op(self.type, *inputs, task=self.task, attrs=attrs, name=node)
        stage.put(self.name, result)

    def _attrs(self, stage: Stage) -> dict[str, Any]:
        attrs = dict(self.attrs)
        for attr in op_def(self.type).attr if attrs else ():
            with within("attrs", attr.name):
                if attr.name in attrs and attr.type == "tensor":
                    attrs[attr.name] = Data.parse(attrs[attr.name]).array(DType.parse(attrs.get("dtype", "float32")))
                elif attr.name in attrs and attr.type == "func":
                    attrs[attr.name] = stage.get(str(attrs[attr.name]), Function, "a function")
        return attrs


class Copy(ValueStep, frozen=True):
    """Copy a tensor, or a variable's value, to a task."""

    name: Name
    source: Name
    task: Place

    def run(self, stage: Stage) -> None:
        stage.values[self.name] = stage.client.tensor(_field(stage, "source", self.source, *_VALUE), self.task)


class Dlpack(Copy, frozen=True):
    """Copy a tensor by exporting it through DLPack and importing it again."""

    def check(self, stage: Stage) -> None:
        super().run(stage)

    def run(self, stage: Stage) -> None:
        exported = np.from_dlpack(stage.client.tensor(stage.get(self.source)))
        stage.values[self.name] = stage.client.tensor(exported, self.task)


class Pack(ValueStep, frozen=True):
    """Make one handle of a tensor, or a variable, on each of several tasks."""

    name: Name
    inputs: list[Name]

    def run(self, stage: Stage) -> None:
        stage.values[self.name] = stage.client.pack([_field(stage, "inputs", name, *_VALUE) for name in self.inputs])


class Parallel(ValueStep, frozen=True):
    """Make a parallel tensor, with one of `inputs` on each of `tasks`."""

    name: Name
    tasks: Group
    inputs: list[Any]

    def run(self, stage: Stage) -> None:
        with within("inputs"):
            stage.values[self.name] = stage.client.parallel(self.tasks).pack(operands(stage, self.inputs))


class AllReduce(ValueStep, frozen=True):
    """Give every part of a parallel tensor the sum, mean, product, min or max of all parts."""

    name: Name
    source: Name
    reduction: str = "sum"

    def run(self, stage: Stage) -> None:
        source = _field(stage, "source", self.source, *_PARALLEL)
        stage.values[self.name] = source.device.all_reduce(source, self.reduction.lower())


class Unpack(ValueStep, frozen=True):
    """Name the parts of a parallel tensor."""

    name: list[Name]
    source: Name

    def run(self, stage: Stage) -> None:
        source = _field(stage, "source", self.source, *_PARALLEL)
        stage.put(self.name, source.device.unpack(source))


class Expect(ValueStep, frozen=True):
    """Check a tensor or a variable. Floats may differ by a few roundings, or by the absolute `tolerance`."""

    name: Name
    value: Data | None = None
    one_of: list[Data] = []
    task: Place | None = None
    shape: list[int] | None = None
    dtype: DType | None = None
    tolerance: float | None = None

    def check(self, stage: Stage) -> None:
        _field(stage, "name", self.name, *_VALUE)
        if not (self.value or self.one_of or self.task or self.dtype or self.shape is not None):
            raise ConfigError("nothing is expected: give a value, task, shape or dtype")
        if self.tolerance is not None and not 0 <= self.tolerance < np.inf:
            raise ConfigError(f"a tolerance is a finite number, at least 0; got {self.tolerance}", "tolerance")

    def run(self, stage: Stage) -> str | None:
        actual = stage.client.tensor(stage.get(self.name))
        dtype = node_of(actual).element_type
        # Even a task or a shape is only believed of a value that is still there.
        values = [self.value] if self.value else self.one_of
        array = np.asarray(actual.numpy(), dtype.numpy) if values else stage.client.op("Shape", actual).numpy()
        if self.task and not actual.device.startswith(_path_prefix(self.task)):
            raise MismatchError(f"the task of {self.name}", self.task, actual.task)
        if self.dtype and self.dtype is not dtype:
            raise MismatchError(f"the dtype of {self.name}", self.dtype.name, dtype.name)
        if self.shape is not None and tuple(self.shape) != actual.shape:
            raise MismatchError(f"the shape of {self.name}", self.shape, list(actual.shape or ()))
        differences = [self._difference(value, array, dtype) for value in values]
        if values and None not in differences:
            wanted = " or ".join(show(_wanted(value, dtype)[0]) for value in values)
            raise MismatchError(f"the value of {self.name}{differences[0]}", wanted, show(array))
        return show(array) if self.one_of else None

    def _difference(self, value: Data, got: Array, dtype: DType) -> str | None:
        """None if they match, else a remark on where they differ."""
        wanted, fits = _wanted(value, dtype)
        if wanted.shape != got.shape:
            return f" (shape {list(got.shape)}, not {list(wanted.shape)})"
        if not fits and (self.tolerance is None or wanted.dtype == object):
            return f" (a {dtype.name})"
        if self.tolerance is not None and dtype is not DType.string:
            same = _close(wanted, got, 0, self.tolerance)
        elif "float" in dtype.name or "complex" in dtype.name:
            same = _close(wanted, got, _ROUNDING_STEPS * dtype.epsilon, 0)
        else:
            same = np.asarray(wanted == got)
        if same.all():
            return None
        first = tuple(np.argwhere(~same)[0].tolist()) if got.size > 8 else None
        return f" (at {list(first)}: {got[first]}, not {wanted[first]})" if first else ""


def _wanted(value: Data, dtype: DType) -> tuple[Array, bool]:
    """The value in the tensor's type if it fits, else as it was written."""
    try:
        return value.array(dtype), True
    except ConfigError:
        try:
            return value.array(), False
        except ConfigError:
            return value.array(DType.string), False


def _close(wanted: Array, got: Array, relative: float, absolute: float) -> Array:
    if wanted.dtype.kind in "iu" and got.dtype.kind in "iu":
        # As Python integers, which neither wrap nor round.
        return np.asarray(abs(wanted.astype(object) - got.astype(object)) <= absolute)
    return np.asarray(np.isclose(got.astype(complex), wanted.astype(complex), relative, absolute, equal_nan=True))


def _path_prefix(place: str) -> str:
    device = Device.parse(place)
    return device.path if "/" in place else f"{device.task.path}/"


VALUE_STEPS: tuple[type[Step], ...] = (
    *(Tensor, Variable, Assign, AssignAdd, AssignSub, Read, Op, Copy, Expect),
    *(Dlpack, Pack, Parallel, AllReduce, Unpack),
)
