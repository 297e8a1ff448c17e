"""A model's `train_step` or `test_step` as a function of the global batch."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute import values_util

from . import loss, metrics
from .messages import KerasError, say_once
from .replacing import Function, replaced_for_now
from .session import Session, outside_any_scope
from .sharing.rows import CannotShare
from .sharing.tracer import Tracer

_thread = threading.local()
AS_TRACED = "as traced"


def being_traced() -> Step | None:
    return getattr(_thread, "step", None)


class Step:
    """In a session that trains, each worker computes on its own rows."""

    def __init__(self, session: Session, function: Function) -> None:
        self.model = session.model
        self.static_rows: int | None = None
        self._strategy = session.strategy
        self._team = session.team if session.trains else None
        self._function = function
        self._can_split = bool(self._team)
        # By whether it splits the rows.
        self._graphs: dict[bool, Any] = {}
        self._exchanges = 0
        self._has_made_variables = False

    def __call__(self, session: Session, batch: Any, static_rows: int | str | None) -> Any:
        """`static_rows` is the batch size that Keras would know as it traces the step."""
        if not self.model.built:
            self._build(batch)
        if self.model.run_eagerly:
            return self._run_eagerly(session, batch)
        sizes = [len(leaf) if _has_rows(leaf) else 0 for leaf in tf.nest.flatten(batch)]
        rows = next(filter(None, sizes), 0)
        # Some of TensorFlow's kernels give garbage for an empty batch, so no worker may be left with one.
        splits = self._can_split and rows >= session.team.size
        if self._can_split and not splits and True in self._graphs and static_rows == AS_TRACED:
            static_rows = None
        arguments = batch, tuple(size == rows > 0 for size in sizes), static_rows
        try:
            graph = self._graphs.get(splits) or self._new_graph(session, splits, arguments)
            if session.needs_aligning:
                session.align()
            return graph(*arguments)
        except CannotShare as obstacle:
            self._can_split = False
            logs = self(session, batch, static_rows)
            self._say_unshared(str(obstacle))
            return logs

    def _new_graph(self, session: Session, splits: bool, arguments: tuple[Any, ...]) -> Any:
        def step(batch: Any, has_rows: tuple[bool, ...], static_rows: Any) -> Any:
            return self._trace(batch, has_rows, static_rows, splits)

        # The first trace makes the variables of the optimizer and the metrics. As in tf.function, it is then redone.
        for _ in range(2):
            self._has_made_variables = False
            graph = tf.function(step, autograph=False, reduce_retracing=True)
            graph.get_concrete_function(*arguments)
            if not self._has_made_variables:
                break
        metrics.use_own_copies(self.model)
        if self._team:
            self._team.meet(f"a step with {self._exchanges} exchanges")
            session.needs_aligning = True
        return self._graphs.setdefault(splits, graph)

    def _say_unshared(self, reason: str) -> None:
        if self._team and self._team.is_leader:
            say_once(f"every worker computes the whole batch, because of {reason}. The result is right, but no faster")

    def _build(self, batch: Any) -> None:
        """In the scope, so that a loop of the script's own finds mirrored variables afterwards."""
        if self.model._distribute_strategy and self._team and not self._graphs:
            with self._strategy.scope(), contextlib.suppress(Exception):
                inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
                specs = tf.nest.map_structure(lambda one: keras.KerasTensor(one.shape, one.dtype.name), inputs)
                keras.src.backend.compute_output_spec(self.model, specs)

    def _run_eagerly(self, session: Session, batch: Any) -> Any:
        loss.refuse_kept_number(self._function)
        self._say_unshared("run_eagerly")
        logs = self._call(batch)
        metrics.use_own_copies(self.model)
        if self._team:
            # Nothing else keeps the workers alike, should the step draw numbers with no seed.
            session.align()
        return self._team.follow(logs) if self._team else logs

    def _trace(self, batch: Any, has_rows: tuple[bool, ...], static_rows: Any, splits: bool) -> Any:
        first = next((leaf for leaf, is_batch in zip(tf.nest.flatten(batch), has_rows, strict=True) if is_batch), None)
        self.static_rows = getattr(first, "shape", [None])[0] if static_rows == AS_TRACED else static_rows
        _thread.step = self
        try:
            with outside_any_scope(), tf.variable_creator_scope(self._create_at_once):
                return self._trace_shared(batch, has_rows, splits) if self._team else self._call(batch)
        except (KerasError, CannotShare):
            raise
        except Exception as error:
            if not splits:
                raise
            # If the fault is the script's, it shows again on the whole batch.
            raise CannotShare(f"code that needs to know its size ({type(error).__name__})") from None
        finally:
            _thread.step = None

    def _create_at_once(self, create: Function, **options: Any) -> Any:
        """A variable that waited for the end of its trace would have no value if that trace is given up."""
        self._has_made_variables = True
        with tf.init_scope():
            return create(**options)

    def _call(self, batch: Any) -> Any:
        with loss.as_one_replica(self._strategy, self._strategy.extended._num_workers), _own_copies():
            return self._function(batch)

    def _trace_shared(self, batch: Any, has_rows: tuple[bool, ...], splits: bool) -> Any:
        assert self._team
        tracer = Tracer(self._team, splits)
        leaves, split = tf.nest.flatten(batch), None
        for index in (index for index, is_batch in enumerate(has_rows) if is_batch):
            leaf = leaves[index]
            if splits and leaf.dtype != tf.string:
                leaves[index] = (
                    tracer.shares.own(leaf, split) if split else tracer.shares.split_afresh(leaf, may_be_one=False)
                )
                split = tracer.shares.split_of(leaves[index])
            elif splits or self.static_rows is None:
                # As Keras would trace it. What is made from text is then split where the work begins.
                leaves[index] = tf.compat.v1.placeholder_with_default(leaf, [None, *leaf.shape[1:]])
        with tracer.tracing():
            logs = tracer.whole(self._call(tf.nest.pack_sequence_as(batch, leaves)))
        self._exchanges = tracer.shares.exchanges
        return logs


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank)


def _own_copies() -> contextlib.AbstractContextManager[None]:
    """This is how TensorFlow itself has distributed variables act as plain ones, when it exports a model."""
    return replaced_for_now(values_util, "is_saving_non_distributed", lambda _: True)
