"""A variable on some task."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from cluster.client.engines.dispatcher import Dispatcher
from cluster.client.operators import indexing
from cluster.client.operators.builder import Builder
from cluster.client.tensor import ArrayLike, Tensor, unwrap, unwrap_key
from cluster.client.values.node import Node, node_of
from cluster.errors import CallError
from cluster.native.dtypes import Array, DType, to_array
from cluster.native.ops import bind, encode_attr
from cluster.native.shapes import Spec
from cluster.topology.names import Device, TaskLike


def _in_place(function: np.ufunc) -> Callable[[Variable, Any], Variable]:
    def update(self: Variable, other: Any) -> Variable:
        with self._dispatcher.options:
            self.assign(self._fitted(self._apply(function, self, other)))
        return self

    return update


class Variable(ArrayLike):
    """A value on a task that can be changed. Its shape and type are fixed.

    It takes part in expressions as a tensor does. `+=` and its kin change it, and so does assigning to a slice:

        v = client.variable([1.0, 2.0], "ps:0")
        v += 1
        v[0] = 5
        assert (v * 2).numpy().tolist() == [10, 6]

    Without a shared name, it is freed when it is dropped. `handle` is its resource, for ops that take one.
    """

    def __init__(self, dispatcher: Dispatcher, handle: Node, spec: Spec) -> None:
        super().__init__(dispatcher, handle)
        self.handle = Tensor(dispatcher, handle)
        self._spec = spec
        self._read = bind("ReadVariableOp", (DType.resource,), ((b"dtype", encode_attr("type", spec.dtype)),))

    def _operand(self, wants_resource: bool) -> Node:
        return self._node if wants_resource else node_of(self.read())

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype.numpy

    def read(self, task: TaskLike | None = None, *, name: str | None = None) -> Tensor:
        """The current value, on the variable's task. For a packed variable, `task` picks the part."""
        device = None if task is None else Device.parse(task)
        (value,) = self._dispatcher.engine.apply(self._read, [self._node], device, name, known=(self._spec,))
        return Tensor(self._dispatcher, value)

    def numpy(self) -> Any:
        array = self._dispatcher.engine.apply_and_fetch(self._read, [self._node])
        return array if array.ndim else array[()]

    def assign(self, value: Any, task: TaskLike | None = None) -> None:
        """Give it another value. For a packed variable, `task` picks the part."""
        self._write("AssignVariableOp", value, task, {"validate_shape": True})

    def assign_add(self, value: Any, task: TaskLike | None = None) -> None:
        """Add a value of its own shape, in one step that no other write can come between."""
        self._write("AssignAddVariableOp", value, task)

    def assign_sub(self, value: Any, task: TaskLike | None = None) -> None:
        """Like `assign_add`, but subtracts."""
        self._write("AssignSubVariableOp", value, task)

    def _write(self, op_type: str, value: Any, task: object, attrs: dict[str, Any] | None = None) -> None:
        if not isinstance(value, Tensor | Variable):
            value = to_array(value, self._spec.dtype)[0]
        if not (isinstance(value, Tensor) and node_of(value).producer):
            check_fits(self._spec, value.shape)
        device, attrs = None if task is None else Device.parse(task), {"dtype": self._spec.dtype, **(attrs or {})}
        with self._dispatcher.options:
            self._dispatcher.op(op_type, (self._node, value), device, attrs)

    def _fitted(self, value: Any) -> Tensor | Array:
        """In the variable's own type. As in NumPy, a float does not silently become an integer."""
        if not isinstance(value, ArrayLike):
            return to_array(value, self._spec.dtype)[0]
        if not np.can_cast(value.dtype, self.dtype, "same_kind"):
            raise CallError(f"a value of type {value.dtype} does not fit a variable of type {self.dtype}")
        node = node_of(value)
        return Tensor(self._dispatcher, Builder(self._dispatcher, [node]).cast(node, self._spec.dtype))

    def _spread(self, value: Any) -> Tensor | Array:
        if (value := self._fitted(value)).shape == self.shape:
            return value
        op = Builder(self._dispatcher, [self._node])
        return Tensor(self._dispatcher, op("BroadcastTo", unwrap(value), np.array(self.shape, np.int64)))

    def __iadd__(self, other: Any) -> Self:  # type: ignore[override]
        with self._dispatcher.options:
            if self.dtype.kind in "bO":
                # AssignAdd has no kernel for these.
                self.assign(self._fitted(self + other))
            else:
                self.assign_add(self._spread(other))
        return self

    def __isub__(self, other: Any) -> Self:  # type: ignore[override]
        with self._dispatcher.options:
            self.assign_sub(self._spread(other))
        return self

    # Without these, Python would bind the name to a new tensor, and leave the variable as it was.
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.true_divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __ipow__, __imatmul__ = _in_place(np.power), _in_place(np.matmul)
    __iand__, __ior__, __ixor__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or), _in_place(np.bitwise_xor)
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)

    def __setitem__(self, key: Any, value: Any) -> None:
        with self._dispatcher.options:
            parts = unwrap_key(key)
            op = Builder(self._dispatcher, [self._node])
            indexing.assign(op, self._node, node_of(self), parts, unwrap(self._fitted(value)))

    def __repr__(self) -> str:
        return self._describe(self._spec.dtype.name)


def spec_of(held: Tensor | Variable) -> Spec:
    """Of the value, also for a variable."""
    return held._spec if isinstance(held, Variable) else node_of(held).spec


def check_fits(variable: Spec, shape: tuple[int | None, ...] | None) -> None:
    if shape is not None and None not in shape and variable.shape not in (None, shape):
        raise CallError(f"a value of shape {shape} does not fit a variable of shape {variable.shape}")
