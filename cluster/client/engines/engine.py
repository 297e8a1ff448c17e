"""What takes a client's work: it is run at once, recorded into a function, or only checked."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import NoReturn, Protocol

from cluster.client.functions.graph import FunctionGraph
from cluster.client.values.arguments import Inputs, Literal, Operand
from cluster.client.values.node import Node
from cluster.errors import CallError
from cluster.native.dtypes import Array, DType
from cluster.native.ops import BoundOp
from cluster.native.shapes import Spec
from cluster.topology.names import Device, TaskName


class Engine(Protocol):
    def constant(self, literal: Literal, device: Device | None) -> Node: ...

    def copy(self, node: Node, device: Device) -> Node: ...

    def apply(
        self, op: BoundOp, inputs: Inputs, wanted: Device | None, name: str | None, known: Sequence[Spec] = ()
    ) -> Sequence[Node]:
        """`name` is for the op's node in a graph, and `known` has its outputs if the op alone does not tell."""

    def apply_and_fetch(self, op: BoundOp, inputs: Inputs) -> Array: ...

    def call(self, graph: FunctionGraph, operands: Sequence[Operand], wanted: Device | None) -> Sequence[Node]: ...

    def refer_to(self, graph: FunctionGraph, device: Device) -> str:
        """The name by which an op on `device` can call the function."""

    def variable(
        self, initial: Operand | None, dtype: DType, device: Device, shared_name: str | None
    ) -> tuple[Node, Spec]:
        """Its handle, and what it holds."""


class BaseEngine(Engine, Protocol):
    """The engine outside any trace. It also has the values that a trace can only refer to."""

    name: TaskName

    def fetch(self, node: Node) -> Array: ...

    def pack(self, nodes: Sequence[Node]) -> Node: ...

    def known_tasks(self) -> Collection[TaskName]: ...

    def private_name(self) -> dict[str, str]:
        """The attributes that make a resource this client's own."""

    def sweep_functions(self) -> None:
        """Take the functions that nobody holds off the tasks."""

    def all_or_nothing(self) -> AbstractContextManager[None]:
        """Wait for the calls made inside. The first to fail cancels the rest, and is raised."""


def no_value() -> NoReturn:
    raise CallError("a tensor inside a traced function has no value yet; return it from the function")
