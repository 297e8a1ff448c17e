"""Creates a variable, or opens a shared one."""

import secrets
import time
from typing import Any

import numpy as np

from cluster.client.calls.scheduler import AbandonedError
from cluster.client.engines.execution import Execution
from cluster.client.transport.value import Value
from cluster.client.values.node import Result
from cluster.errors import CallError, Code, RemoteError
from cluster.native.dtypes import DType
from cluster.native.handles import from_array
from cluster.native.library import NativeError
from cluster.native.ops import BoundOp, bind, encode_attrs
from cluster.topology.names import Device

# TensorFlow's name for "no name": such a resource is freed with its last handle.
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
# How the shape of a claim begins. No real variable has it.
_CLAIM_SHAPE = (0, 740_357)
_CLAIM_POLL_SECONDS = 0.001


def create_or_open(
    run: Execution, initial: Result | None, dtype: DType, device: Device, shared_name: str | None
) -> tuple[Value, tuple[int, ...]]:
    """Returns the handle and the shape. A shared variable that exists already keeps its value."""
    creation = _Creation(run, device, dtype, shared_name)
    if shared_name and creation.exists():
        shape = creation.shape()
    elif initial is None:
        message = f"{device.task} has no variable with the shared name {shared_name!r}."
        raise RemoteError(message, Code.NOT_FOUND, device.task)
    elif shared_name:
        creation.assign_if_first(run.usable(initial))
        shape = creation.shape()
    else:
        creation.run("AssignVariableOp", creation.handle, value := run.usable(initial))
        shape = value.shape
    if initial is not None and shape != initial.spec.shape:
        raise CallError(f"the shared variable {shared_name!r} has the shape {shape}, not {initial.spec.shape}")
    return creation.handle, shape


def _bind(op_type: str, *inputs: Value, **attrs: Any) -> BoundOp:
    return bind(op_type, tuple(value.dtype for value in inputs), encode_attrs(op_type, attrs))


class _Creation:
    def __init__(self, run: Execution, device: Device, dtype: DType, shared_name: str | None) -> None:
        self._run, self._device, self._dtype = run, device, dtype
        (self.handle,) = self.run("VarHandleOp", dtype=dtype, shape=None, shared_name=shared_name or _ANONYMOUS)

    def run(self, op_type: str, *inputs: Value, **attrs: Any) -> list[Value]:
        return self._run.execute(_bind(op_type, *inputs, **attrs), self._device, inputs)

    def exists(self) -> bool:
        return bool(self._run.download(*self.run("VarIsInitializedOp", self.handle)))

    def shape(self) -> tuple[int, ...]:
        while (shape := self.run("ReadVariableOp", self.handle, dtype=self._dtype)[0].shape)[:2] == _CLAIM_SHAPE:
            if self._run.call.is_done:
                raise AbandonedError
            time.sleep(_CLAIM_POLL_SECONDS)
        return shape

    def assign_if_first(self, value: Value) -> None:
        """Claim the variable with an empty tensor of a shape of one's own, which fails if it has any other.

        The claim and the value go in one request. A lock would be held between requests, by a client that may die.
        """
        run, session = self._run, self._run.session
        nothing = np.empty((*_CLAIM_SHAPE, secrets.randbits(31)), self._dtype.numpy)
        local = from_array(session.connection.context.pointer, nothing, self._dtype)
        claim = run.bring(Value(local, self._dtype, nothing.shape, session.home, session.life), self._device)
        steps = [
            (
                _bind("AssignVariableOp", self.handle, each, validate_shape=each is claim),
                [self.handle.handle, each.handle],
            )
            for each in (claim, run.bring(value, self._device))
        ]
        try:
            run.router.choose(self._device).execute_together(steps)
        except NativeError as error:
            if "wrong shape" not in str(error):
                raise
