"""Chooses how a tensor gets from one task to another."""

from __future__ import annotations

import math

from cluster.client.transport import chunked
from cluster.client.transport.courier import Courier
from cluster.client.transport.route import Dispatch
from cluster.client.transport.send_recv import send_and_receive
from cluster.client.transport.value import Value
from cluster.errors import CallError, Code
from cluster.native.dtypes import Array, DType, byte_size
from cluster.native.handles import ArrayHandle, Handle
from cluster.native.ops import bind
from cluster.topology.names import Device

# A gRPC message holds less than 2 GiB, header included, and some TensorFlow versions abort the sender past that.
MAX_BYTES = 2**31 - 2**16
# Up to here a value rides in a request or its answer. A larger one is pulled, which costs an RPC and saves copies.
_INLINE_BYTES = 256 * 2**10
_INLINE_STRINGS, _INLINE_TEXT_BYTES = 2**10, 2**17
_BYTES_PER_STRING = 5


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
    return chunked.copy(dispatch, value, target) or send_and_receive(dispatch, value, target)


def download(dispatch: Dispatch, value: Value) -> Array:
    """The value, in an array that is the caller's alone."""
    if value.device == dispatch.home:
        return value.handle.view(value.dtype, value.shape).copy()
    courier = dispatch.courier_to(value.device)
    if courier and (answer := _download_in_an_answer(courier, value)) is not None:
        return answer
    if (gathered := chunked.download(dispatch, value)) is not None:
        return gathered
    return move(dispatch, value, dispatch.home).view(value.dtype, value.shape)


def _download_in_an_answer(courier: Courier, value: Value) -> Array | None:
    if value.dtype.is_plain and value.byte_size <= _INLINE_BYTES:
        return courier.fetch(value.handle, value.dtype, value.shape)
    if value.dtype is DType.string and 0 < (count := math.prod(value.shape)) <= _INLINE_STRINGS:
        return courier.fetch_strings(value.handle, value.shape, longest=_INLINE_TEXT_BYTES // count)
    return None
