"""The few places in Keras's own layers and losses where sharing by rows needs help."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from . import step
from .replacing import Function, replaces
from .sharing import tracer
from .sharing.rows import with_item

_DROPOUT_MASKS = ("_dropout_mask", "_recurrent_dropout_mask")


@replaces(*(f"keras.layers:{layer}.inner_loop" for layer in ("RNN", "LSTM", "GRU")))
def _loop_over_own_rows(
    original: Function, self: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    """A loop would get whole inputs, but Keras's own cells are known to work row by row."""
    tracing = tracer.current()
    parts = self._flatten_layers() if tracing and tracing.is_active and tracing.splits and not self.stateful else ()
    if not (tracing and parts and all(type(part).__module__.startswith("keras.src.") for part in parts)):
        return original(self, sequences, initial_state, mask, training)
    shares = tracing.shares
    with tracing.paused():
        split: Any = shares.split_of(sequences)
        if not split or split.axis:
            split = shares.split_of(sequences := shares.split_afresh(shares.whole(sequences)))

        def own(values: Any) -> Any:
            return tf.nest.map_structure(lambda one: one if one is None else shares.own(one, split), values)

        def mark(output: Any) -> Any:
            # A state may come out as it went in, and the loop may have lost what is known of the shape.
            return shares.mark(tf.ensure_shape(output, with_item(list(output.shape), 0, None)), split)

        for part in parts:
            for name in _DROPOUT_MASKS:
                if getattr(part, name, None) is not None:
                    setattr(part, name, own(getattr(part, name)))
        return tf.nest.map_structure(mark, original(self, sequences, own(initial_state), own(mask), training))


@replaces("keras.layers:BatchNormalization._moments")
def _synchronize_once(original: Function, self: Any, *arguments: Any) -> Any:
    """Its moments are those of the global batch in any case, and its own way has a custom gradient."""
    asked, self.synchronized = self.synchronized, self.synchronized and not tracer.current()
    try:
        return original(self, *arguments)
    finally:
        self.synchronized = asked


@replaces("keras.random:SeedGenerator.next")
def _draw_for_the_global_batch(original: Function, self: Any, *arguments: Any, **keywords: Any) -> Any:
    if (tracing := tracer.current()) and tracing.is_paused:
        tracing.give_up("random numbers inside a loop")
    return original(self, *arguments, **keywords)


@replaces("keras.metrics:Mean.update_state")
def _weigh_as_one_process(original: Function, self: Any, values: Any, sample_weight: Any = None) -> Any:
    """Keras weighs the loss of each output by the batch's static size, which a worker's rows do not have."""
    if sample_weight is None and (traced := step.being_traced()):
        losses: list[keras.Metric] = getattr(traced.model._compile_loss, "metrics", [])
        if any(self is metric for metric in losses):
            sample_weight = traced.static_rows
    return original(self, values, sample_weight)
