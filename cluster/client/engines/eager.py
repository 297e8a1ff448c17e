"""Runs ops and functions as they are written."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from cluster.client.arguments import Inputs, Literal, Operand, flatten, place
from cluster.client.calls.scheduler import Call
from cluster.client.engines import batching
from cluster.client.functions.graph import FunctionGraph
from cluster.client.session.session import Session
from cluster.client.tensor import PackedTensor, Tensor
from cluster.client.transport.transfer import check_size, download, move
from cluster.client.transport.value import Value
from cluster.errors import CallError, Code, RemoteError
from cluster.forks import Runtime
from cluster.native.dtypes import Array, DType
from cluster.native.handles import ArrayHandle, Handle, from_array
from cluster.native.ops import BoundOp, effects
from cluster.native.shapes import Spec, foresee
from cluster.topology.names import Device, TaskName

if TYPE_CHECKING:
    from cluster.client.client import Client


_MAX_ENCLOSED_INPUTS = 256


def _holders(tensors: Sequence[Tensor]) -> list[TaskName]:
    return [task for tensor in tensors if tensor.element_type is DType.resource and (task := tensor.task)]


class Eager:
    def __init__(self, client: Client, session: Session) -> None:
        self.client = client
        self.session = session
        self._context = session.connection.context

    def constant(self, literal: Literal, device: Device | None) -> Tensor:
        if device and device.task != self.session.name:
            check_size(literal.array.nbytes, "The value")
        local = self.own(literal)
        return self.copy(local, device) if device else local

    def copy(self, tensor: Tensor, device: Device) -> Tensor:
        tensor = self._part(self.own(tensor), device)

        def work(call: Call) -> list[Value]:
            return [self.bring(call, self.usable(call, tensor), device)]

        what = "Uploading" if tensor.task == self.session.name else f"Copying from {tensor.task}"
        return self._outputs(self.new_call(what, device, [tensor], work), [tensor.element_type], [device])[0]

    def fetch(self, tensor: Tensor) -> Array:
        tensor = self._part(self.own(tensor), None)
        self._check_readable(tensor.element_type)
        if not tensor.producer and (fetched := self.session.take_preview(tensor.value)) is not None:
            return fetched
        with self.session.options:
            call = self.new_call("Fetching", tensor.placement, [tensor], lambda call: self.download(call, tensor.value))
            array: Array = self.session.perform(call)
        return array

    def apply(
        self, op: BoundOp, inputs: Inputs, wanted: Device | None, name: str | None, known: Sequence[Spec] = ()
    ) -> list[Tensor]:
        call, device = self._op_call(op, inputs, wanted)
        return self._outputs(call, op.outputs, [device] * len(op.outputs))

    def apply_and_fetch(self, op: BoundOp, inputs: Inputs) -> Array:
        call, _ = self._op_call(op, inputs, None, fetch=True)
        array: Array = self.session.perform(call)
        return array

    def _op_call(self, op: BoundOp, inputs: Inputs, wanted: Device | None, fetch: bool = False) -> tuple[Call, Device]:
        operands = flatten(inputs)
        device = place(op, operands, wanted, self.session.name) or self.session.home
        tensors = [self._part(self.own(operand), device) for operand in operands]
        stays = self.session.connection.settings.explicit_placement
        stateful, writes, blocks, calls_function = effects(op.type)
        kept = {index for index, operand in enumerate(operands) if operand is tensors[index]} if stays else ()

        def work(call: Call) -> Any:
            values = [self.usable(call, tensor) for tensor in tensors]
            outputs = self._look_ahead(call, plan) if (plan := call.plan) else None
            outputs = outputs or self.execute(call, op, device, values, kept, cancellable=blocks or calls_function)
            return self.download(call, outputs[0]) if fetch else outputs

        here = tuple(dict.fromkeys([device.task, *_holders(tensors)])) if stateful else ()
        call = self.new_call(op.type, device, tensors, work, here, here if writes else (), blocks)
        call.reads = bool(op.outputs)
        if self.session.options.asynchronous and not (stateful or blocks or calls_function or fetch):
            call.plan = batching.Batchable(op, device, tensors)
        return call, device

    def _look_ahead(self, call: Call, plan: batching.Batchable) -> list[Value] | None:
        self._life_at(call, plan.device)
        courier = self.session.dispatch(call).courier_to(plan.device)
        return batching.run(self.session, courier, plan) if courier else None

    def execute(
        self,
        call: Call,
        op: BoundOp,
        device: Device,
        inputs: Sequence[Value],
        kept: Collection[int] = (),
        cancellable: bool = False,
    ) -> list[Value]:
        """Inputs on other tasks are brought over, except resources and those whose positions are in `kept`."""
        life = self._life_at(call, device)
        away = [index for index, value in enumerate(inputs) if value.device.task != device.task]
        movable = [index for index in away if inputs[index].dtype is not DType.resource and index not in kept]
        courier = None if cancellable or away != movable else self.session.dispatch(call).courier_for(op, device)
        # TensorFlow's client refuses shapes that cannot work, some of which would crash a kernel. It is left to do so.
        expected = foresee(op, tuple([value.shape for value in inputs])) if courier else None
        handles = [value.handle for value in inputs]
        for index in movable:
            if expected is None or not isinstance(handles[index], ArrayHandle) or len(movable) > _MAX_ENCLOSED_INPUTS:
                handles[index] = self.bring(call, inputs[index], device, commit=False).handle
        call.focus = device.task
        cancellation = self.session.scheduler.commit(call, cancellable)
        if courier and expected is not None:
            outputs = courier.execute(op, handles, expected)
        else:
            outputs = self._context.execute(op.type, device.path, handles, op.attrs, len(op.outputs), cancellation)
        return [Value(h, dtype, h.shape(), device, life) for h, dtype in zip(outputs, op.outputs, strict=True)]

    def call(self, graph: FunctionGraph, operands: Sequence[Operand], wanted: Device | None) -> list[Tensor]:
        tensors = [self.own(operand) for operand in operands]
        device = wanted or self.session.home
        parts = [part for tensor in tensors for part in tensor.parts]
        graph = graph.unpacked(tuple(tuple(part.task for part in tensor.parts) for tensor in tensors), device.task)

        def work(call: Call) -> list[Value]:
            values = [self.usable(call, part) for part in parts]
            for task in call.tasks:
                self.session.life_of(call, task)
            self._life_at(call, device)
            for value in values:
                if not graph.keeps_input_on(value.device.task, device.task):
                    check_size(value.byte_size, f"The input on {value.device.task}")
            variant = graph.under_faults(self.session.view.state().faults, device.task, [part.task for part in parts])
            handles = [value.handle for value in values]
            name = self.session.functions.name_on(variant, device, call.lives.get(device.task))
            cancellation = self.session.scheduler.commit(call, cancellable=True)
            outputs = self.session.functions.call(variant, name, device, handles, cancellation)
            return [self._locate(call, *output) for output in zip(outputs, graph.outputs, strict=True)]

        def where(tasks: Sequence[TaskName | None]) -> tuple[TaskName, ...]:
            """A node with no task runs on the caller, and any node may reach a resource elsewhere."""
            return tuple(dict.fromkeys([*(task or device.task for task in tasks), *_holders(parts)])) if tasks else ()

        call = self.new_call(graph.name, device, parts, work, where(graph.touches), where(graph.writes), graph.blocks)
        call.reads = bool(graph.outputs)
        call.tasks = tuple(dict.fromkeys((*call.tasks, *graph.tasks)))
        return self._outputs(call, graph.outputs, [device for _, device in graph.results])

    def _locate(self, call: Call, handle: Handle, dtype: DType) -> Value:
        device = Device.parse(handle.device() or self.session.name)
        return Value(handle, dtype, handle.shape(), device, self.session.life_of(call, device.task))

    def pack(self, tensors: Sequence[Tensor]) -> PackedTensor:
        parts = tuple(self._part(self.own(tensor), None) for tensor in tensors)
        if not parts or len({part.task for part in parts}) < len(parts) or len({part.spec for part in parts}) > 1:
            raise CallError("a packed tensor takes one tensor from each of some tasks, all of one shape and type")

        def work(call: Call) -> Value:
            handle = self._context.pack([self.usable(call, part).handle for part in parts])
            device = Device(self.session.name, str(handle.device()).rpartition("/device:")[2])
            return parts[0].value._replace(handle=handle, device=device, life=self.session.life)

        return PackedTensor(self, self.session.perform(self.new_call("Packing", None, parts, work)), parts)

    def own(self, operand: Operand) -> Tensor:
        """The operand as a tensor of this session. A literal is copied now, so later changes to it do not count."""
        if isinstance(operand, Literal):
            Runtime.check()
            handle = from_array(self._context.pointer, *operand)
            value = Value(handle, operand.element_type, operand.array.shape, self.session.home, self.session.life)
            return Tensor(self, value.dtype, value.device, value)
        if operand.engine is self:
            return operand
        if operand.client is self.client:
            message = f"This value lived on {operand.task}, and was lost when the client left its cluster."
            raise RemoteError(message, Code.FAILED_PRECONDITION, operand.task)
        raise CallError("this value belongs to another client; share a variable by its shared_name, or pass .numpy()")

    @staticmethod
    def _part(tensor: Tensor, device: Device | None) -> Tensor:
        if not isinstance(tensor, PackedTensor):
            return tensor
        for part in tensor.parts:
            if len(tensor.parts) == 1 or (device and part.task == device.task):
                return part
        raise CallError("a packed tensor has one value on each of its tasks; pick one from .parts")

    def new_call(
        self,
        what: str,
        device: Device | None,
        tensors: Sequence[Tensor],
        work: Callable[[Call], Any],
        touches: tuple[TaskName, ...] = (),
        writes: tuple[TaskName, ...] = (),
        blocks: bool = False,
    ) -> Call:
        task = device.task if device else self.session.name
        homes = [tensor.task or task for tensor in tensors]
        if task not in homes:
            self.session.check_known(task)
        needs = [producer for tensor in tensors if (producer := tensor.producer)]
        tasks = tuple(dict.fromkeys([task, *homes]))
        return Call(what, tasks, work, needs=needs, touches=touches, writes=writes, blocks=blocks)

    def _outputs(self, call: Call, dtypes: Sequence[DType], devices: Sequence[Device | None]) -> list[Tensor]:
        self.session.submit(call)
        return [Tensor(self, dtype, devices[index], call, index) for index, dtype in enumerate(dtypes)]

    def usable(self, call: Call, tensor: Tensor) -> Value:
        value = tensor.value
        self.session.check_alive(call, value)
        return value

    def _life_at(self, call: Call, device: Device) -> int:
        life = self.session.life_of(call, device.task)
        if device.unit != "CPU:0" and device.path not in self.session.connection.incarnations:
            raise CallError(f"{device.task} has no {device.unit}; give its job gpus.", task=device.task)
        return life

    def bring(self, call: Call, value: Value, device: Device, commit: bool = True) -> Value:
        life = self._life_at(call, device)
        call.focus = device.task if value.device.task == self.session.name else value.device.task
        if commit:
            self.session.scheduler.commit(call)
        return Value(move(self.session.dispatch(call), value, device), value.dtype, value.shape, device, life)

    def download(self, call: Call, value: Value) -> Array:
        self.session.check_alive(call, value)
        return download(self.session.dispatch(call), value)

    @staticmethod
    def _check_readable(dtype: DType) -> None:
        if dtype.is_opaque:
            raise CallError(f"a {dtype.name} tensor has no value that NumPy could hold")
