"""The engine of a client with no cluster. It works out types, shapes and placement, and runs nothing."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

from cluster.client.engines.engine import no_value
from cluster.client.engines.trace import Trace
from cluster.client.values.arguments import Operand
from cluster.client.values.node import Node, Symbol
from cluster.native.dtypes import DType
from cluster.native.shapes import Spec
from cluster.topology.names import Device, TaskName


class Rehearsal(Trace):
    def __init__(self, name: TaskName, tasks: Callable[[], Collection[TaskName]]) -> None:
        super().__init__("rehearsal", name)
        self.name = name
        self._tasks = tasks

    def variable(
        self, initial: Operand | None, dtype: DType, device: Device, shared_name: str | None
    ) -> tuple[Node, Spec]:
        handle = Symbol(self, "variable", Spec(DType.resource, ()), device)
        return handle, Spec(dtype, None if initial is None else initial.spec.shape)

    def fetch(self, node: Node) -> NoReturn:
        no_value()

    def pack(self, nodes: Sequence[Node]) -> Node:
        return Symbol(self, "packed", nodes[0].spec, Device(self.name), tuple(nodes))

    def known_tasks(self) -> Collection[TaskName]:
        return self._tasks()

    def private_name(self) -> dict[str, str]:
        return {}

    def sweep_functions(self) -> None:
        pass

    def all_or_nothing(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()
