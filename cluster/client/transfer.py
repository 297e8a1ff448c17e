"""Moves one tensor from a task to another."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from cluster.client.connection import Connection
from cluster.client.scheduler import in_background
from cluster.errors import CallError, Code
from cluster.native.dtypes import Array, DType, byte_size
from cluster.native.handles import Handle
from cluster.native.ops import Attrs, bind, encode_attr, encode_attrs
from cluster.topology.names import Device

# A gRPC message holds less than 2 GiB, header included, and some TensorFlow versions abort the sender past that.
MAX_BYTES = 2**31 - 2**16
# Up to here a value rides in the request. A larger one is pulled, which costs a round trip and saves two copies.
_INLINE_BYTES = 256 * 2**10
# From this size on, glibc maps fresh pages for every buffer.
_PIECES_FROM_BYTES = 32 * 2**20
_PIECE_BYTES = 8 * 2**20
_PIECES_AT_ONCE = 3
_SPLITTABLE = {dtype for dtype in DType if hasattr(np, dtype.name)} | {DType.bfloat16}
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


def _size(connection: Connection, value: Value) -> int:
    count = math.prod(value.shape)
    if value.dtype is not DType.string:
        return value.byte_size
    if value.device.task == connection.settings.name:
        return byte_size(value.handle.view(value.dtype, value.shape)) + count * _BYTES_PER_STRING
    context, device = connection.context, value.device.path
    lengths = context.execute("StringLength", device, [value.handle], (), 1)[0]
    here = Device(connection.settings.name)
    lengths = _over_wire(connection, value._replace(handle=lengths, dtype=DType.int32), here)
    return int(lengths.view(DType.int32, value.shape).sum(dtype="int64")) + count * _BYTES_PER_STRING


def move(connection: Connection, value: Value, target: Device) -> Handle:
    if value.device == target:
        return value.handle
    if value.device.task == target.task:
        identity = bind("Identity", (value.dtype,))
        return connection.context.execute("Identity", target.path, [value.handle], identity.attrs, 1)[0]
    if value.dtype is DType.resource:
        raise CallError(f"The resource on {value.device.task} cannot move to {target.task}. Use it where it lives.")
    size = _size(connection, value)
    check_size(size, f"The tensor on {value.device.task}")
    if value.device.task == connection.settings.name and size <= _INLINE_BYTES:
        return connection.context.copy(value.handle, target.path)
    return _over_wire(connection, value, target)


def download(connection: Connection, value: Value) -> Array:
    """The value, in an array that is the caller's alone."""
    home = Device(connection.settings.name)
    if value.device == home:
        return value.handle.view(value.dtype, value.shape).copy()
    if value.dtype in _SPLITTABLE and value.byte_size >= _PIECES_FROM_BYTES and math.prod(value.shape) < 2**31:
        return _download_in_pieces(connection, value, home)
    return move(connection, value, home).view(value.dtype, value.shape)


def _download_in_pieces(connection: Connection, value: Value, home: Device) -> Array:
    """Buffers for small pieces are reused, where one for the whole would be faulted in page by page, twice."""
    context, device = connection.context, value.device.path
    result = np.empty(value.shape, value.dtype.numpy)
    flat, step = result.reshape(-1), _PIECE_BYTES // result.itemsize
    targets = [flat[start : start + step] for start in range(0, flat.size, step)]

    def run(op_type: str, tensor: Handle, *numbers: object, **attrs: int) -> list[Handle]:
        op = bind(op_type, (value.dtype, *[DType.int32] * len(numbers)), encode_attrs(op_type, attrs))
        local = (Handle.from_array(context.pointer, np.array(number, np.int32), DType.int32) for number in numbers)
        inputs = [tensor, *(context.copy(handle, device) for handle in local)]
        return context.execute(op_type, device, inputs, op.attrs, len(op.outputs))

    line = value.handle if len(value.shape) == 1 else run("Reshape", value.handle, [-1])[0]
    pieces = run("SplitV", line, [target.size for target in targets], 0, num_split=len(targets))
    waiting = deque(zip(pieces, targets, strict=True))

    def receive() -> None:
        with contextlib.suppress(IndexError):
            while True:
                piece, target = waiting.popleft()
                target[:] = _over_wire(connection, value._replace(handle=piece), home).view(value.dtype, target.shape)

    for lane in [in_background(receive) for _ in range(_PIECES_AT_ONCE)]:
        lane.wait(None)
        if lane.error:
            waiting.clear()
            raise lane.error
    return result


def _over_wire(connection: Connection, value: Value, target: Device) -> Handle:
    """The Send and Recv that TensorFlow's own copy makes, but under a name that is used again.

    Its copy makes up a new name each time, and each name leaves a kernel of 2 kB in the sender's cache for good.
    """
    try:
        wire = _free_wires.pop()
    except IndexError:
        wire = b"tfcluster_%d" % next(_wire_numbers)
    source, destination = value.device.path, target.path
    send, receive = _wire_attrs(wire, source, connection.incarnations[source], destination, value.dtype)
    connection.context.execute("_Send", source, [value.handle], send, 0)
    # Never cancelled: the sender would abort every later transfer of this client.
    received = connection.context.execute("_Recv", destination, (), receive, 1)[0]
    # After a failure the name is not freed, as the tensor may still lie under it.
    _free_wires.append(wire)
    return received


@functools.lru_cache(maxsize=4096)
def _wire_attrs(wire: bytes, source: str, incarnation: int, destination: str, dtype: DType) -> tuple[Attrs, Attrs]:
    shared = (
        (b"tensor_name", encode_attr("string", wire)),
        (b"send_device", encode_attr("string", source)),
        (b"send_device_incarnation", encode_attr("int", incarnation)),
        (b"recv_device", encode_attr("string", destination)),
    )
    return (*shared, (b"T", encode_attr("type", dtype))), (*shared, (b"tensor_type", encode_attr("type", dtype)))
