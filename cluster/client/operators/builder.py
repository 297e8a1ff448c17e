"""Makes the ops of one expression, all on one device."""

from collections.abc import Iterable, Sequence
from typing import Any

from cluster.client.engines.dispatcher import Dispatcher
from cluster.client.values.arguments import first_remote_home
from cluster.client.values.node import Node
from cluster.errors import CallError
from cluster.native.dtypes import DType


class Builder:
    """The device is that of the first of `operands` that is on a task."""

    def __init__(self, dispatcher: Dispatcher, operands: Iterable[object]) -> None:
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        if any(len(node.parts) > 1 for node in nodes):
            raise CallError("a packed tensor has one value on each of its tasks; pick one from .parts")
        self._dispatcher = dispatcher
        self._device = first_remote_home(nodes, dispatcher.base.name)

    def __call__(self, op_type: str, *inputs: Any, **attrs: Any) -> Node:
        return self.several(op_type, *inputs, **attrs)[0]

    def several(self, op_type: str, *inputs: Any, **attrs: Any) -> Sequence[Node]:
        return self._dispatcher.op(op_type, inputs, self._device, attrs)

    def cast(self, node: Node, dtype: DType) -> Node:
        return node if node.element_type is dtype else self("Cast", node, DstT=dtype)


def shape_of(node: Node) -> tuple[int | None, ...]:
    if (shape := node.spec.shape) is None:
        raise CallError("this needs the tensor's number of dimensions, which is not known while tracing")
    return shape
