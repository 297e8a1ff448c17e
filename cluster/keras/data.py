"""Gives every worker the same global batch at each step. Each then computes on its own rows of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from . import session
from .messages import KerasError, say_once
from .replacing import Function, replaces
from .team import Team, fingerprint

_EPOCH_ITERATOR = "keras.src.backend.tensorflow.trainer:TFEpochIterator"
_SHARDING_OPS = ("ShardDataset", "DataServiceDataset")


@replaces(f"{_EPOCH_ITERATOR}.__init__")
def _read_undistributed(original: Function, self: Any, distribute_strategy: Any = None, **options: Any) -> Any:
    if not (current := session.current()):
        return original(self, distribute_strategy, **options)
    source, is_share = options["x"], False
    if not current.is_mirrored:
        source = _for_the_chief(source)
    elif is_share := hasattr(source, "_dataset_fn"):
        source = source._datasets[0]
    with session.outside_any_scope():
        original(self, tf.distribute.get_strategy(), **options | {"x": getattr(source, "_original_dataset", source)})
    if current.is_mirrored and (current.trains or is_share):
        counts = [count for (count,) in current.team.meet("the start of the data", self._num_batches or 0)]
        if len(set(counts)) > 1:
            if not is_share:
                raise _differs(f"The workers have {', '.join(map(str, counts))} batches")
            # The epoch ends when all have run out.
            self.data_adapter._dataset = self.data_adapter._dataset.filter(lambda *_: True)
            self._num_batches = None
        self._distributed_dataset = _Batches(self._distributed_dataset, current.team, is_share)
    current.training_data = current.training_data or self
    return None


def _for_the_chief(source: Any) -> Any:
    """Under parameter servers the chief reads the data, so it takes a dataset that was meant for workers apart."""
    if hasattr(source, "_dataset_fn") and hasattr(source, "_input_contexts"):
        return source._dataset_fn(tf.distribute.InputContext())
    if type(source).__name__.startswith("PerWorker"):
        raise KerasError(
            "Under ParameterServerStrategy, give Keras the dataset itself. The chief hands out its batches."
        )
    return source


def _differs(how: str) -> KerasError:
    return KerasError(
        f"{how}, but Keras takes each batch as the global one, and shares it out. Give every worker the same data. "
        "To have each read only its own part, use strategy.distribute_datasets_from_function."
    )


class _Batches:
    """If `is_share`, each worker's dataset has only its own part of each batch."""

    def __init__(self, dataset: Any, team: Team, is_share: bool) -> None:
        self.element_spec = dataset.element_spec
        self._dataset = dataset
        self._team = team
        self._agree = self._join if is_share else self._take_the_leaders
        self._has_differed = False

    def __iter__(self) -> Iterator[Any]:
        return _BatchIterator(iter(self._dataset), self._agree)

    def _take_the_leaders(self, batch: Any) -> Any:
        seen = self._team.meet("the next batch", batch is None, fingerprint(batch))
        if seen.count(seen[0]) == len(seen):
            return batch
        if not self._has_differed and self._team.any("the next batch", _is_sharded(self._dataset)):
            raise _differs("The dataset gives each worker other rows")
        self._has_differed = True
        if len({has_ended for has_ended, _ in seen}) > 1:
            raise _differs("The data has ended on only some of the workers")
        if self._team.is_leader:
            say_once("the workers read different batches, as after a shuffle with no seed, so all train on this one's")
        return self._team.follow(batch)

    def _join(self, batch: Any) -> Any:
        parts = [part for part in self._team.collect("the next batch", batch) if part is not None]
        return tf.nest.map_structure(_concatenate, *parts) if parts else None


def _concatenate(*parts: Any) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
    if isinstance(parts[0], tf.Tensor) and len({tuple(part.shape[1:]) for part in parts}) > 1:
        raise KerasError(
            f"The workers' parts of a batch have the shapes {', '.join(str(part.shape) for part in parts)}, "
            "which do not make one batch. Pad them to a fixed length."
        )
    return None if parts[0] is None else tf.concat(parts, 0)


def _is_sharded(dataset: Any) -> bool:
    return any(op in type(dataset).__name__ for op in _SHARDING_OPS) or any(map(_is_sharded, dataset._inputs()))


class _BatchIterator:
    def __init__(self, own: Any, agree: Function) -> None:
        self.element_spec = own.element_spec
        self._own = own
        self._agree = agree

    def __iter__(self) -> _BatchIterator:
        return self

    def __next__(self) -> Any:
        if (batch := self._agree(as_tensors(next(self._own, None)))) is None:
            raise StopIteration
        return batch


def as_tensors(batch: Any) -> Any:
    def convert(leaf: Any) -> Any:
        # Keras carries an input that is None through tf.data as an empty Optional.
        if leaf is None or isinstance(leaf, tf.experimental.Optional):
            return None
        return leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)

    return tf.nest.map_structure(convert, batch)
