"""Creates a variable, or opens a shared one."""

from __future__ import annotations

from typing import Any

from cluster.client.arguments import Operand
from cluster.client.eager import Eager
from cluster.client.scheduler import Call
from cluster.client.tensor import Tensor
from cluster.client.value import Value
from cluster.errors import CallError, Code, RemoteError
from cluster.native.dtypes import DType
from cluster.native.ops import bind, encode_attrs
from cluster.native.shapes import Spec
from cluster.topology.names import Device

# TensorFlow's name for "no name": such a resource is freed with its last handle.
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


def create_variable(
    engine: Eager, initial: Operand | None, dtype: DType, device: Device, shared_name: str | None
) -> tuple[Tensor, Spec]:
    """A shared variable that exists already keeps its value."""
    tensor = None if initial is None else engine.own(initial)
    session = engine.session

    def work(call: Call) -> tuple[Value, tuple[int, ...]]:
        def run(op_type: str, *inputs: Value, **attrs: Any) -> list[Value]:
            op = bind(op_type, tuple(value.dtype for value in inputs), encode_attrs(op_type, attrs))
            return engine.execute(call, op, device, inputs)

        def exists() -> bool:
            return bool(engine.download(call, *run("VarIsInitializedOp", handle)))

        (handle,) = run("VarHandleOp", dtype=dtype, shape=None, shared_name=shared_name or _ANONYMOUS)
        if tensor is None and not exists():
            message = f"{device.task} has no variable with the shared name {shared_name!r}."
            raise RemoteError(message, Code.NOT_FOUND, device.task)
        if tensor is not None:
            value = engine.usable(call, tensor)
            # Held until it is dropped, so that of two clients creating one variable, only one sets it.
            lock = shared_name and run("MutexLock", *run("MutexV2", shared_name=f"{shared_name}/creation"))
            if not (lock and exists()):
                run("AssignVariableOp", handle, value)
                return handle, value.shape
        shape = run("ReadVariableOp", handle, dtype=dtype)[0].shape
        if tensor is not None and shape != tensor.shape:
            raise CallError(f"the shared variable {shared_name!r} has the shape {shape}, not {tensor.shape}")
        return handle, shape

    touches = (device.task,) if shared_name else ()
    call = engine.new_call("Creating a variable", device, [] if tensor is None else [tensor], work, touches)
    handle, shape = session.perform(call)
    return Tensor(engine, DType.resource, device, handle), Spec(dtype, shape)
