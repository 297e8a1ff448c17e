"""Moves one tensor from a task to another."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from cluster.client.courier import Courier
from cluster.client.dispatch import Dispatch
from cluster.client.scheduler import in_background
from cluster.client.turns import receiving_turn
from cluster.errors import CallError, Code
from cluster.native.dtypes import Array, DType, byte_size
from cluster.native.handles import ArrayHandle, Handle, from_array
from cluster.native.library import NativeError
from cluster.native.ops import BoundOp, bind, encode_attr, encode_attrs
from cluster.topology.names import Device

# A gRPC message holds less than 2 GiB, header included, and some TensorFlow versions abort the sender past that.
MAX_BYTES = 2**31 - 2**16
# Up to here a value rides in a request or its answer. A larger one is pulled, which costs an RPC and saves copies.
_INLINE_BYTES = 256 * 2**10
_INLINE_STRINGS, _INLINE_TEXT_BYTES = 2**10, 2**17
# Up to here the receiver asks while the sender is being told to send. Past it, that gains nothing.
_OVERLAP_BYTES = 2 * 2**20
# From this size on, glibc maps fresh pages for every buffer.
_PIECES_FROM_BYTES = 32 * 2**20
_PIECE_BYTES = 8 * 2**20
_PIECES_AT_ONCE = 3
_BYTES_PER_STRING = 5
_wire_numbers = itertools.count()
_free_wires: list[bytes] = []


class Value(NamedTuple):
    """A computed tensor. `life` says which life of the device's task holds it."""

    handle: Handle
    dtype: DType
    shape: tuple[int, ...]
    device: Device
    life: int

    @property
    def byte_size(self) -> int:
        """Without the text of strings."""
        return math.prod(self.shape) * self.dtype.numpy.itemsize


def check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise CallError(
            f"{what} has {size:,} bytes, and TensorFlow cannot send 2 GiB or more between tasks. "
            "Move it in slices, or compute it where it is needed.",
            Code.RESOURCE_EXHAUSTED,
        )


def _size(dispatch: Dispatch, value: Value) -> int:
    if value.dtype is not DType.string:
        return value.byte_size
    if value.device.task == dispatch.home.task:
        text = byte_size(value.handle.view(value.dtype, value.shape))
    else:
        (lengths,) = dispatch.execute(bind("StringLength", (DType.string,)), value.device, [value.handle])
        text = int(download(dispatch, value._replace(handle=lengths, dtype=DType.int32)).sum(dtype="int64"))
    return text + math.prod(value.shape) * _BYTES_PER_STRING


def move(dispatch: Dispatch, value: Value, target: Device) -> Handle:
    if value.device == target:
        return value.handle
    if value.device.task == target.task or (isinstance(value.handle, ArrayHandle) and dispatch.courier_to(target)):
        return dispatch.execute(bind("Identity", (value.dtype,)), target, [value.handle])[0]
    if value.dtype is DType.resource:
        raise CallError(f"The resource on {value.device.task} cannot move to {target.task}. Use it where it lives.")
    size = _size(dispatch, value)
    check_size(size, f"The tensor on {value.device.task}")
    if value.device.task == dispatch.home.task and size <= _INLINE_BYTES:
        return dispatch.connection.context.copy(value.handle, target.path)
    return _over_wire(dispatch, value, target)


def download(dispatch: Dispatch, value: Value) -> Array:
    """The value, in an array that is the caller's alone."""
    if value.device == dispatch.home:
        return value.handle.view(value.dtype, value.shape).copy()
    courier = dispatch.courier_to(value.device)
    if courier and (answer := _download_in_an_answer(courier, value)) is not None:
        return answer
    if value.dtype.is_plain and value.byte_size >= _PIECES_FROM_BYTES and math.prod(value.shape) < 2**31:
        return _download_in_pieces(dispatch, value)
    return move(dispatch, value, dispatch.home).view(value.dtype, value.shape)


