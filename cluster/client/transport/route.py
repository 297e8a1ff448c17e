"""The two ways in which a request reaches a device, and the one place that chooses between them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from cluster.client.transport.connection import Connection
from cluster.client.transport.courier import Batch, Courier
from cluster.client.transport.value import Value
from cluster.native.context import Cancellation, Context
from cluster.native.dtypes import OPAQUE, Array, DType
from cluster.native.handles import ArrayHandle, Handle
from cluster.native.ops import BoundOp, bind
from cluster.native.shapes import Shape, foresee
from cluster.topology.names import Device, TaskName
from cluster.topology.state import ClusterState

# Up to here a value rides in a request or its answer. A larger one is pulled, which costs an RPC and saves copies.
INLINE_BYTES = 256 * 2**10
_INLINE_STRINGS, _INLINE_TEXT_BYTES = 2**10, 2**17
type Shapes = tuple[Shape, ...]


class Route(Protocol):
    def encloses(self, handle: Handle) -> bool:
        """Whether a value in this process can be an op's input as it is, with no upload."""

    def execute(
        self,
        op: BoundOp,
        inputs: Sequence[Handle],
        shapes: Shapes | None = None,
        cancellation: Cancellation | None = None,
    ) -> list[Handle]: ...

    def execute_together(self, steps: Sequence[tuple[BoundOp, Sequence[Handle]]]) -> None:
        """In order, and in one request if the route can."""

    def upload(self, value: Value, size: int) -> Handle | None:
        """Push a value of the client's. None if the task has to pull it."""

    def download(self, value: Value) -> Array | None:
        """Have the value come in an answer. None if the client has to pull it."""


class ByTensorFlow(NamedTuple):
    """TensorFlow's own client, which can do anything, at an RPC for each upload, op, send and free."""

    context: Context
    device: Device

    def encloses(self, handle: Handle) -> bool:
        return False

    def execute(
        self,
        op: BoundOp,
        inputs: Sequence[Handle],
        shapes: Shapes | None = None,
        cancellation: Cancellation | None = None,
    ) -> list[Handle]:
        return self.context.execute(op.type, self.device.path, inputs, op.attrs, len(op.outputs), cancellation)

    def execute_together(self, steps: Sequence[tuple[BoundOp, Sequence[Handle]]]) -> None:
        for op, inputs in steps:
            self.execute(op, inputs)

    def upload(self, value: Value, size: int) -> Handle | None:
        return self.context.copy(value.handle, self.device.path) if size <= INLINE_BYTES else None

    def download(self, value: Value) -> Array | None:
        return None


class ByCourier(NamedTuple):
    """The usual route, on which an op, its small inputs and its small result take one RPC."""

    courier: Courier
    general: ByTensorFlow

    def encloses(self, handle: Handle) -> bool:
        return isinstance(handle, ArrayHandle)

    def execute(
        self,
        op: BoundOp,
        inputs: Sequence[Handle],
        shapes: Shapes | None = None,
        cancellation: Cancellation | None = None,
    ) -> list[Handle]:
        batch = Batch(self.courier)
        outputs = batch.add(op, inputs)
        batch.send(() if shapes is None else foresee(op, shapes) or ())
        return outputs

    def execute_together(self, steps: Sequence[tuple[BoundOp, Sequence[Handle]]]) -> None:
        batch = Batch(self.courier)
        for op, inputs in steps:
            batch.add(op, inputs)
        batch.send()

    def upload(self, value: Value, size: int) -> Handle | None:
        if self.encloses(value.handle):
            return self.execute(bind("Identity", (value.dtype,)), [value.handle])[0]
        return self.general.upload(value, size)

    def download(self, value: Value) -> Array | None:
        if value.dtype.is_plain and value.byte_size <= INLINE_BYTES:
            return self.courier.fetch(value.handle, value.dtype, value.shape)
        if value.dtype is DType.string and 0 < (count := math.prod(value.shape)) <= _INLINE_STRINGS:
            return self.courier.fetch_strings(value.handle, value.shape, longest=_INLINE_TEXT_BYTES // count)
        return None


class Router(NamedTuple):
    """For one call. `lives` has the life in which the call found each of its tasks."""

    connection: Connection
    state: ClusterState
    lives: Mapping[TaskName, int]

    @property
    def home(self) -> Device:
        return Device(self.connection.settings.name)

    def choose(
        self,
        device: Device,
        op: BoundOp | None = None,
        shapes: Shapes | None = None,
        *,
        needs_tensorflow: bool = False,
        downloads: bool = False,
    ) -> Route:
        """The courier, unless there is a reason against it. `shapes` are those of the inputs of a user's op."""
        life, general = self.lives.get(device.task), ByTensorFlow(self.connection.context, device)
        if (
            needs_tensorflow
            or life is None
            or device.unit != "CPU:0"
            # TensorFlow's client notes what a resource holds, for functions to use, and frees a lock without delay.
            or (op and not OPAQUE.isdisjoint(op.outputs))
            # It also refuses shapes that cannot work, some of which would crash a kernel.
            or (op and shapes is not None and foresee(op, shapes) is None)
            # A courier's download makes no such request for the fault to hit.
            or (downloads and self.state.names(device.task, "RecvTensor"))
            or not (courier := self.connection.courier(device.task, life))
        ):
            return general
        return ByCourier(courier, general)

    def execute(self, op: BoundOp, device: Device, inputs: Sequence[Handle]) -> list[Handle]:
        return self.choose(device, op).execute(op, inputs)

    def courier_for_batches(self, device: Device) -> Courier | None:
        """None under a fault that fails requests: the ops of a failed batch are sent again, which would hide it."""
        route = self.choose(device)
        if isinstance(route, ByCourier) and not self.state.may_fail(device.task, "Enqueue"):
            return route.courier
        return None
