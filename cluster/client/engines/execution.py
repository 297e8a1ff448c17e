"""The steps of one call, which run on its worker thread once its inputs are there."""

from collections.abc import Collection, Sequence

from cluster.client.calls.scheduler import Call
from cluster.client.engines import batching
from cluster.client.session.session import Session
from cluster.client.transport import transfer
from cluster.client.transport.value import Value
from cluster.client.values.node import Result
from cluster.errors import CallError
from cluster.native.dtypes import Array, DType
from cluster.native.ops import BoundOp
from cluster.topology.names import Device

_MAX_ENCLOSED_INPUTS = 256


class Execution:
    def __init__(self, session: Session, call: Call) -> None:
        self.session = session
        self.call = call
        self.router = session.router(call)

    def usable(self, result: Result) -> Value:
        value = result.value
        self.session.check_alive(self.call, value)
        return value

    def life_at(self, device: Device) -> int:
        life = self.session.life_of(self.call, device.task)
        if device.unit != "CPU:0" and device.path not in self.session.connection.incarnations:
            raise CallError(f"{device.task} has no {device.unit}; give its job gpus.", task=device.task)
        return life

    def in_a_batch(self) -> list[Value] | None:
        """The outputs of the call's op, if it can share a request with others."""
        if not (plan := batching.of(self.call)):
            return None
        self.life_at(plan.device)
        courier = self.router.courier_for_batches(plan.device)
        return batching.run(self.session, courier, plan) if courier else None

    def execute(
        self,
        op: BoundOp,
        device: Device,
        inputs: Sequence[Value],
        kept: Collection[int] = (),
        cancellable: bool = False,
    ) -> list[Value]:
        """Inputs on other tasks are brought over, except resources and those whose positions are in `kept`."""
        life, shapes = self.life_at(device), tuple([value.shape for value in inputs])
        away = [index for index, value in enumerate(inputs) if value.device.task != device.task]
        movable = [index for index in away if inputs[index].dtype is not DType.resource and index not in kept]
        route = self.router.choose(device, op, shapes, needs_tensorflow=cancellable or away != movable)
        handles = [value.handle for value in inputs]
        for index in movable:
            if not route.encloses(handles[index]) or len(movable) > _MAX_ENCLOSED_INPUTS:
                handles[index] = self.bring(inputs[index], device, commit=False).handle
        self.call.focus = device.task
        outputs = route.execute(op, handles, shapes, self.session.scheduler.commit(self.call, cancellable))
        return [Value(h, dtype, h.shape(), device, life) for h, dtype in zip(outputs, op.outputs, strict=True)]

    def bring(self, value: Value, device: Device, commit: bool = True) -> Value:
        life = self.life_at(device)
        self.call.focus = device.task if value.device.task == self.session.name else value.device.task
        if commit:
            self.session.scheduler.commit(self.call)
        return Value(transfer.move(self.router, value, device), value.dtype, value.shape, device, life)

    def download(self, value: Value) -> Array:
        self.session.check_alive(self.call, value)
        preview = self.session.take_preview(value)
        return transfer.download(self.router, value) if preview is None else preview
