"""Computes small asynchronous ops ahead of their calls, many in one request.

Only ops without effects. If the request fails, each call then runs its op itself, and so gets its own error.
"""

from collections.abc import Sequence
from typing import cast

from cluster.client.calls.scheduler import Call
from cluster.client.session.session import Session
from cluster.client.transport.courier import Batch, Courier
from cluster.client.transport.value import Value
from cluster.client.values.node import Result
from cluster.native.handles import ArrayHandle
from cluster.native.library import NativeError
from cluster.native.ops import BoundOp
from cluster.native.shapes import Spec, foresee
from cluster.topology.names import Device

_CALLS = 64
# Looking on would cost an op whose followers must all wait more than its RPC does.
_MAX_MISSES = 8
# No result is ready before the last, so a batch takes only ops that will be quick.
_SMALL_BYTES = 2**14


class Batchable:
    """An op without effects. `early` holds its outputs if they were computed ahead of its call."""

    def __init__(self, op: BoundOp, device: Device, tensors: Sequence[Result]) -> None:
        self.op = op
        self.device = device
        self.tensors = tensors
        self.early: list[Value] = []


def of(call: Call) -> Batchable | None:
    return call.batchable if isinstance(call.batchable, Batchable) else None


def run(session: Session, courier: Courier, first: Batchable) -> list[Value] | None:
    """The outputs of `first`, if it can share a request with ops written after it, or has already."""
    if first.early:
        return first.early if first.early[0].life == courier.life else None
    waiting = [call for call in session.scheduler.snapshot(_CALLS) if not (call.is_started or call.is_done)]
    later = [plan for call in waiting if (plan := of(call)) and plan.device == first.device and not plan.early]
    batch, computed, last = Batch(courier), dict[Batchable, list[Value]](), cast(Sequence[Spec], ())
    may_enclose = not session.connection.settings.explicit_placement
    for tried, plan in enumerate([first, *later] if later else []):
        inputs = [value for tensor in plan.tensors if (value := _at_hand(tensor, computed))]
        if len(inputs) == len(plan.tensors) and (expected := _foresee_small(plan, inputs, courier, may_enclose)):
            handles = batch.add(plan.op, [value.handle for value in inputs])
            computed[plan] = [
                Value(handle, spec.dtype, cast(tuple[int, ...], spec.shape), plan.device, courier.life)
                for handle, spec in zip(handles, expected, strict=True)
            ]
            last = expected
        elif not computed or tried - len(computed) >= _MAX_MISSES:
            break
    if len(computed) < 2:
        return None
    if _succeeds(batch, last, [value for values in computed.values() for value in values]):
        for plan, values in computed.items():
            plan.early = values
    else:
        # Or each would try again with all that follow it.
        for call in waiting:
            if call.batchable in computed:
                call.batchable = None
    return first.early


def _at_hand(tensor: Result, computed: dict[Batchable, list[Value]]) -> Value | None:
    if not (producer := tensor.producer):
        return tensor.value
    plan = None if producer.is_done else of(producer)
    outputs = plan and (plan.early or computed.get(plan))
    return outputs[tensor.index] if outputs else None


def _foresee_small(
    plan: Batchable, inputs: Sequence[Value], courier: Courier, may_enclose: bool
) -> Sequence[Spec] | None:
    """The op's outputs, if they and its inputs are all small, and no input has to be brought over first."""
    for value in inputs:
        is_there = (value.device, value.life) == (plan.device, courier.life)
        if not (is_there or (may_enclose and isinstance(value.handle, ArrayHandle))):
            return None
        if not value.dtype.is_plain or value.byte_size > _SMALL_BYTES:
            return None
    expected = foresee(plan.op, tuple([value.shape for value in inputs]))
    return expected if expected and all(spec.fits(_SMALL_BYTES) for spec in expected) else None


def _succeeds(batch: Batch, last: Sequence[Spec], outputs: Sequence[Value]) -> bool:
    try:
        batch.send(last)
    except NativeError:
        return False
    # Later ops were checked against the foreseen shapes, and a shape function may disagree with its kernel.
    return all(value.handle.shape() == value.shape for value in outputs)
