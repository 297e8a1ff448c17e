"""Creates a variable, or opens a shared one."""

from __future__ import annotations

import secrets
import time
from typing import Any

import numpy as np

from cluster.client.arguments import Literal, Operand
from cluster.client.calls.scheduler import AbandonedError, Call
from cluster.client.engines.eager import Eager
from cluster.client.tensor import Tensor
from cluster.client.transport.courier import Batch
from cluster.client.transport.value import Value
from cluster.errors import CallError, Code, RemoteError
from cluster.native.dtypes import DType
from cluster.native.library import NativeError
from cluster.native.ops import BoundOp, bind, encode_attrs
from cluster.native.shapes import Spec
from cluster.topology.names import Device

# TensorFlow's name for "no name": such a resource is freed with its last handle.
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
# How the shape of a claim begins. No real variable has it.
_CLAIM_SHAPE = (0, 740_357)
_CLAIM_POLL_SECONDS = 0.001


def create_variable(
    engine: Eager, initial: Operand | None, dtype: DType, device: Device, shared_name: str | None
) -> tuple[Tensor, Spec]:
    """A shared variable that exists already keeps its value."""
    tensor = None if initial is None else engine.own(initial)

    def work(call: Call) -> tuple[Value, tuple[int, ...]]:
        creation = _Creation(engine, call, device, dtype, shared_name)
        if shared_name and creation.exists():
            shape = creation.shape()
        elif tensor is None:
            message = f"{device.task} has no variable with the shared name {shared_name!r}."
            raise RemoteError(message, Code.NOT_FOUND, device.task)
        elif shared_name:
            creation.assign_if_first(engine.usable(call, tensor))
            shape = creation.shape()
        else:
            creation.run("AssignVariableOp", creation.handle, value := engine.usable(call, tensor))
            shape = value.shape
        if tensor is not None and shape != tensor.shape:
            raise CallError(f"the shared variable {shared_name!r} has the shape {shape}, not {tensor.shape}")
        return creation.handle, shape

    touches = (device.task,) if shared_name else ()
    call = engine.new_call("Creating a variable", device, [] if tensor is None else [tensor], work, touches)
    handle, shape = engine.session.perform(call)
    return Tensor(engine, DType.resource, device, handle), Spec(dtype, shape)


def _bind(op_type: str, *inputs: Value, **attrs: Any) -> BoundOp:
    return bind(op_type, tuple(value.dtype for value in inputs), encode_attrs(op_type, attrs))


class _Creation:
    def __init__(self, engine: Eager, call: Call, device: Device, dtype: DType, shared_name: str | None) -> None:
        self._engine, self._call, self._device, self._dtype = engine, call, device, dtype
        (self.handle,) = self.run("VarHandleOp", dtype=dtype, shape=None, shared_name=shared_name or _ANONYMOUS)

    def run(self, op_type: str, *inputs: Value, **attrs: Any) -> list[Value]:
        return self._engine.execute(self._call, _bind(op_type, *inputs, **attrs), self._device, inputs)

    def exists(self) -> bool:
        return bool(self._engine.download(self._call, *self.run("VarIsInitializedOp", self.handle)))

    def shape(self) -> tuple[int, ...]:
        while (shape := self.run("ReadVariableOp", self.handle, dtype=self._dtype)[0].shape)[:2] == _CLAIM_SHAPE:
            if self._call.is_done:
                raise AbandonedError
            time.sleep(_CLAIM_POLL_SECONDS)
        return shape

    def assign_if_first(self, value: Value) -> None:
        """Claim the variable with an empty tensor of a shape of one's own, which fails if it has any other.

        The claim and the value go in one request. A lock would be held between requests, by a client that may die.
        """
        engine, call = self._engine, self._call
        nothing = np.empty((*_CLAIM_SHAPE, secrets.randbits(31)), self._dtype.numpy)
        claim = engine.bring(call, engine.own(Literal(nothing, self._dtype)).value, self._device)
        steps = [
            (_bind("AssignVariableOp", self.handle, each, validate_shape=each is claim), each)
            for each in (claim, engine.bring(call, value, self._device))
        ]
        try:
            if courier := engine.session.courier_despite_faults(self._device):
                batch = Batch(courier)
                for op, each in steps:
                    batch.add(op, [self.handle.handle, each.handle])
                batch.send()
            else:
                for op, each in steps:
                    engine.execute(call, op, self._device, [self.handle, each])
        except NativeError as error:
            if "wrong shape" not in str(error):
                raise
