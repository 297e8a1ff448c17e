"""Records ops into a FunctionDef instead of running them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from cluster import protos
from cluster.client.engines.engine import no_value
from cluster.client.functions.graph import FunctionGraph
from cluster.client.functions.size_guard import guard
from cluster.client.transport.transfer import check_size
from cluster.client.values.arguments import Inputs, Literal, Operand, flatten, infer_outputs, place
from cluster.client.values.node import Node, Symbol
from cluster.errors import CallError
from cluster.native.dtypes import DType
from cluster.native.ops import BoundOp, bind, effects, encode_attr, encode_attrs
from cluster.native.shapes import Spec, constant_attr
from cluster.topology.names import Device, TaskName

_NODE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./-]*")
_ATTRIBUTE_KINDS = {bool: "bool", int: "int", float: "float", str: "string", bytes: "string"}


class Trace:
    def __init__(self, name: str, client_name: TaskName) -> None:
        self.captured: dict[int, tuple[Node, Symbol]] = {}
        self.library: dict[str, protos.Proto] = {}
        self._client_name = client_name
        self._function = protos.new("FunctionDef", signature={"name": re.sub(r"\W|^(?=[\d_])", "f", name, flags=re.A)})
        self._names: set[str] = set()
        self._calls_loaded = False
        self._last_stateful: str | None = None

    def parameter(self, like: Node) -> Symbol:
        name = self._unique("arg", None)
        self._function.signature.input_arg.add(name=name, type=like.element_type)
        # Stand-ins, so that the trace does not keep its first arguments alive.
        parts = tuple(Symbol(self, name, part.spec, part.placement) for part in like.parts if like.is_packed)
        return Symbol(self, name, like.spec, like.placement, parts)

    def constant(self, literal: Literal, device: Device | None) -> Symbol:
        check_size(literal.array.nbytes, "The constant")
        attrs = ((b"dtype", encode_attr("type", literal.element_type)), (b"value", constant_attr(*literal)))
        return self._add(BoundOp("Const", attrs, (), (), ("output:0",)), [], device, None, [literal.spec])[0]

    def copy(self, tensor: Node, device: Device) -> Node:
        return self.apply(bind("Identity", (tensor.element_type,)), [tensor], device, None, [tensor.spec])[0]

    def apply(
        self, op: BoundOp, inputs: Inputs, wanted: Device | None, name: str | None, known: Sequence[Spec] = ()
    ) -> list[Node]:
        operands = flatten(inputs)
        device = place(op, operands, wanted, self._client_name)
        specs = known or infer_outputs(op, inputs)
        return [*self._add(op, [self._symbol(operand, device) for operand in operands], device, name, specs)]

    def apply_and_fetch(self, op: BoundOp, inputs: Inputs) -> NoReturn:
        no_value()

    def variable(
        self, initial: Operand | None, dtype: DType, device: Device, shared_name: str | None
    ) -> tuple[Node, Spec]:
        raise CallError("make a variable outside the function, then pass it in or close over it")

    def refer_to(self, graph: FunctionGraph, device: Device | None = None) -> str:
        self._calls_loaded |= not graph.is_traced
        functions = graph.renamed()
        self.library.update({function.signature.name: function for function in functions})
        return str(functions[-1].signature.name)

    def call(self, graph: FunctionGraph, operands: Sequence[Operand], wanted: Device | None) -> list[Node]:
        op_type = "StatefulPartitionedCall" if graph.touches else "PartitionedCall"
        attrs = encode_attrs(op_type, {"f": self.refer_to(graph), "Tout": graph.outputs})
        op = bind(op_type, (graph.inputs,), attrs)
        specs = [spec for spec, _ in graph.results]
        return [*self._add(op, [self._symbol(operand, wanted) for operand in operands], wanted, None, specs)]

    def finish(self, results: Sequence[Operand], attributes: Mapping[str, Any]) -> FunctionGraph:
        function, known = self._function, []
        for index, result in enumerate(results):
            symbol = self._symbol(result, None)
            if ":" not in symbol.edge:
                symbol = self._symbol(self.copy(symbol, symbol.parts[0].placement or Device(self._client_name)), None)
            function.signature.output_arg.add(name=f"result{index}", type=symbol.element_type)
            function.ret[f"result{index}"] = symbol.edge
            known.append((symbol.spec, symbol.placement))
        if self._last_stateful:
            function.signature.is_stateful = True
            function.signature.control_output.append("effects")
            function.control_ret["effects"] = self._last_stateful
        for name, value in attributes.items():
            if type(value) not in _ATTRIBUTE_KINDS:
                raise CallError(f"the function attribute {name!r} must be a boolean, a number or text")
            function.attr[name].MergeFromString(encode_attr(_ATTRIBUTE_KINDS[type(value)], value))
        return FunctionGraph(function, list(self.library.values()), known, is_traced=not self._calls_loaded)

    def _symbol(self, operand: Operand, consumer: Device | None) -> Symbol:
        if isinstance(operand, Literal):
            return self.constant(operand, consumer)
        if not (isinstance(operand, Symbol) and operand.trace is self):
            if id(operand) not in self.captured:
                self.captured[id(operand)] = (operand, self.parameter(operand))
            operand = self.captured[id(operand)][1]
        if operand.task == (consumer and consumer.task) or operand.element_type.is_opaque:
            return operand
        shape, dtype = operand.spec.shape, operand.element_type
        if shape is None or None in shape:
            edge = guard(self._function, operand.edge, dtype, operand.placement.path if operand.placement else "")
            return Symbol(self, edge, operand.spec, operand.placement)
        if consumer and operand.task:
            check_size(math.prod(size or 0 for size in shape) * dtype.numpy.itemsize, operand.edge)
        return operand

    def _add(
        self, op: BoundOp, inputs: Sequence[Symbol], device: Device | None, name: str | None, specs: Sequence[Spec]
    ) -> list[Symbol]:
        name = self._unique(op.type, name)
        edges = [symbol.edge for symbol in inputs]
        if effects(op.type).stateful:
            # One chain through all stateful ops keeps them in the order written.
            edges += [f"^{self._last_stateful}"] if self._last_stateful else []
            self._last_stateful = name
        node = self._function.node_def.add(name=name, op=op.type, input=edges, device=device.path if device else "")
        for key, value in op.attrs:
            node.attr[key.decode()].MergeFromString(value)
        return [Symbol(self, f"{name}:{edge}", spec, device) for edge, spec in zip(op.output_names, specs, strict=True)]

    def _unique(self, stem: str, wanted: str | None) -> str:
        if wanted is not None and not _NODE_NAME.fullmatch(wanted):
            raise CallError(f"{wanted!r} is not a node name: use letters, digits and _ . / -")
        name = wanted or f"{stem.lstrip('_')}_{len(self._names)}"
        while name in self._names:
            name = f"{name}_{len(self._names)}"
        self._names.add(name)
        return name
