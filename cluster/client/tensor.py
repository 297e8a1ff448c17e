"""A tensor on some task."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cluster.client.calls.scheduler import Call
from cluster.client.transport.value import Value
from cluster.native.dtypes import Array, DType
from cluster.native.shapes import Shape, Spec
from cluster.topology.names import Device, TaskName

if TYPE_CHECKING:
    from cluster.client.client import Client
    from cluster.client.engines.eager import Eager


class Fetchable:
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

    __slots__ = ("_placement", "_source", "element_type", "engine", "index")

    def __init__(self, engine: Eager, dtype: DType, placement: Device | None, source: Call | Value, index: int = 0):
        self.engine = engine
        self.element_type = dtype
        self._placement = placement
        self._source = source
        self.index = index

    @property
    def client(self) -> Client:
        return self.engine.client

    @property
    def producer(self) -> Call | None:
        """The call that computes this tensor, until it has succeeded."""
        source = self._source
        if not isinstance(source, Call):
            return None
        if not source.is_done or source.error:
            return source
        # Letting go of the call lets go of its other outputs.
        self._source = source.result[self.index]
        return None

    @property
    def value(self) -> Value:
        source = self._source
        if isinstance(source, Call):
            source = self._source = self.engine.session.result(source)[self.index]
        assert isinstance(source, Value)
        return source

    @property
    def placement(self) -> Device | None:
        """Where it is, or will be, without waiting if that is known."""
        if not isinstance(self._source, Call):
            return self._source.device
        return self._placement if self._placement and self.producer else self.value.device

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """What a packed tensor is made of; for any other, the tensor itself."""
        return (self,)

    @property
    def spec(self) -> Spec:
        return Spec(self.element_type, self.value.shape)

    @property
    def task(self) -> TaskName | None:
        return (placement := self.placement) and placement.task

    @property
    def device(self) -> str:
        return self.value.device.path

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element_type.numpy

    def to(self, task: object) -> Tensor:
        """A copy on another task. The bytes go straight from one to the other."""
        return self.client.engine.copy(self, Device.parse(task))

    def numpy(self) -> Any:
        """The value: an array, or a NumPy scalar or bytes where the shape is empty."""
        array = self.engine.fetch(self)
        return array if array.ndim else array[()]

    def wait(self) -> Tensor:
        """Wait until the tensor is computed, and raise the error if that failed."""
        _ = self.value
        return self

    def cancel(self) -> None:
        """Cancel the asynchronous call that computes this tensor, if it has not finished."""
        if call := self.producer:
            self.engine.session.cancel(call)

    def __dlpack__(self, **options: Any) -> Any:
        return np.asarray(self).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def __repr__(self) -> str:
        if call := self.producer:
            return f"<Tensor {self.element_type.name} from {call.what}: {'failed' if call.error else 'pending'}>"
        return f"<Tensor {self.element_type.name} {self.shape} on {self.task}>"


class PackedTensor(Tensor):
    """One tensor from each of several tasks, passed to a function as one. Each op there gets its own task's."""

    __slots__ = ("_parts",)

    def __init__(self, engine: Eager, packed: Value, parts: tuple[Tensor, ...]) -> None:
        super().__init__(engine, packed.dtype, packed.device, packed)
        self._parts = parts

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self._parts
