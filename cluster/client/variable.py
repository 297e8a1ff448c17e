"""A variable on some task."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cluster.client.tensor import Fetchable, Tensor
from cluster.errors import CallError
from cluster.native.dtypes import DType, to_array
from cluster.native.ops import bind, encode_attr
from cluster.native.shapes import Spec
from cluster.topology.names import Device, TaskName

if TYPE_CHECKING:
    from cluster.client.client import Client


class Variable(Fetchable):
    """Its shape and type are fixed. Without a shared name, it is freed when it is dropped."""

    def __init__(self, client: Client, handle: Tensor, spec: Spec) -> None:
        self.client = client
        self.handle = handle
        self.spec = spec
        self._read = bind("ReadVariableOp", (DType.resource,), ((b"dtype", encode_attr("type", spec.dtype)),))

    @property
    def task(self) -> TaskName | None:
        return self.handle.task

    @property
    def device(self) -> str:
        return self.handle.device

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype.numpy

    def read(self, task: object = None, *, name: str | None = None) -> Tensor:
        """The current value, on the variable's task. For a packed variable, `task` picks the part."""
        device = None if task is None else Device.parse(task)
        return self.client.engine.apply(self._read, [self.handle], device, name, known=(self.spec,))[0]

    def numpy(self) -> Any:
        array = self.client.engine.apply_and_fetch(self._read, [self.handle])
        return array if array.ndim else array[()]

    def assign(self, value: Any, task: object = None) -> None:
        self._write("AssignVariableOp", value, task, {"validate_shape": True})

    def assign_add(self, value: Any, task: object = None) -> None:
        self._write("AssignAddVariableOp", value, task)

    def assign_sub(self, value: Any, task: object = None) -> None:
        self._write("AssignSubVariableOp", value, task)

    def _write(self, op_type: str, value: Any, task: object, attrs: dict[str, Any] | None = None) -> None:
        if not isinstance(value, Tensor | Variable):
            value = to_array(value, self.spec.dtype)[0]
        if not (isinstance(value, Tensor) and value.producer):
            check_fits(self.spec, value.shape)
        self.client.op(op_type, self.handle, value, task=task, attrs={"dtype": self.spec.dtype, **(attrs or {})})

    def __repr__(self) -> str:
        return f"<Variable {self.spec.dtype.name} {self.shape} on {self.task}>"


def check_fits(variable: Spec, shape: tuple[int | None, ...] | None) -> None:
    if shape is not None and None not in shape and variable.shape not in (None, shape):
        raise CallError(f"a value of shape {shape} does not fit a variable of shape {variable.shape}")
