"""Fetches a tensor that is too large for one message."""

import numpy as np

from cluster.client.transport.route import Router
from cluster.client.transport.send_recv import send_and_receive
from cluster.client.transport.value import Value
from cluster.native.dtypes import Array, DType
from cluster.native.handles import Handle, from_array
from cluster.native.ops import bind, encode_attrs

_CHUNK_BYTES = 16 * 2**20
# SplitV counts in 32 bits.
MAX_ELEMENTS = 2**31 - 1


def download(router: Router, value: Value) -> Array:
    result = np.empty(value.shape, value.dtype.numpy)
    flat, step = result.reshape(-1), _CHUNK_BYTES // result.itemsize
    places = [flat[start : start + step] for start in range(0, flat.size, step)]
    (whole,) = _run(router, value, "Reshape", value.handle, [flat.size])
    chunks = _run(router, value, "SplitV", whole, [place.size for place in places], 0, num_split=len(places))
    for chunk, place in zip(chunks, places, strict=True):
        place[:] = send_and_receive(router, value._replace(handle=chunk), router.home).view(value.dtype, place.shape)
    return result


def _run(
    router: Router, value: Value, op_type: str, tensor: Handle, *numbers: list[int] | int, **attrs: int
) -> list[Handle]:
    """On the value's device, with `tensor` as the first input and integers as the rest."""
    context = router.connection.context
    local = [from_array(context.pointer, np.array(each, np.int32), DType.int32) for each in numbers]
    op = bind(op_type, (value.dtype, *[DType.int32] * len(numbers)), encode_attrs(op_type, attrs))
    return router.execute(op, value.device, [tensor, *(context.copy(each, value.device.path) for each in local)])
