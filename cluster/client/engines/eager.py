"""Runs ops and functions as they are written: each becomes a Call, which the session schedules."""

import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

from cluster.client.calls.scheduler import Call, in_background
from cluster.client.engines.batching import Batchable
from cluster.client.engines.engine import no_value
from cluster.client.engines.execution import Execution
from cluster.client.engines.variable_creation import create_or_open
from cluster.client.functions.graph import FunctionGraph
from cluster.client.functions.registry import FunctionRegistry
from cluster.client.session.session import Session
from cluster.client.transport.route import INLINE_BYTES
from cluster.client.transport.transfer import check_size
from cluster.client.transport.value import Value
from cluster.client.values.arguments import Inputs, Literal, Operand, flatten, place
from cluster.client.values.node import Node, Result
from cluster.errors import CallError, Code, RemoteError
from cluster.forks import Runtime
from cluster.native.dtypes import Array, DType
from cluster.native.handles import Handle, from_array, lend_array
from cluster.native.ops import BoundOp, effects
from cluster.native.shapes import Spec
from cluster.topology.definitions import private_container
from cluster.topology.names import Device, TaskName


def _holders(tensors: Sequence[Node]) -> list[TaskName]:
    return [task for tensor in tensors if tensor.element_type is DType.resource and (task := tensor.task)]