def _download_in_an_answer(courier: Courier, value: Value) -> Array | None:
    if value.dtype.is_plain and value.byte_size <= _INLINE_BYTES:
        return courier.fetch(value.handle, value.dtype, value.shape)
    if value.dtype is DType.string and 0 < (count := math.prod(value.shape)) <= _INLINE_STRINGS:
        return courier.fetch_strings(value.handle, value.shape, longest=_INLINE_TEXT_BYTES // count)
    return None


def _download_in_pieces(dispatch: Dispatch, value: Value) -> Array:
    """Buffers for small pieces are reused, where one for the whole would be faulted in page by page, twice."""
    context = dispatch.connection.context
    result = np.empty(value.shape, value.dtype.numpy)
    flat, step = result.reshape(-1), _PIECE_BYTES // result.itemsize
    targets = [flat[start : start + step] for start in range(0, flat.size, step)]

    def run(op_type: str, tensor: Handle, *numbers: object, **attrs: int) -> list[Handle]:
        op = bind(op_type, (value.dtype, *[DType.int32] * len(numbers)), encode_attrs(op_type, attrs))
        inputs = [from_array(context.pointer, np.array(number, np.int32), DType.int32) for number in numbers]
        if not dispatch.courier_to(value.device):
            inputs = [context.copy(handle, value.device.path) for handle in inputs]
        return dispatch.execute(op, value.device, [tensor, *inputs])

    line = value.handle if len(value.shape) == 1 else run("Reshape", value.handle, [-1])[0]
    pieces = run("SplitV", line, [target.size for target in targets], 0, num_split=len(targets))
    waiting = deque(zip(pieces, targets, strict=True))

    def receive() -> None:
        with contextlib.suppress(IndexError):
            while True:
                piece, target = waiting.popleft()
                received = _over_wire(dispatch, value._replace(handle=piece), dispatch.home)
                target[:] = received.view(value.dtype, target.shape)
                del received

    for lane in [in_background(receive) for _ in range(_PIECES_AT_ONCE)]:
        try:
            lane.outcome()
        finally:
            waiting.clear()
    return result


def _over_wire(dispatch: Dispatch, value: Value, target: Device) -> Handle:
    """The Send and Recv that TensorFlow's own copy makes, but under a name that is used again.

    Its copy makes up a new name each time, and each name leaves a kernel of 2 kB in the sender's cache for good.
    """
    try:
        wire = _free_wires.pop()
    except IndexError:
        wire = b"tfcluster_%d" % next(_wire_numbers)
    source = value.device.path
    send, receive = _wire_ops(wire, source, dispatch.connection.incarnations[source], target.path, value.dtype)
    courier = dispatch.courier_to(value.device)

    def pull() -> list[Handle]:
        # Never cancelled: the sender would abort every later transfer of this client.
        receiver = dispatch.connection.joined.get(target.task)
        with receiving_turn(receiver.process, value.life) if receiver else contextlib.nullcontext():
            return dispatch.execute(receive, target, ())

    if courier and courier.is_direct and value.dtype.is_plain and value.byte_size <= _OVERLAP_BYTES:
        receiving = in_background(pull)
        _send_to_waiting_receiver(courier, send, value)
        received: list[Handle] = receiving.outcome()
    else:
        dispatch.execute(send, value.device, [value.handle])
        received = pull()
    # After a failure the name is not freed, as the tensor may still lie under it.
    _free_wires.append(wire)
    return received[0]


def _send_to_waiting_receiver(courier: Courier, send: BoundOp, value: Value) -> None:
    try:
        courier.execute(send, [value.handle])
    except NativeError:
        # It would hold a thread of its task for good. Behind a proxy, a partition could stop this too.
        nothing = ArrayHandle(courier.context.pointer, np.empty(0, value.dtype.numpy), value.dtype)
        in_background(lambda: courier.execute(send, [nothing]))
        raise


@functools.lru_cache(maxsize=4096)
def _wire_ops(wire: bytes, source: str, incarnation: int, destination: str, dtype: DType) -> tuple[BoundOp, BoundOp]:
    shared = (
        (b"tensor_name", encode_attr("string", wire)),
        (b"send_device", encode_attr("string", source)),
        (b"send_device_incarnation", encode_attr("int", incarnation)),
        (b"recv_device", encode_attr("string", destination)),
    )
    return bind("_Send", (dtype,), shared), bind("_Recv", (), (*shared, (b"tensor_type", encode_attr("type", dtype))))
