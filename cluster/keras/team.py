"""The workers of a MultiWorkerMirroredStrategy, and what they tell each other. All of them must make each call."""

from __future__ import annotations

import functools
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .messages import KerasError

# The collective of every meeting has one shape, so that workers at different places find out instead of hanging.
_MEETING_WIDTH = 3


def strategy_of(model: Any) -> Any:
    """The strategy under which the model runs, if that has other processes in it."""
    strategy = getattr(model, "_distribute_strategy", None) or tf.distribute.get_strategy()
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return strategy if strategy.extended._num_workers > 1 else None
    return strategy if isinstance(strategy, tf.distribute.ParameterServerStrategy) else None


@functools.cache
def team_of(strategy: Any) -> Team:
    return Team(strategy)


def fingerprint(values: Any) -> int:
    """Of the shapes and contents of a structure of tensors."""
    number = 0
    for tensor in filter(tf.is_tensor, tf.nest.flatten(values, expand_composites=True)):
        content = tf.raw_ops.Fingerprint(data=tf.reshape(tensor, [1, -1]), method="farmhash64")
        number = zlib.crc32(content.numpy().tobytes() + str(tensor.shape).encode(), number)
    return number


class Team:
    """The *leader* is the chief, or else worker 0."""

    def __init__(self, strategy: Any) -> None:
        extended = strategy.extended
        if len(extended.worker_devices) > 1:
            raise KerasError(
                "Keras 3 across workers takes one device a worker. Start a worker for each GPU, as with --gpus 1."
            )
        self.size: int = extended._num_workers
        self.rank: int = extended._id_in_cluster
        self.is_leader = self.rank == 0
        self._on_device = extended._cross_device_ops._launchers[0]
        self._on_host = extended._host_cross_device_ops._launchers[0]
        self._options = extended._communication_options
        self._ring = tf.distribute.experimental.CommunicationOptions(
            implementation=tf.distribute.experimental.CommunicationImplementation.RING
        )
        self.seed: int = self.follow(int(np.random.default_rng().integers(1, 2**31)))

    def sum(self, tensor: Any) -> Any:
        """In a graph."""
        if isinstance(tensor, tf.IndexedSlices):
            return self._on_device.all_reduce_indexed_slices(tensor, self._options)
        return self._on_device.all_reduce(tensor, None, self._options)

    def meet(self, place: str, *numbers: int) -> list[list[int]]:
        """Each worker's `numbers`. Raises on all of them unless all are at the same `place`."""
        table = np.zeros([self.size, _MEETING_WIDTH], np.int64)
        table[self.rank, : 1 + len(numbers)] = zlib.crc32(place.encode()), *numbers
        table = self._add_up(table)
        if len(set(table[:, 0])) > 1:
            places = "; ".join(f"worker {rank} is at {one}" for rank, one in enumerate(self.collect("a stop", place)))
            raise KerasError(f"The workers are out of step: {places}. All must call fit alike, on as much data.")
        return [row[1 : 1 + len(numbers)] for row in table.tolist()]

    def any(self, place: str, answer: bool) -> bool:
        return any(theirs for (theirs,) in self.meet(place, answer))

    def collect(self, place: str, value: Any) -> list[Any]:
        """Each worker's `value`."""
        data = pickle.dumps(value)
        ends = np.cumsum([0, *(-(-size // 8) * 8 for (size,) in self.meet(place, len(data)))])
        buffer = np.zeros(ends[-1], np.uint8)
        buffer[ends[self.rank] :][: len(data)] = np.frombuffer(data, np.uint8)
        buffer = self._add_up(buffer.view(np.int64)).view(np.uint8)
        return [pickle.loads(buffer[start:].data) for start in ends[:-1]]

    def follow(self, value: Any) -> Any:
        """The leader's `value`."""
        return self.collect("a word from the leader", value if self.is_leader else None)[0]

    def align(self, variables: Sequence[Any]) -> None:
        """Give all the leader's values. One may have loaded weights alone, or have drawn its own."""
        values = [tf.convert_to_tensor(variable) for variable in variables]
        seen = self.meet(f"a model with {len(values)} variables", fingerprint(values))
        if seen.count(seen[0]) < self.size:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(self.follow(value))

    def _add_up(self, numbers: Any) -> Any:
        with tf.device(self._on_host._device):
            return self._on_host.all_reduce(tf.constant(numbers), None, self._ring).numpy()
