"""Gives a tape's gradients as they are on one process, so that clipping and all else in an optimizer is right."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .rows import CannotShare, Shares


def gradients(shares: Shares, compute: Callable[..., Any], target: Any, sources: Any, given: Any) -> Any:
    """`compute` takes the targets and the gradients to start from."""
    targets = tf.nest.flatten(target)
    starts = [None] * len(targets) if given is None else tf.nest.flatten(given)
    found = compute(targets, [_start(shares, *pair) for pair in zip(targets, starts, strict=True)])
    return _summed(shares, found, sources)


def averaged(shares: Shares, found: Any, sources: Any) -> Any:
    """Where each worker has the whole gradient. Theirs may differ in rounding, and the weights would drift apart."""

    def term(gradient: Any) -> Any:
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(term(gradient.values), gradient.indices, gradient.dense_shape)
        return None if gradient is None else gradient / shares.team.size

    return _summed(shares, tf.nest.map_structure(term, found), sources)


def _summed(shares: Shares, found: Any, sources: Any) -> Any:
    results, terms = tf.nest.flatten(found), {}
    for index, (source, gradient) in enumerate(zip(tf.nest.flatten(sources), results, strict=True)):
        if gradient is None:
            continue
        if split := shares.split_of(source):
            results[index] = shares.mark(tf.identity(tf.convert_to_tensor(gradient)), split)
            results[index].set_shape(source.shape)
        elif isinstance(gradient, tf.IndexedSlices):
            results[index] = _sum_slices(shares, gradient)
        else:
            terms[index] = gradient
    for _, group in itertools.groupby(sorted(terms, key=lambda i: terms[i].dtype.name), lambda i: terms[i].dtype):
        indices = list(group)
        for index, total in zip(indices, _sum_together(shares, [terms[i] for i in indices]), strict=True):
            results[index] = _rounded_as(terms[index], total)
    # An outer tape sees rows in what this one has computed.
    shares.note_rows_in_use()
    return tf.nest.pack_sequence_as(found, results)


def _start(shares: Shares, target: Any, given: Any) -> Any:
    if split := shares.split_of(target):
        return tf.ones_like(target) if given is None else shares.own(tf.convert_to_tensor(given), split)
    if target is None or not tf.as_dtype(target.dtype).is_floating:
        return given
    return (tf.ones_like(target) if given is None else shares.whole(tf.convert_to_tensor(given))) / shares.team.size


def _sum_together(shares: Shares, terms: Sequence[Any]) -> list[Any]:
    """In one exchange, since each costs as much as many thousands of values do."""
    total = shares.sum(tf.concat([tf.reshape(term, [-1]) for term in terms], 0))
    parts = tf.split(total, tf.stack([tf.size(term) for term in terms]))
    return [
        tf.ensure_shape(tf.reshape(part, tf.shape(term)), term.shape) for part, term in zip(parts, terms, strict=True)
    ]


def _rounded_as(term: Any, total: Any) -> Any:
    """Under mixed precision one process adds up in 16 bits, and skips the step if that overflows."""
    if tf.is_symbolic_tensor(term) and term.op.type == "Cast" and term.op.inputs[0].dtype.size < term.dtype.size:
        return tf.cast(tf.cast(total, term.op.inputs[0].dtype), total.dtype)
    return total


def _sum_slices(shares: Shares, gradient: Any) -> Any:
    """An optimizer squares and clips slices one by one, so they must be the very slices of one process."""
    indices, values = gradient.indices, gradient.values
    while indices.op.type in ("Cast", "Identity"):
        indices = indices.op.inputs[0]
    if shares.has_rows and indices.op.type == values.op.type == "ConcatV2":
        # Those of several lookups, of which only some may be by rows.
        pairs = zip(values.op.inputs[:-1], indices.op.inputs[:-1], strict=True)
        parts = [_sum_slices(shares, tf.IndexedSlices(*pair, gradient.dense_shape)) for pair in pairs]
        joined = (tf.concat([getattr(part, name) for part in parts], 0) for name in ("values", "indices"))
        return tf.IndexedSlices(*joined, gradient.dense_shape)
    # A lookup's gradient has its indices, flattened.
    if shares.has_rows and indices.op.type not in ("Reshape", "Const"):
        raise CannotShare("a lookup whose gradient is of an unknown form")
    if indices.op.type == "Reshape" and shares.split_of(indices.op.inputs[0]):
        shares.exchanges += 1
        return shares.team.sum(gradient)
    return tf.IndexedSlices(shares.sum(values), gradient.indices, gradient.dense_shape)
