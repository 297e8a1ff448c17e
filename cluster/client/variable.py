"""A variable on some task."""

from __future__ import annotations

from typing import Any

import numpy as np

from cluster.client.engines.dispatcher import Dispatcher
from cluster.client.tensor import Fetchable, Tensor
from cluster.client.values.node import Node, node_of
from cluster.errors import CallError
from cluster.native.dtypes import DType, to_array
from cluster.native.ops import bind, encode_attr
from cluster.native.shapes import Spec
from cluster.topology.names import Device, TaskName


class Variable(Fetchable):
    """Its shape and type are fixed. Without a shared name, it is freed when it is dropped.

    `handle` is its resource, for ops that take one.
    """

    def __init__(self, dispatcher: Dispatcher, handle: Node, spec: Spec) -> None:
        self.handle = Tensor(dispatcher, handle)
        self._dispatcher = dispatcher
        self._node = handle
        self._spec = spec
        self._read = bind("ReadVariableOp", (DType.resource,), ((b"dtype", encode_attr("type", spec.dtype)),))

    def _operand(self, wants_resource: bool) -> Node:
        return self._node if wants_resource else node_of(self.read())

    @property
    def task(self) -> TaskName | None:
        return self.handle.task

    @property
    def device(self) -> str:
        return self.handle.device

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype.numpy

    def read(self, task: object = None, *, name: str | None = None) -> Tensor:
        """The current value, on the variable's task. For a packed variable, `task` picks the part."""
        device = None if task is None else Device.parse(task)
        (value,) = self._dispatcher.engine.apply(self._read, [self._node], device, name, known=(self._spec,))
        return Tensor(self._dispatcher, value)

    def numpy(self) -> Any:
        array = self._dispatcher.engine.apply_and_fetch(self._read, [self._node])
        return array if array.ndim else array[()]

    def assign(self, value: Any, task: object = None) -> None:
        self._write("AssignVariableOp", value, task, {"validate_shape": True})

    def assign_add(self, value: Any, task: object = None) -> None:
        self._write("AssignAddVariableOp", value, task)

    def assign_sub(self, value: Any, task: object = None) -> None:
        self._write("AssignSubVariableOp", value, task)

    def _write(self, op_type: str, value: Any, task: object, attrs: dict[str, Any] | None = None) -> None:
        if not isinstance(value, Tensor | Variable):
            value = to_array(value, self._spec.dtype)[0]
        if not (isinstance(value, Tensor) and node_of(value).producer):
            check_fits(self._spec, value.shape)
        device, attrs = None if task is None else Device.parse(task), {"dtype": self._spec.dtype, **(attrs or {})}
        with self._dispatcher.options:
            self._dispatcher.op(op_type, (self._node, value), device, attrs)

    def __repr__(self) -> str:
        return f"<Variable {self._spec.dtype.name} {self.shape} on {self.task}>"


def spec_of(held: Tensor | Variable) -> Spec:
    """Of the value, also for a variable."""
    return held._spec if isinstance(held, Variable) else node_of(held).spec


def check_fits(variable: Spec, shape: tuple[int | None, ...] | None) -> None:
    if shape is not None and None not in shape and variable.shape not in (None, shape):
        raise CallError(f"a value of shape {shape} does not fit a variable of shape {variable.shape}")
