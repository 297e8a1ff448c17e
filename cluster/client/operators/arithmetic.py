"""Arithmetic and comparisons. NumPy's own function of each name decides the types."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cluster.client.operators.builder import Builder, shape_of
from cluster.client.values.node import Node
from cluster.errors import CallError
from cluster.native.dtypes import Array, DType, to_array

type Value = Node | Array
type Recipe = Callable[..., Node]
_WEAK = (int, float, complex)
_COMPARISONS: dict[np.ufunc, str] = {
    np.less: "Less",
    np.less_equal: "LessEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterEqual",
}


def apply(op: Builder, function: np.ufunc, *operands: Any) -> Node:
    """An operand is a node, or anything that NumPy takes."""
    if any(isinstance(operand, Node) and operand.element_type.numpy.kind == "O" for operand in operands):
        if function is not np.add:
            raise CallError(f"{function.__name__} needs numbers")
        return op("Add", *operands)
    values = [one if isinstance(one, Node) or type(one) in _WEAK else np.asarray(one) for one in operands]
    if function in _COMPARISONS:
        values = [_comparable(value, values) for value in values]
    *inputs, output = _resolve(function, tuple(map(_type_of, values)))
    working = _working_type(function, inputs[0])
    values = [
        op.cast(op.cast(value, inputs[0]), working)
        if isinstance(value, Node)
        else _constant(value, inputs[0]).astype(working.numpy)
        for value in values
    ]
    recipe = _COMPARISONS.get(function) or _RECIPES[function]
    return op.cast(op(recipe, *values) if isinstance(recipe, str) else recipe(op, working, *values), output)


def _type_of(value: Any) -> Any:
    if isinstance(value, Node):
        return value.element_type.numpy
    return type(value) if type(value) in _WEAK else value.dtype


def _constant(value: Any, dtype: DType) -> Array:
    """A Python integer must fit the type that it takes on."""
    with np.errstate(over="ignore"):
        is_integer = type(value) is int and dtype.numpy.kind in "iu"
        return to_array(value, dtype)[0] if is_integer else np.asarray(value).astype(dtype.numpy)


def _comparable(value: Any, among: list[Any]) -> Any:
    """An integer can be compared with a type that cannot hold it."""
    kinds = [dtype for dtype in map(_type_of, among) if isinstance(dtype, np.dtype) and dtype.kind in "iu"]
    if type(value) is not int or not kinds or np.iinfo(kinds[0]).min <= value <= np.iinfo(kinds[0]).max:
        return value
    return np.asarray(np.inf if value > 0 else -np.inf)


@functools.cache
def _resolve(function: np.ufunc, types: tuple[Any, ...]) -> list[DType]:
    names = " and ".join(getattr(one, "__name__", str(one)) for one in types)
    try:
        resolved = function.resolve_dtypes((*types, None))
    except TypeError:
        resolved = (np.dtype(object),)
    is_unordered = function in _COMPARISONS and resolved[0].kind == "c"
    if resolved[0].kind in "OSU" or is_unordered or len(set(resolved[:-1])) > 1:
        raise CallError(f"{function.__name__} does not work on {names}")
    return [DType.parse(dtype) for dtype in resolved]


def _working_type(function: np.ufunc, dtype: DType) -> DType:
    """One for which TensorFlow has the kernel. Integers wrap around alike in a wider or a signed type."""
    kind, size = dtype.numpy.kind, dtype.numpy.itemsize
    if dtype is DType.bool:
        return dtype if function is np.invert else DType.int8 if function is not np.matmul else DType.int64
    if kind in "iu" and function in (np.power, np.matmul, np.negative):
        return dtype if dtype is DType.int32 else DType.int64
    if kind not in "iuc" and size < 4 and function in (np.floor_divide, np.remainder, np.power, np.matmul):
        return DType.float32
    return dtype


def _floor_divide(op: Builder, dtype: DType, a: Value, b: Value) -> Node:
    if dtype.numpy.kind in "iu":
        return op("FloorDiv", a, b)
    # FloorDiv rounds the quotient first, and so gives 10 for 1 // 0.1, which does not go with the remainder.
    zero, rest = np.zeros((), dtype.numpy), op("Mod", a, b)
    overshoots = op(
        "LogicalAnd", op("NotEqual", rest, zero), op("NotEqual", op("Less", rest, zero), op("Less", b, zero))
    )
    quotient = op("Round", op("Sub", op("RealDiv", op("Sub", a, rest), b), op.cast(overshoots, dtype)))
    return op("SelectV2", op("Equal", b, zero), op("RealDiv", a, b), quotient)


def _power(op: Builder, dtype: DType, a: Value, b: Value) -> Node:
    if dtype.numpy.kind != "c":
        return op("Pow", a, b)
    # Pow goes by the logarithm, which zero does not have.
    zero, one = np.zeros((), dtype.numpy), np.ones((), dtype.numpy)
    return op("SelectV2", op("Equal", b, zero), one, op("Pow", a, b))


def _shift(op_type: str, op: Builder, dtype: DType, a: Value, b: Value) -> Node:
    """TensorFlow cuts a count down to the width of the type. NumPy shifts all bits out."""
    zero, last = (np.array(count, dtype.numpy) for count in (0, 8 * dtype.numpy.itemsize - 1))
    fits = op("LogicalAnd", op("GreaterEqual", b, zero), op("LessEqual", b, last))
    keeps_sign = op_type == "RightShift" and dtype.numpy.kind == "i"
    return op("SelectV2", fits, op(op_type, a, b), op(op_type, a, last) if keeps_sign else zero)


def _matmul(op: Builder, dtype: DType, a: Value, b: Value) -> Node:
    ranks = [len(shape_of(value)) if isinstance(value, Node) else value.ndim for value in (a, b)]
    if 0 in ranks:
        raise CallError("@ does not take a scalar; use *")
    # A vector is a row on the left and a column on the right, and that axis is gone from the result.
    axes = [axis for axis, rank in zip((-2, -1), ranks, strict=True) if rank == 1]
    a, b = (op("ExpandDims", value, axis) if axis in axes else value for value, axis in ((a, -2), (b, -1)))
    product = op("BatchMatMulV2", a, b)
    return op("Squeeze", product, squeeze_dims=axes) if axes else product


def _absolute(op: Builder, dtype: DType, a: Node) -> Node:
    if dtype.numpy.kind == "c":
        return op("ComplexAbs", a, Tout=np.finfo(dtype.numpy).dtype)
    return a if dtype.numpy.kind == "u" else op("Abs", a)


_RECIPES: dict[np.ufunc, str | Recipe] = {
    np.add: "AddV2",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.true_divide: "RealDiv",
    np.floor_divide: _floor_divide,
    np.remainder: "FloorMod",
    np.power: _power,
    np.matmul: _matmul,
    np.bitwise_and: "BitwiseAnd",
    np.bitwise_or: "BitwiseOr",
    np.bitwise_xor: "BitwiseXor",
    np.left_shift: functools.partial(_shift, "LeftShift"),
    np.right_shift: functools.partial(_shift, "RightShift"),
    np.negative: "Neg",
    np.positive: lambda op, dtype, a: a,
    np.absolute: _absolute,
    np.invert: lambda op, dtype, a: op("LogicalNot" if dtype is DType.bool else "Invert", a),
}
FUNCTIONS = frozenset((*_RECIPES, *_COMPARISONS))
