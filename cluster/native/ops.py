"""What TensorFlow knows about an op: its definition, and how arguments and attributes bind to it."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cluster import protos
from cluster.errors import CallError, ConfigError, unknown
from cluster.native.dtypes import DType, fill_shape_proto, fill_tensor_proto, to_array
from cluster.native.library import NativeError, api, take_buffer
from cluster.topology.fields import convert

# An argument is one input, or a tuple of them where the op takes a list.
type InputTypes = tuple[DType | tuple[DType, ...], ...]
type Attrs = tuple[tuple[bytes, bytes], ...]


class BoundOp(NamedTuple):
    """An op with every attribute decided. Attributes are serialized, so that it can be a cache key."""

    type: str
    attrs: Attrs
    inputs: InputTypes
    outputs: tuple[DType, ...]
    output_names: tuple[str, ...]


@functools.cache
def _empty_graph() -> int:
    return int(api.TF_NewGraph())


@functools.cache
def op_names() -> list[str]:
    return [op.name for op in protos.parse("OpList", take_buffer(api.TF_GetAllOpList())).op]


@functools.cache
def op_def(op_type: str) -> protos.Proto:
    buffer = api.TF_NewBuffer()
    try:
        if not op_type.isidentifier():
            raise CallError(unknown("op", op_type, op_names()))
        api.TF_GraphGetOpDef(_empty_graph(), op_type.encode(), buffer)
    except NativeError:
        raise CallError(unknown("op", op_type, op_names())) from None
    finally:
        content = take_buffer(buffer)
    return protos.parse("OpDef", content)


class Parameter(NamedTuple):
    name: str
    is_list: bool
    dtype: DType | None
    type_attr: str


@functools.cache
def parameters(op_type: str) -> tuple[Parameter, ...]:
    definition = op_def(op_type)
    if any(argument.is_ref for argument in (*definition.input_arg, *definition.output_arg)):
        raise CallError(f"{op_type} works on reference variables, which eager execution does not have")
    return tuple(
        Parameter(
            argument.name,
            bool(argument.number_attr or argument.type_list_attr),
            DType(argument.type) if argument.type else None,
            argument.type_attr,
        )
        for argument in definition.input_arg
    )


@functools.cache
def fixed_input_count(op_type: str) -> int | None:
    """None if the op takes a list."""
    wanted = parameters(op_type)
    return None if any(parameter.is_list for parameter in wanted) else len(wanted)


def group_inputs(op_type: str, inputs: Sequence[Any]) -> Sequence[Any]:
    """One entry for each parameter. Where an op has a single list parameter, its items may be given flat."""
    wanted = parameters(op_type)
    lists = [position for position, parameter in enumerate(wanted) if parameter.is_list]
    if len(lists) == 1 and len(inputs) >= len(wanted) - 1:
        start, end = lists[0], len(inputs) - (len(wanted) - 1 - lists[0])
        if end - start != 1 or not isinstance(inputs[start], list | tuple):
            inputs = [*inputs[:start], inputs[start:end], *inputs[end:]]
    if len(inputs) != len(wanted):
        names = ", ".join(parameter.name for parameter in wanted)
        raise CallError(f"{op_type} takes {len(wanted)} inputs ({names}); got {len(inputs)}")
    for position in lists:
        if not isinstance(inputs[position], list | tuple):
            raise CallError(f"the input {wanted[position].name!r} of {op_type} is a list of tensors")
    return inputs


def encode_attrs(op_type: str, attrs: Mapping[str, Any]) -> Attrs:
    kinds = {attr.name: attr.type for attr in op_def(op_type).attr}
    encoded = []
    for name, value in attrs.items():
        if name not in kinds:
            raise CallError(f"{op_type} has an {unknown('attribute', name, kinds)}")
        try:
            encoded.append((name.encode(), encode_attr(kinds[name], value)))
        except (ConfigError, TypeError, ValueError) as error:
            raise CallError(f"the attribute {name!r} of {op_type} is of type {kinds[name]}: {error}") from None
    return tuple(encoded)


_SCALAR_FIELDS: dict[str, tuple[str, Any]] = {
    "string": ("s", lambda value: value if isinstance(value, bytes) else convert(value, str).encode()),
    "int": ("i", lambda value: convert(value, int)),
    "float": ("f", lambda value: convert(value, float)),
    "bool": ("b", lambda value: convert(value, bool)),
    "type": ("type", DType.parse),
}


def encode_attr(kind: str, value: Any) -> bytes:
    proto = protos.new("AttrValue")
    element = kind.removeprefix("list(").removesuffix(")")
    if element != kind:
        proto.list.SetInParent()
        value = value.tolist() if hasattr(value, "tolist") else value
        for item in value if isinstance(value, list | tuple) else [value]:
            if element in _SCALAR_FIELDS:
                field, read = _SCALAR_FIELDS[element]
                getattr(proto.list, field).append(read(item))
            else:
                _fill_message(getattr(proto.list, element).add(), element, item)
    elif kind in _SCALAR_FIELDS:
        field, read = _SCALAR_FIELDS[kind]
        setattr(proto, field, read(value))
    else:
        _fill_message(getattr(proto, kind), kind, value)
    return bytes(proto.SerializeToString())


def _fill_message(proto: protos.Proto, kind: str, value: Any) -> None:
    if kind == "shape":
        fill_shape_proto(proto, None if value is None else tuple(convert(value, list[int | None])))
    elif kind == "tensor":
        fill_tensor_proto(proto, *to_array(value))
    else:
        proto.name = value if isinstance(value, str) else value.name


@functools.lru_cache(maxsize=4096)
def bind(op_type: str, inputs: InputTypes, attrs: Attrs = ()) -> BoundOp:
    """Infer the attributes that the inputs decide, fill in defaults, and work out the outputs."""
    definition = op_def(op_type)
    values = {name.decode(): protos.parse("AttrValue", value) for name, value in attrs}
    for argument, given in zip(definition.input_arg, inputs, strict=True):
        _infer_from_input(op_type, argument, given, values)
    for attr in definition.attr:
        if attr.name not in values:
            if not attr.HasField("default_value"):
                raise CallError(f"{op_type} needs the attribute {attr.name!r} ({attr.type})")
            values[attr.name] = attr.default_value
    outputs = [
        (DType(dtype), f"{argument.name}:{position}")
        for argument in definition.output_arg
        for position, dtype in enumerate(argument_types(argument, values))
    ]
    return BoundOp(
        op_type,
        tuple((name.encode(), value.SerializeToString()) for name, value in values.items()),
        inputs,
        tuple(dtype for dtype, _ in outputs),
        tuple(name for _, name in outputs),
    )


def argument_types(argument: protos.Proto, attrs: Mapping[str, protos.Proto]) -> list[int]:
    if argument.type_list_attr:
        return list(attrs[argument.type_list_attr].list.type)
    count = attrs[argument.number_attr].i if argument.number_attr else 1
    if not 0 <= count <= 1_000_000:
        raise CallError(f"the attribute {argument.number_attr!r} lies between 0 and 1,000,000; got {count}")
    return [argument.type or attrs[argument.type_attr].type] * int(count)


def _infer_from_input(
    op_type: str, argument: protos.Proto, given: DType | tuple[DType, ...], values: dict[str, protos.Proto]
) -> None:
    dtypes = given if isinstance(given, tuple) else (given,)
    if argument.number_attr:
        values.setdefault(argument.number_attr, protos.new("AttrValue", i=len(dtypes)))
    if argument.type_list_attr:
        values.setdefault(argument.type_list_attr, protos.new("AttrValue", list={"type": dtypes}))
    if argument.type_attr and dtypes:
        values.setdefault(argument.type_attr, protos.new("AttrValue", type=dtypes[0]))
    if dtypes and (wanted := argument_types(argument, values)) != list(dtypes):
        wanted_names, got_names = (", ".join(DType(item).name for item in items) for items in (wanted, dtypes))
        raise CallError(f"the input {argument.name!r} of {op_type} must be {wanted_names}; got {got_names}")


def attr_to_python(value: protos.Proto) -> Any:
    """A plain value for an AttrValue; tensors stay protos."""
    if value.HasField("list"):
        return [_plain(field.name, item) for field, items in value.list.ListFields() for item in items]
    field = value.WhichOneof("value")
    return _plain(field, getattr(value, field)) if field else None


def _plain(field: str, item: Any) -> Any:
    if field == "shape":
        return None if item.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in item.dim)
    if field == "type":
        return DType(item).name if item else None
    if field == "s":
        return item.decode(errors="backslashreplace")
    return item.name if field == "func" else item


class Effects(NamedTuple):
    """`blocks` means that it can wait without limit on a healthy task, as a dequeue does."""

    stateful: bool
    writes: bool
    blocks: bool
    calls_function: bool


# These overwrite their first input. Tensors here never change, so each is given a copy of it.
IN_PLACE_OPS = frozenset(("InplaceAdd", "InplaceSub", "InplaceUpdate", "_ParallelConcatUpdate"))
_ONLY_READS = re.compile(
    r"ReadVariableOp|VariableShape|VarIsInitializedOp|VarHandleOp|ResourceGather.*|QueueSize.*|QueueIsClosed.*"
    r"|Random(Uniform|Standard|Gamma|Poisson).*|RandomShuffle|TruncatedNormal|Multinomial|Assert|Timestamp|Print.*"
    r"|DeepCopy"
)
_MAY_BLOCK = re.compile(
    r"Queue(En|De)queue.*|Collective.*|Nccl.*|BarrierTakeMany|.*(Stage|Unstage|Peek).*|IteratorGetNext.*|MutexLock"
    r"|.*Recv|.*TakeGradient|ReaderRead.*"
)


@functools.cache
def effects(op_type: str) -> Effects:
    stateful = op_def(op_type).is_stateful
    return Effects(
        stateful,
        stateful and not _ONLY_READS.fullmatch(op_type),
        bool(_MAY_BLOCK.fullmatch(op_type)),
        any("func" in attr.type for attr in op_def(op_type).attr),
    )


@functools.cache
def makes_named_resource(op_type: str) -> bool:
    """As a queue's or a table's op does."""
    definition = op_def(op_type)
    is_resource = any(argument.type == DType.resource for argument in definition.output_arg)
    return is_resource and {"container", "shared_name"} <= {attr.name for attr in definition.attr}


@functools.cache
def allowed_types(op_type: str, type_attr: str) -> tuple[DType, ...]:
    """With the default first. Empty if any type will do."""
    attr = next(attr for attr in op_def(op_type).attr if attr.name == type_attr)
    allowed = [number for number in attr.allowed_values.list.type if number in set(DType)]
    preferred = attr.default_value.type or DType.float32
    return tuple(map(DType, sorted(allowed, key=lambda number: number != preferred)))
