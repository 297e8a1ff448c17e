"""TensorFlow's own shape inference for one op, with no device and no server."""

import ctypes
import functools
import itertools
import math
import re
from typing import NamedTuple, cast

from cluster import protos
from cluster.errors import CallError
from cluster.native.dtypes import Array, DType, fill_tensor_proto
from cluster.native.library import NativeError, Output, api
from cluster.native.ops import Attrs, BoundOp, encode_attr

type Shape = tuple[int | None, ...] | None


class Spec(NamedTuple):
    """What is known of a tensor before it is computed. None stands for an unknown size or rank."""

    dtype: DType
    shape: Shape
    constant: bytes | None = None

    def fits(self, limit: int) -> bool | None:
        """Whether these are plain numbers of at most `limit` bytes. None if that depends on an unknown size."""
        if not self.dtype.is_plain:
            return False
        if self.shape is None or None in self.shape:
            return None
        return math.prod(cast(tuple[int, ...], self.shape)) * self.dtype.numpy.itemsize <= limit

    @classmethod
    def of(cls, array: Array, dtype: DType) -> Spec:
        """Short integer vectors keep their value, since it decides the shape of ops such as Reshape."""
        if dtype not in (DType.int32, DType.int64) or array.size > 64:
            return cls(dtype, array.shape)
        return cls(dtype, array.shape, constant_attr(array, dtype))


def constant_attr(array: Array, dtype: DType) -> bytes:
    value = protos.new("AttrValue")
    fill_tensor_proto(value.tensor, array, dtype)
    return bytes(value.SerializeToString())


@functools.lru_cache(maxsize=4096)
def infer(op: BoundOp, inputs: tuple[Spec | tuple[Spec, ...], ...]) -> tuple[Spec, ...]:
    """The outputs of `op`. Raises CallError where the inputs' shapes or types cannot work."""
    graph = _Graph()
    source = functools.cache(graph.source)
    try:
        sources = [source(spec) if isinstance(spec, Spec) else [source(item) for item in spec] for spec in inputs]
        node = graph.add(op.type, op.attrs, sources)
        return tuple(Spec(dtype, graph.shape(Output(node, index))) for index, dtype in enumerate(op.outputs))
    except NativeError as error:
        reason = re.sub(r" for '.*?' with input shapes|\s*; NodeDef:.*", _keep_shapes, str(error), flags=re.S)
        raise CallError(f"{op.type} cannot take these inputs: {reason}") from None
    finally:
        api.TF_DeleteGraph(graph.pointer)


@functools.lru_cache(maxsize=4096)
def foresee(op: BoundOp, shapes: tuple[Shape, ...]) -> tuple[Spec, ...] | None:
    """The outputs for inputs of these shapes, in the order that they are passed. None if they cannot work."""
    left = iter(shapes)
    inputs = [
        tuple([Spec(dtype, next(left)) for dtype in given]) if isinstance(given, tuple) else Spec(given, next(left))
        for given in op.inputs
    ]
    try:
        return infer.__wrapped__(op, tuple(inputs))
    except CallError:
        return None


def _keep_shapes(match: re.Match[str]) -> str:
    return ", with input shapes" if match[0].endswith("input shapes") else ""


class _Graph:
    def __init__(self) -> None:
        self.pointer = api.TF_NewGraph()
        self._numbers = itertools.count()

    def source(self, spec: Spec) -> Output:
        dtype = (b"dtype", encode_attr("type", spec.dtype))
        if spec.constant is not None:
            return Output(self.add("Const", (dtype, (b"value", spec.constant)), []), 0)
        return Output(self.add("Placeholder", (dtype, (b"shape", encode_attr("shape", spec.shape))), []), 0)

    def add(self, op_type: str, attrs: Attrs, inputs: list[Output | list[Output]]) -> int:
        node = api.TF_NewOperation(self.pointer, op_type.encode(), b"n%d" % next(self._numbers))
        for source in inputs:
            if isinstance(source, list):
                api.TF_AddInputList(node, (Output * len(source))(*source), len(source))
            else:
                api.TF_AddInput(node, source)
        for name, value in attrs:
            api.TF_SetAttrValueProto(node, name, value, len(value))
        return int(api.TF_FinishOperation(node))

    def shape(self, output: Output) -> Shape:
        rank = api.TF_GraphGetTensorNumDims(self.pointer, output)
        if rank < 0:
            return None
        sizes = (ctypes.c_int64 * rank)()
        api.TF_GraphGetTensorShape(self.pointer, output, sizes, rank)
        return tuple(size if size >= 0 else None for size in sizes)
