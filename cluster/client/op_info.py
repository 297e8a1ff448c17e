"""Asks TensorFlow about an op without running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cluster.client.values.arguments import bind_call, infer_outputs
from cluster.client.values.node import Symbol
from cluster.native.dtypes import DType
from cluster.native.ops import attr_to_python, op_def
from cluster.native.shapes import Shape, Spec


@dataclass(frozen=True)
class OpInfo:
    """`attributes` gives each attribute's type, and `defaults` the value of those that have one."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, str]
    defaults: dict[str, Any]
    stateful: bool

    def output_shapes(
        self, *shapes: Any, dtype: Any = "float32", attrs: Mapping[str, Any] | None = None
    ) -> list[Shape]:
        """Each input is a tensor, or a shape (a tuple, with None for an unknown size) of type `dtype`.

        Raises CallError if they do not go together.
        """
        inputs: Sequence[Any] = [
            Symbol(None, "", Spec(DType.parse(dtype), shape), None)
            if shape is None or isinstance(shape, tuple)
            else shape
            for shape in shapes
        ]
        return [spec.shape for spec in infer_outputs(*bind_call(self.name, inputs, attrs))]


def op_info(op_type: str) -> OpInfo:
    """What TensorFlow knows of an op such as "MatMul": its inputs, outputs and attributes. It needs no cluster."""
    definition = op_def(op_type)
    return OpInfo(
        op_type,
        tuple(argument.name for argument in definition.input_arg),
        tuple(argument.name for argument in definition.output_arg),
        {attr.name: attr.type for attr in definition.attr},
        {attr.name: attr_to_python(attr.default_value) for attr in definition.attr if attr.HasField("default_value")},
        definition.is_stateful,
    )
