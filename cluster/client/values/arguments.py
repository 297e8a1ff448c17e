"""Binds what a caller passes to an op's parameters, the same way whether it runs, is traced or is only checked."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cluster.client.values.node import Cover, Node, node_of
from cluster.errors import CallError
from cluster.native import ops
from cluster.native.dtypes import Array, DType, to_array
from cluster.native.ops import BoundOp
from cluster.native.shapes import Spec, infer
from cluster.topology.names import Device, TaskName


class Literal(NamedTuple):
    """A value given in place of a tensor."""

    array: Array
    element_type: DType

    @property
    def spec(self) -> Spec:
        return Spec.of(self.array, self.element_type)


_WIDENING = (DType.int32, DType.int64, DType.float32, DType.float64, DType.complex128)
type Operand = Node | Literal
# One entry for each of the op's parameters.
type Inputs = Sequence[Operand | list[Operand]]


def bind_call(op_type: str, given: Sequence[Any], attrs: Mapping[str, Any] | None) -> tuple[BoundOp, Inputs]:
    types = tuple([item.element_type for item in given if isinstance(item, Node)])
    if not attrs and len(types) == len(given) == ops.fixed_input_count(op_type):
        # One tensor for each parameter leaves nothing to group or convert.
        return ops.bind(op_type, types, ()), given
    parameters = ops.parameters(op_type)
    groups = [
        [_unwrap(item, parameter) for item in (group if parameter.is_list else (group,))]
        for parameter, group in zip(parameters, ops.group_inputs(op_type, given), strict=True)
    ]
    encoded = ops.encode_attrs(op_type, attrs) if attrs else ()
    members: dict[str, list[Any]] = {}
    for parameter, group in zip(parameters, groups, strict=True):
        if parameter.type_attr and group:
            members.setdefault(parameter.type_attr, []).extend(group)
    settled = {name: _settle_type(op_type, name, items, attrs or {}) for name, items in members.items()}
    inputs: list[Any] = []
    for parameter, group in zip(parameters, groups, strict=True):
        dtype = parameter.dtype or settled.get(parameter.type_attr)
        operands = [item if isinstance(item, Node) else Literal(*to_array(item, dtype)) for item in group]
        inputs.append(operands if parameter.is_list else operands[0])
    return ops.bind(op_type, _each(inputs, "element_type"), encoded), inputs


def _settle_type(op_type: str, type_attr: str, values: Sequence[Any], attrs: Mapping[str, Any]) -> DType:
    """The attribute's type, a tensor's, an array's, the widest among Python numbers, or one that the op takes."""
    if type_attr in attrs:
        return DType.parse(attrs[type_attr])
    for value in values:
        if isinstance(value, Node):
            return value.element_type
    allowed = ops.allowed_types(op_type, type_attr)
    typed = [value for value in values if hasattr(value, "dtype")]
    found = [to_array(value)[1] for value in typed[:1] or values]
    widest = max(found, key=lambda dtype: _WIDENING.index(dtype) if dtype in _WIDENING else -1)
    return widest if typed or not allowed or widest in allowed else allowed[0]


def _unwrap(item: Any, parameter: ops.Parameter) -> Any:
    return node_of(item, parameter.dtype is DType.resource) if isinstance(item, Cover) else item


def _each(inputs: Inputs, attribute: str) -> tuple[Any, ...]:
    return tuple(
        [
            tuple([getattr(item, attribute) for item in group])
            if isinstance(group, list)
            else getattr(group, attribute)
            for group in inputs
        ]
    )


def flatten(inputs: Inputs) -> list[Operand]:
    return [item for group in inputs for item in (group if isinstance(group, list) else (group,))]


def infer_outputs(op: BoundOp, inputs: Inputs) -> tuple[Spec, ...]:
    return infer(op, _each(inputs, "spec"))


def place(op: BoundOp, operands: Sequence[Operand], wanted: Device | None, client: TaskName) -> Device | None:
    """Where an op runs: with its resource, else where it is told to, else with its first remote input."""
    tensors = [operand for operand in operands if isinstance(operand, Node)]
    for tensor in tensors:
        if len(tensor.parts) > 1:
            if wanted is None or wanted.task not in (tasks := [part.task for part in tensor.parts]):
                choices = ", ".join(str(part.task) for part in tensor.parts)
                raise CallError(f"{op.type} has a packed input, so it needs task= one of {choices}")
            return tensor.parts[tasks.index(wanted.task)].placement
        if tensor.element_type is DType.resource and (home := tensor.parts[0].placement) and "Call" not in op.type:
            if wanted and wanted.task != home.task:
                raise CallError(f"{op.type} cannot run on {wanted.task}: its resource lives on {home.task}")
            return home
    return wanted or first_remote_home(tensors, client)


def first_remote_home(tensors: Sequence[Node], client: TaskName) -> Device | None:
    return next((home for t in tensors if (home := t.parts[0].placement) and home.task != client), None)
