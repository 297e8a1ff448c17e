"""Ops that take a part of the rows only with other inputs: reductions over the rows, and ops that are given a shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import tensor_util

from .op_rules import Op
from .rows import Rows, Shares, Split, with_item

_MIXES_ROWS = (
    "tfcluster: this reshape joins rows of the batch, which is shared among workers. "
    "Give the model's input a fixed shape, or compile with run_eagerly=True."
)
_ORDER_REDUCTIONS = {"Max": tf.reduce_max, "Min": tf.reduce_min, "All": tf.reduce_all, "Any": tf.reduce_any}


class Rewrite(NamedTuple):
    """`shape` is what is known of the output's, where the new inputs hide that from TensorFlow."""

    inputs: list[Any]
    split: Split | None = None
    shape: Any = None


def _add_up(op: Op, split: Split, shares: Shares) -> Rewrite | None:
    """The op itself then only drops the axes, which have one entry left."""
    values, axes = op.inputs[0], op.axes_in(1)
    if not axes or split.axis not in axes or (op.type == "Mean" and not values.dtype.is_floating):
        return None
    wide = tf.cast(values, tf.float32) if values.dtype in (tf.float16, tf.bfloat16) else values
    total = shares.sum(tf.reduce_sum(wide, axes, keepdims=True))
    if op.type == "Mean":
        sizes = shares.whole_shape(values)
        total /= tf.reduce_prod([tf.cast(sizes[axis], total.dtype) for axis in axes])
    return Rewrite([tf.cast(total, values.dtype), op.inputs[1]])


def _pick(op: Op, split: Split, shares: Shares) -> Rewrite | None:
    """The op itself picks among each worker's result. That would share a gradient wrongly among equal values."""
    values, axes = op.inputs[0], op.axes_in(1)
    if not axes or split.axis not in axes or (values.dtype.is_floating and record.should_record_backprop([values])):
        return None
    own = _ORDER_REDUCTIONS[op.type](values, axes, keepdims=True)
    own = tf.compat.v1.placeholder_with_default(own, with_item(list(own.shape), split.axis, None))
    shares.mark(own, Split(split.axis, Rows(shares.team.size, shares.team)))
    return Rewrite([shares.whole(own), op.inputs[1]])


def _wanted_shape(shape: Any) -> tuple[list[Any], list[Any]]:
    known = tensor_util.constant_value_as_shape(shape)
    return (list(known), tf.unstack(tf.cast(shape, tf.int32), known.rank)) if known.rank else ([], [])


def _reshape(op: Op, split: Split, shares: Shares) -> Rewrite | None:
    known, sizes = _wanted_shape(op.inputs[1])
    if op.lead or split.axis or not known or known[0] is not None:
        return None
    # A size of -1 is worked out from the whole.
    count = tf.reduce_prod([tf.cast(size, tf.int64) for size in shares.whole_shape(op.inputs[0])])
    rest = tf.cast(count // tf.maximum(tf.abs(tf.reduce_prod(tf.cast(sizes, tf.int64))), 1), tf.int32)
    sizes = [
        tf.where(size < 0, rest, size) if fixed is None else fixed for size, fixed in zip(sizes, known, strict=True)
    ]
    if isinstance(split.per_row, int) and None not in [*op.inputs[0].shape[1:], *known[1:]]:
        in_a_row, in_an_entry = split.per_row * math.prod(op.inputs[0].shape[1:]), math.prod(known[1:])
        if not in_an_entry or in_a_row % in_an_entry:
            return None
        reshaped = Split(0, split.rows, in_a_row // in_an_entry)
    else:
        rows = tf.maximum(split.rows.total, 1)
        with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.equal(sizes[0] % rows, 0), data=[_MIXES_ROWS])]):
            reshaped = Split(0, split.rows, sizes[0] // rows)
    shape = tf.cast(tf.stack([reshaped.own_size, *sizes[1:]]), op.inputs[1].dtype)
    return Rewrite([op.inputs[0], shape], reshaped, known)


def _broadcast(op: Op, split: Split, shares: Shares) -> Rewrite | None:
    known, sizes = _wanted_shape(op.inputs[1])
    if op.lead or not known:
        return None
    split = split._replace(axis=split.axis + len(known) - op.rank())
    shape = tf.cast(tf.stack(with_item(sizes, split.axis, split.own_size)), op.inputs[1].dtype)
    return Rewrite([op.inputs[0], shape], split, with_item(known, split.axis, None))


def _transposed_convolution(op: Op, split: Split, shares: Shares) -> Rewrite | None:
    known, sizes = _wanted_shape(op.inputs[0])
    if op.lead != 2 or split.axis or len(known) != op.rank():
        return None
    shape = tf.cast(tf.stack([split.own_size, *sizes[1:]]), op.inputs[0].dtype)
    return Rewrite([shape, shares.whole(op.inputs[1]), op.inputs[2]], split, [None, *known[1:]])


REWRITES: dict[str, Callable[[Op, Split, Shares], Rewrite | None]] = {
    "Sum": _add_up,
    "Mean": _add_up,
    **dict.fromkeys(_ORDER_REDUCTIONS, _pick),
    "Reshape": _reshape,
    "BroadcastTo": _broadcast,
    "Conv2DBackpropInput": _transposed_convolution,
    "Conv3DBackpropInputV2": _transposed_convolution,
}
