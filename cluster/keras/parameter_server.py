"""Under ParameterServerStrategy the chief reads the data, and schedules a step on some worker for each batch."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from . import data, session
from .messages import KerasError, say_once
from .replacing import Function, replaced_for_now, replaces
from .session import Session


def _coordinator(strategy: Any) -> Any:
    # There is one for each strategy, which the script may have made already.
    return tf.distribute.coordinator.ClusterCoordinator(strategy)


class RemoteStep:
    """Returns the logs of the latest step that has finished."""

    def __init__(self, made_in: Session, function: Function) -> None:
        if getattr(made_in.model.optimizer, "gradient_accumulation_steps", None):
            raise KerasError(
                "Steps on parameter servers overlap, so they cannot accumulate gradients. Use a larger batch."
            )
        if made_in.model.run_eagerly:
            say_once("run_eagerly is ignored, since a step runs on another task")
        self._model = made_in.model
        self._strategy = made_in.strategy
        self._function = function
        self._graph = tf.function(self._trace, autograph=False, reduce_retracing=True)
        self._under_way = collections.deque[Any]()
        # Enough that no worker waits for its next batch, and few enough that the chief's memory does not grow.
        self._most_under_way = 2 * self._strategy.extended._num_workers
        self._logs = None

    def __call__(self, iterator: Any) -> Any:
        batches = list(itertools.islice(iterator, self._model.steps_per_execution))
        if not batches:
            raise StopIteration
        for batch in map(data.as_tensors, batches):
            self._under_way.append(_coordinator(self._strategy).schedule(self._graph, args=(batch,)))
        # A call such as `train_on_batch`, which gives no dataset, needs the logs of its own batch.
        allowed = self._most_under_way if self._logs is not None and hasattr(iterator, "element_spec") else 0
        while len(self._under_way) > allowed:
            self._logs = self._under_way.popleft().get()
        return self._logs

    def _trace(self, batch: Any) -> Any:
        with replaced_for_now(keras.src.backend.Variable, "_direct_assign", _add_in_place):
            return self._strategy.run(self._function, args=(batch,))


def _add_in_place(assign: Function, variable: Any, value: Any) -> None:
    """Keras adds to a variable by reading and then writing it, which loses what another worker adds in between."""
    if tf.is_symbolic_tensor(value) and value.op.type == "AddV2":
        for read, increment in itertools.permutations(value.op.inputs):
            if _reads(read, variable):
                variable.value.assign_add(tf.broadcast_to(increment, variable.shape))
                return
    assign(variable, value)


def _reads(tensor: Any, variable: Any) -> bool:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return bool(tensor.op.type == "ReadVariableOp" and tensor.op.inputs[0] is tensor.graph.capture(variable.handle))


@replaces("keras.src.backend.tensorflow.trainer:TFEpochIterator.catch_stop_iteration")
@contextlib.contextmanager
def _finish_the_epoch(original: Function, self: Any) -> Iterator[None]:
    """Every step must have counted before Keras reads the metrics."""
    with original(self):
        yield
    if (current := session.current()) and not current.is_mirrored:
        _coordinator(current.strategy).join()


@replaces("keras.src.backend:Variable._initialize")
def _keep_in_one_piece(original: Function, self: Any, value: Any) -> Any:
    extended = tf.distribute.get_strategy().extended
    if not (partitioner := getattr(extended, "_variable_partitioner", None)):
        return original(self, value)
    say_once("Keras 3 cannot use a variable that is partitioned, so each of its own lies whole on one parameter server")
    extended._variable_partitioner = None
    try:
        return original(self, value)
    finally:
        extended._variable_partitioner = partitioner
