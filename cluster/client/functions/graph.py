"""A FunctionDef with the functions that it calls, and what the client needs to know to run it."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from cluster import protos
from cluster.errors import CallError
from cluster.faults.fail_kernel import FailKernel
from cluster.faults.function_failure import FunctionFailure
from cluster.native.dtypes import DType
from cluster.native.function_faults import FAILING_KERNEL_OP, kernel_label, register_failing_kernel
from cluster.native.ops import argument_types, effects, op_def
from cluster.native.shapes import Spec
from cluster.protos import Proto
from cluster.topology.fault_kind import FaultKind
from cluster.topology.names import Device, TaskName, tasks_mentioned

_serial_numbers = itertools.count()


@functools.lru_cache(maxsize=4096)
def task_of(device: str) -> TaskName | None:
    return next(iter(tasks_mentioned(device)), None)


@functools.lru_cache(maxsize=4096)
def _is_partial(device: str) -> bool:
    return bool(device) and not re.search("job:|replica:|task:", device)


def _references(node: Proto) -> Iterator[Proto]:
    """Each attribute value that names a function."""
    for value in node.attr.values():
        yield from [value.func] if value.HasField("func") else value.list.func


def _signature(node: Proto, library: Mapping[str, Proto]) -> tuple[Proto, dict[str, Proto]]:
    signature = library[node.op].signature if node.op in library else op_def(node.op)
    return signature, {attr.name: attr.default_value for attr in signature.attr} | dict(node.attr)


def output_types(node: Proto, library: Mapping[str, Proto]) -> dict[str, int]:
    """By the name under which other nodes take each output."""
    signature, attrs = _signature(node, library)
    return {
        f"{node.name}:{argument.name}:{index}": dtype
        for argument in signature.output_arg
        for index, dtype in enumerate(argument_types(argument, attrs))
    }


def _copy(message: Proto) -> Proto:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate


class FunctionGraph:
    """In `touches` and `writes`, None stands for nodes that name no task."""

    def __init__(
        self,
        main: Proto,
        library: Sequence[Proto] = (),
        results: Sequence[tuple[Spec, Device | None]] = (),
        is_traced: bool = False,
    ) -> None:
        self.main = main
        self.library = {function.signature.name: function for function in library}
        self.name: str = main.signature.name
        if not all(argument.type for argument in (*main.signature.input_arg, *main.signature.output_arg)):
            raise CallError(f"the function {self.name} leaves the type of an argument open; give each a type")
        self.inputs = tuple(DType(argument.type) for argument in main.signature.input_arg)
        self.outputs = tuple(DType(argument.type) for argument in main.signature.output_arg)
        self.is_traced = is_traced
        self.results = tuple(results) or tuple((Spec(dtype, None), None) for dtype in self.outputs)
        nodes = (node for function in (main, *library) for node in function.node_def)
        kinds = dict.fromkeys((node.op, node.device) for node in nodes)
        placed = [(effects(op), task_of(device)) for op, device in kinds if op not in self.library]
        self.tasks = tuple(dict.fromkeys(task for _, device in kinds if (task := task_of(device))))
        self.touches = tuple(task for effect, task in placed if effect.stateful)
        self.writes = tuple(task for effect, task in placed if effect.writes)
        self.blocks = any(effect.blocks for effect, _ in placed)
        self._callbacks = {op for op, _ in kinds} & {"EagerPyFunc", "PyFunc", "PyFuncStateless"}
        self.fault: FunctionFailure | None = None
        self._unpacked: dict[object, FunctionGraph] = {}
        self._faulted: tuple[object, FunctionGraph | None] = (None, None)

    def check_callbacks(self, is_on_a_task: bool) -> None:
        """A `py_function` is tied to TensorFlow's own context, so it does not even run on the client."""
        if "EagerPyFunc" in self._callbacks or (self._callbacks and is_on_a_task):
            raise CallError(
                f"the function {self.name} has a Python callback (py_function or numpy_function), and tasks run no "
                "Python. Use TensorFlow's ops instead, call it under attach_tensorflow(), or launch it as a program."
            )

    def keeps_input_on(self, task: TaskName, caller: TaskName) -> bool:
        """Whether an input need not be small enough to send. A trace has checked its own edges."""
        if self.is_traced:
            return task in (caller, *self.tasks)
        return {caller, *self.tasks} == {task}

    def renamed(self, caller: TaskName | None = None) -> list[Proto]:
        """Every function under a name that no other has had, the main one last."""
        suffix = f"_{next(_serial_numbers)}"
        functions = [_copy(function) for function in (*self.library.values(), self.main)]
        for function in functions:
            function.signature.name += suffix
            for node in function.node_def if self.library else ():
                if node.op in self.library:
                    node.op += suffix
                for reference in _references(node):
                    if reference.name in self.library:
                        reference.name += suffix
        for node in functions[-1].node_def:
            # TensorFlow would match "/cpu:0" against every task, and refuse an output that is placed so.
            if caller and _is_partial(node.device):
                node.device = caller.path + "/" + node.device.lstrip("/")
        return functions

    def unpacked(self, layout: tuple[tuple[TaskName | None, ...], ...], caller: TaskName) -> FunctionGraph:
        """With one argument for each part of a packed one. `layout` gives the tasks of each argument's parts.

        TensorFlow can do this itself, but forgets its composite devices at the next cluster update.
        """
        if all(len(tasks) == 1 for tasks in layout):
            return self
        if (layout, caller) not in self._unpacked:
            main, parts = _copy(self.main), {}
            main.ClearField("arg_attr")
            main.signature.ClearField("input_arg")
            for argument, tasks in zip(self.main.signature.input_arg, layout, strict=True):
                parts[argument.name] = {task: argument.name + f"_part{i}" * bool(i) for i, task in enumerate(tasks)}
                for name in parts[argument.name].values():
                    main.signature.input_arg.add(name=name, type=argument.type)
            for node in main.node_def:
                for position, edge in enumerate(node.input):
                    if len(parts.get(edge, ())) > 1:
                        if (task := task_of(node.device) or caller) not in parts[edge]:
                            raise CallError(f"the node {node.name} is on {task}, where its packed input has no part")
                        node.input[position] = parts[edge][task]
            self._unpacked[layout, caller] = FunctionGraph(
                main, list(self.library.values()), self.results, self.is_traced
            )
        return self._unpacked[layout, caller]

    def under_faults(
        self, faults: Mapping[int, FaultKind], caller: TaskName, input_tasks: Sequence[TaskName | None]
    ) -> FunctionGraph:
        """The function in a form that meets the first fault that applies to it, else itself.

        A task runs no graph pass on its share of a function that another task has split up, and none on a
        function that it has seen before. So the affected node moves into a new function, called on that task.
        """
        for fault_id, fault in faults.items():
            if not isinstance(fault, FunctionFailure):
                continue
            names = [argument.name for argument in self.main.signature.input_arg]
            homes = zip(names, self.inputs, input_tasks, strict=True)
            resources = {name: task for name, dtype, task in homes if dtype is DType.resource}
            for position, node in enumerate(self.main.node_def):
                default = next((resources[name] for name in node.input if name in resources), caller)
                if self._reaches(node, fault, default, set()):
                    key, variant = self._faulted
                    if variant is None or key != (fault_id, position):
                        variant = self._with_fault(position, fault_id, fault)
                        self._faulted = ((fault_id, position), variant)
                    return variant
        return self

    def _reaches(self, node: Proto, fault: FunctionFailure, default: TaskName | None, seen: set[str]) -> bool:
        task = task_of(node.device) or default
        if task == fault.task and node.op != "NoOp" and fault.node in (None, node.name):
            return True
        called = {node.op, *(reference.name for reference in _references(node))} & self.library.keys() - seen
        inner = (inner for name in called for inner in self.library[name].node_def)
        return any(self._reaches(other, fault, task, seen | called) for other in inner)

    def _with_fault(self, position: int, fault_id: int, fault: FunctionFailure) -> FunctionGraph:
        main, library = _copy(self.main), list(self.library.values())
        node, device = main.node_def[position], Device(fault.task).path
        if isinstance(fault, FailKernel):
            register_failing_kernel(fault_id, fault)
            failing = main.node_def.add(name=f"{node.name}/fail_kernel", op=FAILING_KERNEL_OP, device=device)
            failing.attr["_kernel"].s = kernel_label(fault_id).encode()
            node.input.append(f"^{failing.name}")
        else:
            library.append(self._extract(main, node, device))
        # Even a node whose result is not used must not be pruned away.
        main.signature.control_output.append("tfcluster_fault")
        main.control_ret["tfcluster_fault"] = node.name
        main.signature.is_stateful = True
        variant = FunctionGraph(main, library, self.results)
        variant.fault = fault
        return variant

    def _extract(self, main: Proto, node: Proto, device: str) -> Proto:
        """Turn `node` into a call, on `device`, of the function that is returned."""
        signature, attrs = _signature(node, self.library)
        inputs = [dtype for argument in signature.input_arg for dtype in argument_types(argument, attrs)]
        outputs = output_types(node, self.library)
        callee = protos.new(
            "FunctionDef",
            signature={
                "name": f"{self.name}_part",
                "input_arg": [{"name": f"tfcluster_in{i}", "type": dtype} for i, dtype in enumerate(inputs)],
                "output_arg": [{"name": f"out{i}", "type": dtype} for i, dtype in enumerate(outputs.values())],
                "control_output": ["done"],
                "is_stateful": True,
            },
            node_def=[node],
            ret={f"out{i}": edge for i, edge in enumerate(outputs)},
            control_ret={"done": node.name},
            attr={"_noinline": protos.new("AttrValue", b=True)},
        )
        callee.node_def[0].input[:] = [argument.name for argument in callee.signature.input_arg]
        node.op, node.device = "StatefulPartitionedCall", device
        node.attr.clear()
        node.ClearField("experimental_type")
        node.attr["f"].func.name = callee.signature.name
        for name, dtypes in (("Tin", inputs), ("Tout", outputs.values())):
            node.attr[name].list.SetInParent()
            node.attr[name].list.type.extend(dtypes)
        edges = {edge: f"{node.name}:output:{index}" for index, edge in enumerate(outputs)}
        for other in main.node_def:
            other.input[:] = [edges.get(edge, edge) for edge in other.input]
        main.ret.update({name: edges.get(edge, edge) for name, edge in main.ret.items()})
        return callee
