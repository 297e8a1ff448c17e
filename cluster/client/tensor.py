"""A tensor on some task."""

from __future__ import annotations

from typing import Any

import numpy as np

from cluster.client.engines.dispatcher import Dispatcher
from cluster.client.engines.engine import no_value
from cluster.client.values.node import Cover, Node, Result
from cluster.native.dtypes import Array
from cluster.native.shapes import Shape
from cluster.topology.names import Device, TaskName


class Fetchable(Cover):
    """Where Python wants a value, as in `if` or `==`, it is fetched rather than silently compared by identity."""

    __slots__ = ()
    __hash__ = object.__hash__

    def numpy(self) -> Any:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __eq__(self, other: object) -> Any:
        return self.numpy() == (other.numpy() if isinstance(other, Fetchable) else other)

    def __ne__(self, other: object) -> Any:
        return np.logical_not(self == other)


class Tensor(Fetchable):
    """Frees its memory on the task when it is dropped. An asynchronous one may not be computed yet."""

    __slots__ = ("_dispatcher", "_node")

    def __init__(self, dispatcher: Dispatcher, node: Node) -> None:
        self._dispatcher = dispatcher
        self._node = node

    def _operand(self, wants_resource: bool) -> Node:
        return self._node

    @property
    def task(self) -> TaskName | None:
        """Where it is or will be, such as "worker:0". None inside a function, for a node that was given no task."""
        return self._node.task

    @property
    def device(self) -> str:
        """TensorFlow's full name for its device."""
        node = self._node
        placement = node.value.device if isinstance(node, Result) else node.placement
        return placement.path if placement else ""

    @property
    def shape(self) -> Shape:
        return self._node.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.element_type.numpy

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """What a packed tensor is made of; for any other, the tensor itself."""
        return tuple(Tensor(self._dispatcher, part) for part in self._node.parts) if self._node.is_packed else (self,)

    def to(self, task: object) -> Tensor:
        """A copy on another task. The bytes go straight from one to the other."""
        return Tensor(self._dispatcher, self._dispatcher.engine.copy(self._node, Device.parse(task)))

    def numpy(self) -> Any:
        """The value: an array, or a NumPy scalar or bytes where the shape is empty."""
        array = self._dispatcher.base.fetch(self._node)
        return array if array.ndim else array[()]

    def wait(self) -> Tensor:
        """Wait until the tensor is computed, and raise the error if that failed."""
        if not isinstance(self._node, Result):
            no_value()
        _ = self._node.value
        return self

    def cancel(self) -> None:
        """Cancel the asynchronous call that computes this tensor, if it has not finished."""
        if isinstance(self._node, Result) and (call := self._node.producer):
            self._node.session.cancel(call)

    def __dlpack__(self, **options: Any) -> Any:
        return np.asarray(self).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def __repr__(self) -> str:
        type_name = self._node.element_type.name
        if call := self._node.producer:
            return f"<Tensor {type_name} from {call.what}: {'failed' if call.error else 'pending'}>"
        return f"<Tensor {type_name} {self.shape} on {self.task}>"
