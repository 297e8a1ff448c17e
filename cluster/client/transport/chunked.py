"""Moves a large tensor in pieces. Their buffers are used again, where one for the whole would be faulted in afresh."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from cluster.client.calls.scheduler import in_background
from cluster.client.transport.route import ByCourier, Router
from cluster.client.transport.send_recv import send_and_receive
from cluster.client.transport.value import Value
from cluster.native.dtypes import Array, DType
from cluster.native.handles import Handle, from_array
from cluster.native.ops import bind, encode_attrs
from cluster.topology.names import Device

# From this size on, glibc maps fresh pages for every buffer.
_DOWNLOAD_FROM_BYTES = 32 * 2**20
# Tasks have huge pages, so for them the extra copy pays only later.
_COPY_FROM_BYTES = 256 * 2**20
_PIECE_BYTES = 8 * 2**20
_PIECES_AT_ONCE = 3
# Elements in a row. TensorFlow splits without copying where rows are aligned to 64 bytes.
_ROW_LENGTHS = range(2**16, 2**10, -64)


def download(router: Router, value: Value) -> Array | None:
    """None if the value is better sent whole."""
    if not (value.dtype.is_plain and value.byte_size >= _DOWNLOAD_FROM_BYTES and math.prod(value.shape) < 2**31):
        return None
    result = np.empty(value.shape, value.dtype.numpy)
    flat = result.reshape(-1)

    def store(piece: Handle, place: range) -> None:
        flat[place.start : place.stop] = piece.view(value.dtype, (len(place),))

    _send(router, value, flat.shape, router.home, store)
    return result


def copy(router: Router, value: Value, target: Device) -> Handle | None:
    """Between two tasks. None if the value is better sent whole, or its elements make no rows of equal length."""
    is_large = value.dtype.is_plain and value.byte_size >= _COPY_FROM_BYTES
    if not (is_large and all(isinstance(router.choose(end), ByCourier) for end in (value.device, target))):
        return None
    count = math.prod(value.shape)
    if not (length := next((length for length in _ROW_LENGTHS if count % length == 0), 0)):
        return None
    rows = (count // length, length)
    (result,) = _run(router, "Empty", target, value.dtype, rows, dtype=value.dtype)

    def store(piece: Handle, place: range) -> None:
        _run(router, "InplaceUpdate", target, value.dtype, result, place, piece)

    _send(router, value, rows, target, store)
    return _run(router, "Reshape", target, value.dtype, result, value.shape)[0]


def _send(
    router: Router, value: Value, shape: tuple[int, ...], target: Device, store: Callable[[Handle, range], None]
) -> None:
    """Lays the value out in `shape`, and gives `store` each piece on `target` with its place along the first axis."""
    step = _PIECE_BYTES * shape[0] // value.byte_size
    places = [range(shape[0])[start : start + step] for start in range(0, shape[0], step)]
    sizes, whole = [len(place) for place in places], value.handle
    if shape != value.shape:
        (whole,) = _run(router, "Reshape", value.device, value.dtype, whole, shape)
    pieces = _run(router, "SplitV", value.device, value.dtype, whole, sizes, 0, num_split=len(sizes))
    waiting = deque(zip(pieces, places, strict=True))

    def receive() -> None:
        with contextlib.suppress(IndexError):
            while True:
                piece, place = waiting.popleft()
                store(send_and_receive(router, value._replace(handle=piece), target), place)

    for lane in [in_background(receive) for _ in range(_PIECES_AT_ONCE)]:
        try:
            lane.outcome()
        finally:
            waiting.clear()


def _run(
    router: Router,
    op_type: str,
    device: Device,
    element_type: DType,
    *inputs: Handle | Iterable[int] | int,
    **attrs: int,
) -> list[Handle]:
    """Each input is a tensor of `element_type` on the device, or integers."""
    context = router.connection.context

    def supply(numbers: Iterable[int] | int) -> Handle:
        local = from_array(context.pointer, np.array(numbers, np.int32), DType.int32)
        return local if router.choose(device).encloses(local) else context.copy(local, device.path)

    types = tuple(element_type if isinstance(given, Handle) else DType.int32 for given in inputs)
    handles = [given if isinstance(given, Handle) else supply(given) for given in inputs]
    return router.execute(bind(op_type, types, encode_attrs(op_type, attrs)), device, handles)
