"""Quicker ways for small calls that are safe to repeat.

An attempt that fails or takes long changes nothing. The call is then made in the ordinary way, which can wait, be
cancelled and explain an error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from cluster.client.link import Batch, Link
from cluster.client.requests import PREVIEW_BYTES
from cluster.client.session import Session
from cluster.client.tensor import Tensor
from cluster.client.transfer import Value, fits_an_answer
from cluster.native.dtypes import Array, DType
from cluster.native.handles import ArrayHandle, Handle
from cluster.native.library import NativeError
from cluster.native.ops import BoundOp
from cluster.native.shapes import Spec, foresee
from cluster.topology.names import Device

_PATIENCE_SECONDS = 0.02
_MAX_STRINGS = 2**10
_TEXT_BYTES = 2**17
_LOOK_AHEAD_CALLS = 64
# Looking on would cost an op whose followers must all wait more than its RPC does.
_MAX_MISSES = 8


class Plan:
    """An op without effects. `early` holds its outputs if they were computed ahead of its call."""

    def __init__(self, op: BoundOp, device: Device, tensors: Sequence[Tensor]) -> None:
        self.op = op
        self.device = device
        self.tensors = tensors
        self.early: list[Value] = []


def fetch(session: Session, tensor: Tensor) -> Array | None:
    """On the caller's thread, which saves the way to a worker thread and back."""
    if tensor.producer:
        return None
    value = tensor.value
    count = math.prod(value.shape)
    is_text = value.dtype is DType.string and 0 < count <= _MAX_STRINGS
    link = _link(session, value.device) if is_text or fits_an_answer(value) else None
    if not link or link.life != value.life:
        return None
    try:
        if is_text:
            return link.fetch_strings(value.handle, value.shape, _TEXT_BYTES // count, _PATIENCE_SECONDS)
        return link.fetch(value.handle, value.dtype, value.shape, _PATIENCE_SECONDS)
    except NativeError:
        return None


def run(session: Session, planned: Plan, preview: bool) -> list[Value] | None:
    """On the caller's thread."""
    if session.options.asynchronous or any(tensor.producer for tensor in planned.tensors):
        return None
    inputs, link = [tensor.value for tensor in planned.tensors], _link(session, planned.device)
    if not link or not (expected := _foresee_small(session, link, planned, inputs)):
        return None
    batch = Batch(link)
    outputs = _values(batch.add(planned.op, [value.handle for value in inputs]), expected, planned.device, link)
    return outputs if _try(batch, expected if preview else (), outputs) else None


def run_ahead(session: Session, link: Link, first: Plan) -> list[Value] | None:
    """The outputs of an asynchronous call. Those written after it that need nothing else go in the same request."""
    if first.early:
        return first.early if first.early[0].life == link.life else None
    waiting = [call for call in session.scheduler.snapshot(_LOOK_AHEAD_CALLS) if not (call.is_started or call.is_done)]
    later = [plan for call in waiting if (plan := call.plan) and plan.device == first.device and not plan.early]
    batch, computed, last = Batch(link), dict[Plan, list[Value]](), cast(Sequence[Spec], ())
    for tried, planned in enumerate([first, *later] if later else []):
        inputs = [value for tensor in planned.tensors if (value := _at_hand(tensor, computed))]
        if len(inputs) == len(planned.tensors) and (expected := _foresee_small(session, link, planned, inputs)):
            handles = batch.add(planned.op, [value.handle for value in inputs])
            computed[planned], last = _values(handles, expected, planned.device, link), expected
        elif not computed or tried - len(computed) >= _MAX_MISSES:
            break
    if len(computed) < 2:
        return None
    if _try(batch, last, [value for values in computed.values() for value in values]):
        for planned, values in computed.items():
            planned.early = values
    else:
        # Or each would try again with all that follow it.
        for call in waiting:
            call.plan = None if call.plan in computed else call.plan
    return first.early


def _at_hand(tensor: Tensor, computed: dict[Plan, list[Value]]) -> Value | None:
    if not (producer := tensor.producer):
        return tensor.value
    planned = None if producer.is_done else producer.plan
    outputs = planned and (planned.early or computed.get(planned))
    return outputs[tensor.index] if outputs else None


def _foresee_small(session: Session, link: Link, planned: Plan, inputs: Sequence[Value]) -> Sequence[Spec] | None:
    """The op's outputs, if they and its inputs are all small, and no input has to be brought over first."""
    may_enclose = not session.connection.settings.explicit_placement
    for value in inputs:
        is_there = (value.device, value.life) == (planned.device, link.life)
        if not (is_there or (may_enclose and isinstance(value.handle, ArrayHandle))):
            return None
        if not value.dtype.is_plain or value.byte_size > PREVIEW_BYTES:
            return None
    expected = foresee(planned.op, tuple([value.shape for value in inputs]))
    # If an attempt that was given up finishes all the same, its outputs may stay on the task.
    return expected if expected and all(spec.fits(PREVIEW_BYTES) for spec in expected) else None


def _values(handles: Sequence[Handle], specs: Sequence[Spec], device: Device, link: Link) -> list[Value]:
    return [
        Value(handle, spec.dtype, cast(tuple[int, ...], spec.shape), device, link.life)
        for handle, spec in zip(handles, specs, strict=True)
    ]


def _try(batch: Batch, previewed: Sequence[Spec], outputs: Sequence[Value]) -> bool:
    try:
        batch.send(previewed, _PATIENCE_SECONDS)
    except NativeError:
        return False
    # Some of TensorFlow's shape functions disagree with their kernels.
    return all(value.handle.shape() == value.shape for value in outputs)


def _link(session: Session, device: Device) -> Link | None:
    if session.is_closed or device.task == session.name or device.unit != "CPU:0":
        return None
    return session.connection.link(session.view.state(), device.task)
