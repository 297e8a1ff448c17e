"""Sees each op of a step as it is made, and gives it split or whole inputs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_array_ops, gradients_util

from ..replacing import Function, making_ops_with, replaced_for_now
from ..team import Team
from .gradients import gradients
from .op_rules import RULES, Op
from .rewrites import REWRITES, Rewrite
from .rows import CannotShare, Shares

# Where the work of a model is, and the input that has the batch. Rows that had to be made whole are split again here.
_HEAVY_OPS = {
    **dict.fromkeys(["BatchMatMulV2", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "Einsum", "MatMul"], 0),
    **dict.fromkeys(["Conv2DBackpropInput", "Conv3DBackpropInputV2"], 2),
}
# Their gradients are recorded against the inputs that they were called with, which must therefore stay.
_CALLS = ("PartitionedCall", "StatefulPartitionedCall", "IdentityN")
_thread = threading.local()


def current() -> Tracer | None:
    return getattr(_thread, "tracer", None)


class Tracer:
    """Without `splits`, every worker computes on the whole batch, and the gradients are averaged."""

    def __init__(self, team: Team, splits: bool) -> None:
        self.shares = Shares(team)
        self.splits = splits
        self.is_paused = False
        self._graph = tf.compat.v1.get_default_graph()
        self._obstacle: CannotShare | None = None

    @property
    def is_active(self) -> bool:
        """Not in the body of a loop or a branch. That is traced first, and its op then gets whole inputs."""
        return not self.is_paused and not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is self._graph

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            replacements: list[tuple[object, str, Function]] = [
                (gen_array_ops, "shape", self._shape),
                (gen_array_ops, "size", self._size),
                (tf.GradientTape, "gradient", self._gradient),
                (gradients_util, "_GradientsHelper", self._symbolic_gradient),
                (tf.__internal__.function.Function, "__call__", self._call_function),
            ]
            for replacement in replacements:
                stack.enter_context(replaced_for_now(*replacement))
            stack.enter_context(making_ops_with(self._make_op, self._graph))
            _thread.tracer = self
            stack.callback(delattr, _thread, "tracer")
            yield
        if self._obstacle:
            raise self._obstacle
        self.shares.check()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For our own ops, and for code that is known to work row by row."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        except CannotShare as obstacle:
            # Keras catches errors in places, and carries on.
            self._obstacle = self._obstacle or obstacle
            raise
        finally:
            self.is_paused = was_paused

    def give_up(self, reason: str) -> None:
        if self.splits:
            with self.paused():
                raise CannotShare(reason)

    def whole(self, values: Any) -> Any:
        with self.paused():
            return tf.nest.map_structure(self.shares.whole, values, expand_composites=True)

    def _make_op(
        self,
        make: Function,
        op_type: str,
        inputs: Sequence[Any],
        dtypes: Any = None,
        input_types: Any = None,
        name: Any = None,
        attrs: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if self.is_paused:
            return make(op_type, inputs, dtypes, input_types, name, attrs, *rest, **options)
        if attrs and "seed2" in attrs and not (attrs["seed"].i or attrs["seed2"].i):
            # An op with no seed would draw other numbers on each worker.
            attrs["seed"].i, attrs["seed2"].i = self.shares.team.seed, hash((self._graph.version, len(op_type)))
        with self.paused():
            rewrite = self._rewrite(op_type, list(inputs), attrs or {})
        op = make(op_type, rewrite.inputs, dtypes, input_types, name, attrs, *rest, **options)
        for output, source in zip(op.outputs, rewrite.inputs if op_type == "IdentityN" else op.outputs, strict=True):
            if split := rewrite.split or self.shares.split_of(source):
                self.shares.mark(output, split).set_shape(rewrite.shape)
        return op

    def _rewrite(self, op_type: str, inputs: list[Any], attrs: Mapping[str, Any]) -> Rewrite:
        shares = self.shares
        if self.splits and op_type in _HEAVY_OPS and not any(map(shares.split_of, inputs)):
            batch = inputs[index := _HEAVY_OPS[op_type]]
            if batch.shape.rank and batch.shape[0] is None:
                inputs[index] = shares.split_afresh(batch)
        splits = {index: split for index, tensor in enumerate(inputs) if (split := shares.split_of(tensor))}
        if not splits:
            return Rewrite(inputs)
        if op_type in _CALLS:
            # A custom gradient that sees nothing but rows, as that of silu does, works on any part of them.
            others = [tensor for index, tensor in enumerate(inputs) if index not in splits]
            if op_type != "IdentityN" or 0 not in splits or any(tf.get_static_value(one) is None for one in others):
                raise CannotShare("a saved function or a custom gradient")
            return Rewrite(inputs)
        if all(tensor.shape.rank is not None for tensor in inputs):
            # The one that would cost most to make whole.
            lead = max(splits, key=lambda i: (not shares.is_whole_at_hand(inputs[i]), inputs[i].shape.rank, -i))
            op, split = Op(op_type, inputs, attrs, lead, splits[lead].axis), splits[lead]
            if op_type in RULES and (plan := RULES[op_type](op)):
                parts = [
                    shares.own(tensor, split._replace(axis=plan.inputs[index]), plan.may_broadcast)
                    if index in plan.inputs
                    else shares.whole(tensor)
                    for index, tensor in enumerate(inputs)
                ]
                return Rewrite(parts, split._replace(axis=plan.output_axis))
            if op_type in REWRITES and (rewrite := REWRITES[op_type](op, split, shares)):
                return rewrite
        return Rewrite([shares.whole(tensor) for tensor in inputs])

    def _shape(self, original: Function, input: Any, out_type: Any = tf.int32, name: str | None = None) -> Any:
        """The step sees the global batch size, wherever it divides by it or makes a tensor of that size."""
        if not (self.is_active and self.shares.split_of(input)):
            return original(input, out_type, name)
        with self.paused():
            return tf.stack([tf.cast(size, out_type) for size in self.shares.whole_shape(input)])

    def _size(self, original: Function, input: Any, out_type: Any = tf.int32, name: str | None = None) -> Any:
        if self.is_active and self.shares.split_of(input):
            return tf.reduce_prod(tf.shape(input, out_type))
        return original(input, out_type, name)

    def _gradient(
        self, original: Function, tape: Any, target: Any, sources: Any, output_gradients: Any = None, **options: Any
    ) -> Any:
        if not self.is_active:
            if current() is self and not self.is_paused:
                self.give_up("a gradient in a loop or a branch")
            return original(tape, target, sources, output_gradients, **options)

        def compute(targets: Any, starts: Any) -> Any:
            return original(tape, targets, sources, starts, **options)

        with self.paused():
            return gradients(self.shares, compute, target, sources, output_gradients)

    def _symbolic_gradient(self, original: Function, *arguments: Any, **options: Any) -> Any:
        if self.is_active:
            self.give_up("tf.gradients")
        return original(*arguments, **options)

    def _call_function(self, original: Function, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Its ops become the step's own, unless it needs XLA."""
        if not self.is_active:
            return original(function, *arguments, **keywords)
        if self.splits and not function._jit_compile:
            return function.python_function(*arguments, **keywords)
        return original(function, *self.whole(arguments), **self.whole(keywords))
