"""Functions that run on the cluster as one graph: traced from Python, or loaded."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cluster import protos
from cluster.client.engines.dispatcher import Dispatcher
from cluster.client.engines.trace import Trace
from cluster.client.functions.graph import FunctionGraph
from cluster.client.tensor import Tensor
from cluster.client.values.arguments import Literal, Operand
from cluster.client.values.node import Cover, node_of
from cluster.client.variable import Variable, spec_of
from cluster.errors import CallError, Code
from cluster.native.dtypes import DType, to_array
from cluster.native.ops import attr_to_python
from cluster.topology.names import Device, TaskLike

_TRACES_KEPT = 64


class _Concrete(NamedTuple):
    """A graph, the inputs that follow the caller's, and how its outputs are arranged."""

    graph: FunctionGraph
    extra_inputs: Sequence[Operand]
    structure: Any


def _map(function: Callable[[Any], Any], structure: Any) -> Any:
    if isinstance(structure, dict):
        return {key: _map(function, item) for key, item in structure.items()}
    if isinstance(structure, list | tuple):
        items = [_map(function, item) for item in structure]
        return type(structure)(*items) if hasattr(structure, "_fields") else type(structure)(items)
    return function(structure)


class Function:
    """Call it to run it from the client, or `function.on(task)(...)` to have a task run it."""

    def __init__(self, dispatcher: Dispatcher, name: str, attributes: Mapping[str, Any]) -> None:
        self._dispatcher = dispatcher
        self.name = name
        self.attributes = dict(attributes)
        self.is_removed = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(None, *arguments, **keywords)

    def __get__(self, instance: object, _owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def on(self, task: TaskLike) -> Callable[..., Any]:
        """A callable that has the task run the function. Ops that name no task then run there."""
        return functools.partial(self._call, Device.parse(task))

    def concrete(self, *arguments: Any, **keywords: Any) -> LoadedFunction:
        """The graph for these arguments. It has `.function_def`, and can be an op's attribute."""
        concrete, _ = self._specialize(arguments, keywords)
        return LoadedFunction(self._dispatcher, concrete.graph, concrete.extra_inputs)

    def remove(self) -> None:
        """Take it off the client and its tasks. Dropping the last reference does the same, a little later."""
        self.is_removed = True
        self._forget()
        self._dispatcher.base.sweep_functions()

    def _call(self, device: Device | None, /, *arguments: Any, **keywords: Any) -> Any:
        with self._dispatcher.options:
            concrete, operands = self._specialize(arguments, keywords)
            outputs = self._dispatcher.engine.call(concrete.graph, [*operands, *concrete.extra_inputs], device)
        return _map(
            lambda index: None if index is None else Tensor(self._dispatcher, outputs[index]), concrete.structure
        )

    def _specialize(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[_Concrete, list[Operand]]:
        if self.is_removed:
            raise CallError(f"the function {self.name} was removed", Code.NOT_FOUND)
        return self._bind(arguments, keywords)

    def _bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[_Concrete, list[Operand]]:
        raise NotImplementedError

    def _forget(self) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<Function {self.name}>"


class TracedFunction(Function):
    """Traced once for each set of argument types, shapes and tasks. Python values are part of the trace."""

    def __init__(self, dispatcher: Dispatcher, body: Callable[..., Any], attributes: Mapping[str, Any]) -> None:
        super().__init__(dispatcher, getattr(body, "__name__", "function").strip("<>"), attributes)
        self.__doc__ = body.__doc__
        self._body = body
        self._traces: dict[Hashable, _Concrete] = {}
        self._lock = threading.Lock()

    def _bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[_Concrete, list[Operand]]:
        given = _map(self._tensor_if_array, (arguments, keywords))
        tensors: list[Operand] = []
        key = (self._dispatcher.base.name, *_describe(given, tensors))
        if not (concrete := self._traces.get(key)):
            concrete = self._trace(given)
            with self._lock:
                if len(self._traces) >= _TRACES_KEPT:
                    del self._traces[next(iter(self._traces))]
                self._traces[key] = concrete
        return concrete, tensors

    def _tensor_if_array(self, argument: Any) -> Any:
        if isinstance(argument, np.ndarray):
            return Tensor(self._dispatcher, self._dispatcher.engine.constant(Literal(*to_array(argument)), None))
        return argument

    def _trace(self, given: Any) -> _Concrete:
        trace = Trace(self.name, self._dispatcher.base.name)
        results: list[Operand] = []

        def stand_in(argument: Any) -> Any:
            if isinstance(argument, Variable):
                return Variable(self._dispatcher, trace.parameter(node_of(argument.handle)), spec_of(argument))
            if isinstance(argument, Tensor):
                return Tensor(self._dispatcher, trace.parameter(node_of(argument)))
            return argument

        def number(result: Any) -> int | None:
            if result is None:
                return None
            results.append(node_of(result) if isinstance(result, Cover) else Literal(*to_array(result)))
            return len(results) - 1

        arguments, keywords = _map(stand_in, given)
        with self._dispatcher.tracing(trace):
            structure = _map(number, self._body(*arguments, **keywords))
        graph = trace.finish(results, self.attributes)
        return _Concrete(graph, [tensor for tensor, _ in trace.captured.values()], structure)

    def _forget(self) -> None:
        self._traces.clear()


def _describe(argument: Any, tensors: list[Operand]) -> Iterator[Any]:
    """What a trace depends on. The tensors met on the way are added to `tensors`."""
    if isinstance(argument, Tensor | Variable):
        tensors.append(node := node_of(argument, wants_resource=True))
        yield type(argument), spec_of(argument), node.is_packed, *(part.placement for part in node.parts)
    elif isinstance(argument, dict | list | tuple):
        yield type(argument), tuple(argument) if isinstance(argument, dict) else len(argument)
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from _describe(item, tensors)
    elif isinstance(argument, int | float | complex | np.generic):
        # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but each traces differently.
        yield type(argument), repr(argument)
    elif isinstance(argument, Hashable):
        yield argument
    else:
        raise CallError(f"a function cannot take a {type(argument).__name__}: it is neither a tensor nor hashable")


class LoadedFunction(Function):
    """One graph, from `Client.load_function` or `Function.concrete`."""

    def __init__(self, dispatcher: Dispatcher, graph: FunctionGraph, extra_inputs: Sequence[Operand] = ()) -> None:
        super().__init__(
            dispatcher, graph.name, {name: attr_to_python(value) for name, value in graph.main.attr.items()}
        )
        indices = range(len(graph.outputs))
        self._concrete = [_Concrete(graph, extra_inputs, 0 if len(indices) == 1 else tuple(indices) or None)]

    @property
    def _graph(self) -> FunctionGraph:
        if self.is_removed:
            raise CallError(f"the function {self.name} was removed", Code.NOT_FOUND)
        return self._concrete[0].graph

    @property
    def function_def(self) -> protos.Proto:
        """A copy of its FunctionDef proto."""
        return protos.parse("FunctionDef", self._graph.main.SerializeToString())

    def _bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[_Concrete, list[Operand]]:
        concrete = self._concrete[0]
        dtypes = concrete.graph.inputs[: len(concrete.graph.inputs) - len(concrete.extra_inputs)]
        if keywords or len(arguments) != len(dtypes):
            raise CallError(f"{self.name} takes {len(dtypes)} positional arguments; got {len(arguments)}")
        operands: list[Operand] = []
        for position, (argument, dtype) in enumerate(zip(arguments, dtypes, strict=True)):
            if isinstance(argument, Cover):
                operands.append(node_of(argument, wants_resource=dtype is DType.resource))
            else:
                operands.append(Literal(*to_array(argument, dtype)))
            if (got := operands[-1].element_type) is not dtype:
                raise CallError(f"argument {position} of {self.name} must be {dtype.name}; got {got.name}")
        return concrete, operands

    def _forget(self) -> None:
        self._concrete.clear()


def graph_of(function: Function) -> FunctionGraph:
    """For an op's attribute."""
    if not isinstance(function, LoadedFunction):
        raise CallError(f"as an attribute, pass {function.name}.concrete(...), which fixes its argument types")
    return function._graph
