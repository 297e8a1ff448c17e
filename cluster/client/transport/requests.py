"""Builds an Enqueue request, which is how TensorFlow's own client has a task run ops."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster import protos
from cluster.native.addresses import TensorId
from cluster.native.dtypes import Array, DType, fill_tensor_proto
from cluster.native.ops import Attrs, BoundOp, bind

ENQUEUE = "/tensorflow.eager.EagerService/Enqueue"
PREVIEW_BYTES = 2**12
# An op with this id keeps no output, and answers with values instead of shapes.
ANSWER_WITH_VALUES = -1
type Fields = dict[str, Any]


def stored(address: TensorId, device: str) -> Fields:
    """An input that the task holds."""
    return {"remote_handle": {"op_id": address.op_id, "output_num": address.output, "op_device": device}}


def enclosed(array: Array, dtype: DType) -> Fields:
    """An input that travels with its op."""
    fill_tensor_proto(tensor := protos.new("TensorProto"), array, dtype)
    return {"tensor": tensor}


def run(op_id: int, op: BoundOp, device: str, inputs: Sequence[Fields]) -> Fields:
    return {
        "operation": {"id": op_id, "name": op.type, "attrs": _attrs(op.attrs), "device": device, "op_inputs": inputs}
    }


@functools.lru_cache(maxsize=4096)
def _attrs(attrs: Attrs) -> list[Fields]:
    return [{"key": key, "value": value} for key, value in attrs]


def drop(address: TensorId) -> Fields:
    return {"handle_to_decref": {"op_id": address.op_id, "output_num": address.output}}


def show(source: Fields, dtype: DType, device: str) -> Fields:
    """Answers with a tensor's value."""
    return run(ANSWER_WITH_VALUES, bind("Identity", (dtype,)), device, [source])


def show_start(source: Fields, dtype: DType, device: str, scratch: TensorId) -> list[Fields]:
    """The second item answers with a tensor's first PREVIEW_BYTES, so it is safe to ask before the size is known."""
    flatten = bind("Reshape", (dtype, DType.int64))
    cut = bind("StridedSlice", (dtype, DType.int64, DType.int64, DType.int64))
    bounds = _indices(0, PREVIEW_BYTES // dtype.numpy.itemsize, 1)
    return [
        run(scratch.op_id, flatten, device, [source, *_indices(-1)]),
        run(ANSWER_WITH_VALUES, cut, device, [stored(scratch, device), *bounds]),
        drop(scratch),
    ]


def show_strings(source: Fields, device: str, longest: int) -> list[Fields]:
    """The first item answers with their lengths, and the second with them, each cut after `longest` bytes."""
    cut = bind("Substr", (DType.string, DType.int64, DType.int64))
    bounds = [enclosed(np.array(bound, np.int64), DType.int64) for bound in (0, longest)]
    return [
        run(ANSWER_WITH_VALUES, bind("StringLength", (DType.string,)), device, [source]),
        run(ANSWER_WITH_VALUES, cut, device, [source, *bounds]),
    ]


@functools.cache
def _indices(*numbers: int) -> list[Fields]:
    return [enclosed(np.array([number], np.int64), DType.int64) for number in numbers]


def serialize(context_id: int, items: Sequence[Fields]) -> bytes:
    return bytes(protos.new("eager.EnqueueRequest", context_id=context_id, queue=items).SerializeToString())
