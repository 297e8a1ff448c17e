"""Chooses how a tensor gets from one task to another."""

import math

from cluster.client.transport import chunked
from cluster.client.transport.route import Router
from cluster.client.transport.send_recv import send_and_receive
from cluster.client.transport.value import Value
from cluster.errors import CallError, Code
from cluster.native.dtypes import Array, DType, byte_size
from cluster.native.handles import Handle
from cluster.native.ops import bind
from cluster.topology.names import Device

# A gRPC message holds less than 2 GiB, header included, and some TensorFlow versions abort the sender past that.
MAX_BYTES = 2**31 - 2**16
_BYTES_PER_STRING = 5


def check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise CallError(
            f"{what} has {size:,} bytes, and TensorFlow cannot send 2 GiB or more between tasks. "
            "Move it in slices, or compute it where it is needed.",
            Code.RESOURCE_EXHAUSTED,
        )


def _size(router: Router, value: Value) -> int:
    if value.dtype is not DType.string:
        return value.byte_size
    if value.device.task == router.home.task:
        text = byte_size(value.handle.view(value.dtype, value.shape))
    else:
        (lengths,) = router.execute(bind("StringLength", (DType.string,)), value.device, [value.handle])
        text = int(download(router, value._replace(handle=lengths, dtype=DType.int32)).sum(dtype="int64"))
    return text + math.prod(value.shape) * _BYTES_PER_STRING


def move(router: Router, value: Value, target: Device) -> Handle:
    if value.device == target:
        return value.handle
    if value.device.task == target.task:
        return router.execute(bind("Identity", (value.dtype,)), target, [value.handle])[0]
    if value.dtype is DType.resource:
        raise CallError(f"The resource on {value.device.task} cannot move to {target.task}. Use it where it lives.")
    size = _size(router, value)
    check_size(size, f"The tensor on {value.device.task}")
    if value.device.task == router.home.task and (pushed := router.choose(target).upload(value, size)):
        return pushed
    return send_and_receive(router, value, target)


def download(router: Router, value: Value) -> Array:
    """The value, in an array that is the caller's alone."""
    if value.device == router.home:
        return value.handle.view(value.dtype, value.shape).copy()
    if (answer := router.choose(value.device, downloads=True).download(value)) is not None:
        return answer
    if value.dtype.is_plain and value.byte_size > MAX_BYTES and math.prod(value.shape) <= chunked.MAX_ELEMENTS:
        return chunked.download(router, value)
    return move(router, value, router.home).view(value.dtype, value.shape)