class Eager:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.name = session.name
        self._context = session.connection.context
        functions = self._functions = FunctionRegistry(self._context, session.connection.gate, session.view)
        session.before_leaving = lambda: functions.sweep(everything=True)

    def constant(self, literal: Literal, device: Device | None) -> Node:
        is_upload, array = bool(device and device.task != self.name), literal.array
        if is_upload:
            check_size(array.nbytes, "The value")
        # While its owner waits, nothing changes the array, so the task can pull it from where it is.
        is_pulled = is_upload and literal.element_type.is_plain and array.nbytes > INLINE_BYTES
        may_lend = is_pulled and array.flags.c_contiguous and not self.session.options.asynchronous
        local = self._own(literal, lend_array if may_lend else from_array)
        return self.copy(local, device) if device else local

    def copy(self, node: Node, device: Device) -> Node:
        tensor = self._part(node, device)
        what = "Uploading" if tensor.task == self.name else f"Copying from {tensor.task}"
        call = self._new_call(what, device, [tensor], lambda run: [run.bring(run.usable(tensor), device)])
        return self._outputs(call, [tensor.element_type], [device])[0]

    def fetch(self, node: Node) -> Array:
        tensor = self._part(node, None)
        if tensor.element_type.is_opaque:
            raise CallError(f"a {tensor.element_type.name} tensor has no value that NumPy could hold")
        if not tensor.producer and (fetched := self.session.take_preview(tensor.value)) is not None:
            return fetched
        with self.session.options:
            call = self._new_call("Fetching", tensor.placement, [tensor], lambda run: run.download(tensor.value))
            array: Array = self.session.perform(call)
        return array

    def apply(
        self, op: BoundOp, inputs: Inputs, wanted: Device | None, name: str | None, known: Sequence[Spec] = ()
    ) -> list[Result]:
        call, device = self._op_call(op, inputs, wanted)
        return self._outputs(call, op.outputs, [device] * len(op.outputs))

    def apply_and_fetch(self, op: BoundOp, inputs: Inputs) -> Array:
        call, _ = self._op_call(op, inputs, None, fetch=True)
        array: Array = self.session.perform(call)
        return array

    def _op_call(self, op: BoundOp, inputs: Inputs, wanted: Device | None, fetch: bool = False) -> tuple[Call, Device]:
        operands = flatten(inputs)
        device = place(op, operands, wanted, self.name) or self.session.home
        tensors = [self._part(operand, device) for operand in operands]
        stays = self.session.connection.settings.explicit_placement
        stateful, writes, blocks, calls_function = effects(op.type)
        kept = {index for index, operand in enumerate(operands) if operand is tensors[index]} if stays else ()

        def work(run: Execution) -> Any:
            values = [run.usable(tensor) for tensor in tensors]
            outputs = run.in_a_batch() or run.execute(op, device, values, kept, cancellable=blocks or calls_function)
            return run.download(outputs[0]) if fetch else outputs

        here = tuple(dict.fromkeys([device.task, *_holders(tensors)])) if stateful else ()
        call = self._new_call(op.type, device, tensors, work, here, here if writes else (), blocks)
        call.reads = bool(op.outputs)
        if self.session.options.asynchronous and not (stateful or blocks or calls_function or fetch):
            call.batchable = Batchable(op, device, tensors)
        return call, device

    def call(self, graph: FunctionGraph, operands: Sequence[Operand], wanted: Device | None) -> list[Result]:
        tensors = [self._own(operand) for operand in operands]
        device, session = wanted or self.session.home, self.session
        graph.check_callbacks(device.task != self.name)
        parts = [self._own(part) for tensor in tensors for part in tensor.parts]
        graph = graph.unpacked(tuple(tuple(part.task for part in tensor.parts) for tensor in tensors), device.task)

        def work(run: Execution) -> list[Value]:
            values, call = [run.usable(part) for part in parts], run.call
            for task in call.tasks:
                session.life_of(call, task)
            run.life_at(device)
            for value in values:
                if not graph.keeps_input_on(value.device.task, device.task):
                    check_size(value.byte_size, f"The input on {value.device.task}")
            variant = graph.under_faults(run.router.state.faults, device.task, [part.task for part in parts])
            handles = [value.handle for value in values]
            name = self._functions.name_on(variant, device, call.lives.get(device.task))
            cancellation = session.scheduler.commit(call, cancellable=True)
            outputs = self._functions.call(variant, name, device, handles, cancellation)
            return [self._locate(call, *output) for output in zip(outputs, graph.outputs, strict=True)]

        def where(tasks: Sequence[TaskName | None]) -> tuple[TaskName, ...]:
            """A node with no task runs on the caller, and any node may reach a resource elsewhere."""
            return tuple(dict.fromkeys([*(task or device.task for task in tasks), *_holders(parts)])) if tasks else ()

        call = self._new_call(graph.name, device, parts, work, where(graph.touches), where(graph.writes), graph.blocks)
        call.reads = bool(graph.outputs)
        call.tasks = tuple(dict.fromkeys((*call.tasks, *graph.tasks)))
        return self._outputs(call, graph.outputs, [device for _, device in graph.results])

    def _locate(self, call: Call, handle: Handle, dtype: DType) -> Value:
        device = Device.parse(handle.device() or self.name)
        return Value(handle, dtype, handle.shape(), device, self.session.life_of(call, device.task))

    def refer_to(self, graph: FunctionGraph, device: Device) -> str:
        def register(call: Call) -> str:
            self.session.life_of(call, device.task)
            self._functions.pinned.add(graph)
            return self._functions.name_on(graph, device, call.lives.get(device.task))

        name: str = self.session.perform(Call(f"Registering {graph.name}", (device.task,), register))
        return name

    def sweep_functions(self) -> None:
        Runtime.check()
        in_background(self._functions.sweep).wait(self.session.options.timeout)

    def variable(
        self, initial: Operand | None, dtype: DType, device: Device, shared_name: str | None
    ) -> tuple[Node, Spec]:
        tensor = None if initial is None else self._own(initial)

        def work(run: Execution) -> tuple[Value, tuple[int, ...]]:
            return create_or_open(run, tensor, dtype, device, shared_name)

        touches = (device.task,) if shared_name else ()
        call = self._new_call("Creating a variable", device, [tensor] if tensor else [], work, touches)
        handle, shape = self.session.perform(call)
        return Result.of(self.session, handle), Spec(dtype, shape)

    def pack(self, nodes: Sequence[Node]) -> Node:
        parts = tuple(self._part(node, None) for node in nodes)
        if not parts or len({part.task for part in parts}) < len(parts) or len({part.spec for part in parts}) > 1:
            raise CallError("a packed tensor takes one tensor from each of some tasks, all of one shape and type")

        def work(run: Execution) -> Value:
            handle = self._context.pack([run.usable(part).handle for part in parts])
            device = Device(self.name, str(handle.device()).rpartition("/device:")[2])
            return parts[0].value._replace(handle=handle, device=device, life=self.session.life)

        return Result.of(self.session, self.session.perform(self._new_call("Packing", None, parts, work)), parts)

    def known_tasks(self) -> Collection[TaskName]:
        return [*self.session.view.state().tasks, self.name]

    def private_name(self) -> dict[str, str]:
        """A resource with no name belongs to its kernel, which equal ops share and each cluster update deletes."""
        return {"container": private_container(self._context.id), "shared_name": uuid.uuid4().hex}

    def all_or_nothing(self) -> AbstractContextManager[None]:
        return self.session.all_or_nothing()

    def _own(self, operand: Operand, hold: Callable[[int, Array, DType], Handle] = from_array) -> Result:
        """The operand as a tensor of this session. A literal is copied now, so later changes to it do not count."""
        session = self.session
        if isinstance(operand, Literal):
            Runtime.check()
            handle = hold(self._context.pointer, *operand)
            value = Value(handle, operand.element_type, operand.array.shape, session.home, session.life)
            return Result.of(session, value)
        if not isinstance(operand, Result):
            no_value()
        if operand.session is session:
            return operand
        # A client keeps its options from one cluster to the next.
        if operand.session.options is session.options:
            message = f"This value lived on {operand.task}, and was lost when the client left its cluster."
            raise RemoteError(message, Code.FAILED_PRECONDITION, operand.task)
        raise CallError("this value belongs to another client; share a variable by its shared_name, or pass .numpy()")

    def _part(self, operand: Operand, device: Device | None) -> Result:
        """Of a packed tensor, the part on that device."""
        tensor = self._own(operand)
        if not tensor.is_packed:
            return tensor
        for part in tensor.parts:
            if len(tensor.parts) == 1 or (device and part.task == device.task):
                return self._own(part)
        raise CallError("a packed tensor has one value on each of its tasks; pick one from .parts")

    def _new_call(
        self,
        what: str,
        device: Device | None,
        tensors: Sequence[Node],
        work: Callable[[Execution], Any],
        touches: tuple[TaskName, ...] = (),
        writes: tuple[TaskName, ...] = (),
        blocks: bool = False,
    ) -> Call:
        task = device.task if device else self.name
        homes = [tensor.task or task for tensor in tensors]
        if task not in homes:
            self.session.check_known(task)
        return Call(
            what,
            tuple(dict.fromkeys([task, *homes])),
            lambda call: work(Execution(self.session, call)),
            needs=[producer for tensor in tensors if (producer := tensor.producer)],
            touches=touches,
            writes=writes,
            blocks=blocks,
        )

    def _outputs(self, call: Call, dtypes: Sequence[DType], devices: Sequence[Device | None]) -> list[Result]:
        self.session.submit(call)
        return [Result(self.session, dtype, devices[index], call, index) for index, dtype in enumerate(dtypes)]
