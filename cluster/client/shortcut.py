"""Tries a small call on the caller's own thread, which saves the way to a worker thread and back.

Only calls that are safe to repeat. One that fails or takes long gives None, and is then made in the ordinary way,
which can wait, be cancelled and explain an error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cluster.client.link import Link
from cluster.client.requests import PREVIEW_BYTES
from cluster.client.session import Session
from cluster.client.tensor import Tensor
from cluster.client.transfer import Value, fits_an_answer
from cluster.native.dtypes import Array, DType
from cluster.native.handles import ArrayHandle
from cluster.native.library import NativeError
from cluster.native.ops import BoundOp, effects
from cluster.native.shapes import foresee
from cluster.topology.names import Device

_PATIENCE_SECONDS = 0.02
_MAX_STRINGS = 2**10
_TEXT_BYTES = 2**17


def fetch(session: Session, tensor: Tensor) -> Array | None:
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


def run(session: Session, op: BoundOp, device: Device, tensors: Sequence[Tensor], preview: bool) -> list[Value] | None:
    inputs = [tensor.value for tensor in tensors if not tensor.producer]
    if session.options.asynchronous or any(effects(op.type)) or len(inputs) < len(tensors):
        return None
    if not (link := _link(session, device)):
        return None
    is_explicit = session.connection.settings.explicit_placement
    for value in inputs:
        is_at_hand = (value.device, value.life) == (device, link.life) or (
            isinstance(value.handle, ArrayHandle) and not is_explicit
        )
        if not (is_at_hand and value.dtype.is_plain and value.byte_size <= PREVIEW_BYTES):
            return None
    expected = foresee(op, tuple([value.shape for value in inputs]))
    # If an attempt that was given up finishes all the same, its outputs may stay on the task.
    if not expected or not all(spec.fits(PREVIEW_BYTES) for spec in expected):
        return None
    try:
        outputs = link.execute(op, [value.handle for value in inputs], expected if preview else (), _PATIENCE_SECONDS)
    except NativeError:
        return None
    return [Value(h, dtype, h.shape(), device, link.life) for h, dtype in zip(outputs, op.outputs, strict=True)]


def _link(session: Session, device: Device) -> Link | None:
    if session.is_closed or device.task == session.name or device.unit != "CPU:0":
        return None
    return session.connection.link(session.view.state(), device.task)
