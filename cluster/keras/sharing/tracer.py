"""Sees each op of a step as it is made, and gives it split or whole inputs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import custom_gradient, gen_array_ops, gradients_util
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for

from ..replacing import Function, making_ops_with, replaced_for_now
from ..team import Team
from .gradients import averaged, gradients
from .op_rules import RULES, Op
from .rewrites import REWRITES, Rewrite
from .rows import CannotShare, Shares

# Where the work of a model is, and the input that has the batch. Rows that had to be made whole are split again here.
_HEAVY_OPS = {
    **dict.fromkeys(["BatchMatMulV2", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "Einsum", "MatMul"], 0),
    **dict.fromkeys(["Conv2DBackpropInput", "Conv3DBackpropInputV2"], 2),
}
# Their gradients are recorded against the inputs that they were called with, which must therefore stay.
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# TensorFlow's own custom gradients that work value by value. An optimizer uses the last in every step.
_LINEAR_GRADIENTS = {
    "tensorflow.python.ops.nn_impl": ("swish_impl",),
    "tensorflow.python.distribute.distribute_lib": ("grad_wrapper",),
}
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
        self._is_vectorizing = False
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
                (custom_gradient, "_graph_mode_decorator", self._custom_gradient),
                (parallel_for, "_pfor_impl", self._vectorize),
                (tf, "vectorized_map", self._vectorized_map),
                (tf.__internal__.function.Function, "__call__", self._call_function),
            ]
            for replacement in replacements:
                stack.enter_context(replaced_for_now(*replacement))
            stack.enter_context(making_ops_with(self._make_op, self._graph))
            _thread.tracer = self
            stack.callback(delattr, _thread, "tracer")
            try:
                yield
            finally:
                # Keras may have caught it, or put its own words around it.
                if self._obstacle:
                    raise self._obstacle from None
        self.shares.check()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For our own ops, and for code that is known to work row by row."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        except CannotShare as obstacle:
            self._obstacle = self._obstacle or CannotShare(str(obstacle))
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
        if self.splits and not self._is_vectorizing and op_type in _HEAVY_OPS and not any(map(shares.split_of, inputs)):
            batch = inputs[index := _HEAVY_OPS[op_type]]
            if batch.shape.rank and batch.shape[0] is None:
                inputs[index] = shares.split_afresh(batch)
        splits = {index: split for index, tensor in enumerate(inputs) if (split := shares.split_of(tensor))}
        if not splits:
            return Rewrite(inputs)
        if self._is_vectorizing:
            raise CannotShare("a vectorized loop over the batch")
        if op_type in _CALLS:
            raise CannotShare("a saved function")
        if op_type == "IdentityN":
            return Rewrite(inputs)
        if all(tensor.shape.rank is not None for tensor in inputs):
            # The one that would cost most to make whole.
            lead = max(
                splits,
                key=lambda i: (
                    not splits[i].rows.may_be_one,
                    not shares.is_whole_at_hand(inputs[i]),
                    inputs[i].shape.rank,
                    -i,
                ),
            )
            op, split = Op(op_type, inputs, attrs, lead, splits[lead].axis), splits[lead]
            if op_type in RULES and (plan := RULES[op_type](op)):
                if plan.may_broadcast:
                    split = shares.broadcast(split, [(inputs[index], axis) for index, axis in plan.inputs.items()])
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
        if not self.is_active or self._is_vectorizing:
            if current() is self and not self.is_paused:
                self.give_up("a gradient in a loop or a branch")
            return original(tape, target, sources, output_gradients, **options)

        def compute(targets: Any, starts: Any) -> Any:
            return original(tape, targets, sources, starts, **options)

        with self.paused():
            if not self.splits:
                return averaged(self.shares, compute(target, output_gradients), sources)
            return gradients(self.shares, compute, target, sources, output_gradients)

    def _custom_gradient(self, original: Function, function: Function, *arguments: Any) -> Any:
        """It would get a worker's part of the gradient, and may clip it or mix its rows."""
        if current() is self and function.__name__ not in _LINEAR_GRADIENTS.get(function.__module__, ()):
            self.give_up(f"the custom gradient of {function.__name__}")
        return original(function, *arguments)

    def _vectorize(self, original: Function, *arguments: Any, **options: Any) -> Any:
        """The body is traced into the step's own graph and then rewritten, which no exchange survives."""
        was_vectorizing, self._is_vectorizing = self._is_vectorizing, self._is_vectorizing or self.is_active
        try:
            return original(*arguments, **options)
        finally:
            self._is_vectorizing = was_vectorizing

    def _vectorized_map(self, original: Function, fn: Function, elems: Any, *arguments: Any, **options: Any) -> Any:
        return original(fn, self.whole(elems) if self.is_active else elems, *arguments, **options)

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
