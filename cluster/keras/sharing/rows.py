"""Which tensors are split, and the way from split to whole and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import record

from ..team import Team


class CannotShare(Exception):
    """Every worker must compute the whole step. The text completes "because of"."""


class Rows:
    """This worker's part, from `start` up to `stop`, of a number of rows."""

    def __init__(self, total: Any, team: Team, may_be_one: bool = False) -> None:
        self.may_be_one = may_be_one
        # If its value were known, this worker's row count would get into static shapes.
        self.total = tf.compat.v1.placeholder_with_default(total, [])
        self.start, self.stop = (self.total * rank // team.size for rank in (team.rank, team.rank + 1))


class Split(NamedTuple):
    """`per_row` is how long one row is along the axis, which is more than 1 after a reshape."""

    axis: int
    rows: Rows
    per_row: Any = 1

    def scaled(self, count: Any) -> Any:
        return count if isinstance(self.per_row, int) and self.per_row == 1 else count * self.per_row

    @property
    def size(self) -> Any:
        return self.scaled(self.rows.total)

    @property
    def own_size(self) -> Any:
        return self.scaled(self.rows.stop - self.rows.start)


def dimensions(tensor: Any) -> list[Any]:
    """Each as a number where it is known, and otherwise as a tensor."""
    sizes = tf.unstack(tf.shape(tensor, tf.int32), tensor.shape.rank)
    return [sizes[axis] if known is None else known for axis, known in enumerate(tensor.shape)]


def with_item(items: list[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index + 1 :]]


class Shares:
    """The gradient of a split tensor is the true one for its rows. That of a whole tensor is this worker's term."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.exchanges = 0
        self._splits: dict[int, tuple[Any, Split]] = {}
        self._wholes: dict[int, Any] = {}
        self._exchanges_before_last_split = 0

    @property
    def has_rows(self) -> bool:
        return bool(self._splits)

    def split_of(self, tensor: Any) -> Split | None:
        return self._splits.get(id(tensor), (None, None))[1]

    def mark(self, tensor: Any, split: Split) -> Any:
        self._splits[id(tensor)] = (tensor, split)
        self.note_rows_in_use()
        return tensor

    def note_rows_in_use(self) -> None:
        self._exchanges_before_last_split = self.exchanges

    def check(self) -> None:
        for tensor, split in self._splits.values():
            if tensor.shape.rank is None or tensor.shape[split.axis] is not None:
                raise CannotShare(f"the shape of {tensor.name}")

    def is_whole_at_hand(self, tensor: Any) -> bool:
        # A tape that began after the two were paired does not know that one comes from the other.
        return id(tensor) in self._wholes and not record.should_record_backprop([tensor])

    def whole_shape(self, tensor: Any) -> list[Any]:
        split = self.split_of(tensor)
        return with_item(dimensions(tensor), split.axis, split.size) if split else dimensions(tensor)

    def split_afresh(self, tensor: Any, may_be_one: bool = True) -> Any:
        return self.own(tensor, Split(0, Rows(tf.shape(tensor, tf.int32)[0], self.team, may_be_one)))

    def broadcast(self, split: Split, operands: list[tuple[Any, int]]) -> Split:
        """For an op's inputs, each with its axis. The one that leads may be a single row, spread over the others'."""
        if not split.rows.may_be_one or all(self.has_split(one, split._replace(axis=axis)) for one, axis in operands):
            return split
        sizes = [self.whole_shape(tensor)[axis] for tensor, axis in operands]
        return Split(split.axis, Rows(tf.reduce_max(tf.stack(sizes)), self.team, may_be_one=True))

    def has_split(self, tensor: Any, split: Split) -> bool:
        known = self.split_of(tensor)
        return bool(known and known.axis == split.axis and known.rows is split.rows)

    def own(self, tensor: Any, split: Split, may_broadcast: bool = False) -> Any:
        if self.has_split(tensor, split):
            return tensor
        whole = self.whole(tensor)
        start, stop = split.scaled(split.rows.start), split.scaled(split.rows.stop)
        if may_broadcast and whole.shape[split.axis] is None:
            is_one = tf.shape(whole, tf.int32)[split.axis] < split.size
            start, stop = tf.where(is_one, 0, start), tf.where(is_one, 1, stop)
        part = whole[(*[slice(None)] * split.axis, slice(start, stop))]
        part.set_shape(with_item(list(whole.shape), split.axis, None))
        if not may_broadcast:
            self._wholes[id(part)] = whole
        return self.mark(part, split)

    def whole(self, tensor: Any) -> Any:
        if not (split := self.split_of(tensor)):
            return tensor
        if not self.is_whole_at_hand(tensor):
            # Each pads its rows with zeros, so that their sum is the whole.
            around = [split.scaled(split.rows.start), split.scaled(split.rows.total - split.rows.stop)]
            padded = tf.pad(_as_number(tensor), with_item([[0, 0]] * tensor.shape.rank, split.axis, around))
            padded.set_shape(tensor.shape)
            self._wholes[id(tensor)] = tf.cast(self.sum(padded), tensor.dtype)
        return self._wholes[id(tensor)]

    def sum(self, term: Any) -> Any:
        """Of every worker's term."""
        self.exchanges += 1
        number, sent = self.exchanges, _as_number(term)
        with record.stop_recording():
            total = self.team.sum(sent)

        def backward(gradient: Any) -> list[Any]:
            gradient = tf.convert_to_tensor(gradient)
            # With no rows between this sum and the loss, every worker has the same gradient.
            return [self.sum(gradient) if number <= self._exchanges_before_last_split else gradient * self.team.size]

        record.record_operation("SumOverWorkers", [total], [sent], backward)
        return tf.cast(total, term.dtype)


def _as_number(tensor: Any) -> Any:
    """In a type that a collective takes on any device."""
    if tensor.dtype.is_floating:
        return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)
    if tensor.dtype.is_integer or tensor.dtype.is_bool:
        return tf.cast(tensor, tf.int64)
    raise CannotShare(f"a tensor of {tensor.dtype.name}")
