"""For each op that can run on a part of the rows: which inputs it takes in part, and where the rows come out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import tensor_util


@dataclass
class Op:
    """One that is about to be made. Its input number `lead` is split along `axis`."""

    type: str
    inputs: list[Any]
    attrs: Mapping[str, Any]
    lead: int
    axis: int

    def rank(self, index: int | None = None) -> int:
        return len(self.inputs[self.lead if index is None else index].shape)

    def axes_in(self, index: int, rank: int | None = None) -> list[int] | None:
        """The axes of the lead that this input names, if it is a constant."""
        value = tf.get_static_value(self.inputs[index])
        return None if value is None else [int(axis) % (rank or self.rank()) for axis in np.ravel(value)]

    def number(self, name: str, default: int = 0) -> int:
        return int(self.attrs[name].i) if name in self.attrs else default

    def flag(self, name: str) -> bool:
        return name in self.attrs and bool(self.attrs[name].b)


class Plan(NamedTuple):
    """`inputs` has the axis along which to split each. Those that are not in it are made whole."""

    inputs: Mapping[int, int]
    output_axis: int
    may_broadcast: bool = False


Rule = Callable[[Op], Plan | None]
RULES: dict[str, Rule] = {}


def _rule_for(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _only_the_lead(op: Op, output_axis: int, index: int = 0) -> Plan | None:
    return Plan({index: op.axis}, output_axis) if op.lead == index else None


def _without(op: Op, dropped: Iterable[int] | None) -> Plan | None:
    if dropped is None or op.axis in dropped:
        return None
    return _only_the_lead(op, op.axis - sum(axis < op.axis for axis in dropped))


@_rule_for(
    """Abs Acos Add AddN AddV2 Asin Atan Atan2 BitwiseAnd BitwiseOr BitwiseXor Cast Ceil CheckNumerics ClipByValue Cos
    Cosh Digamma Div DivNoNan Elu EnsureShape Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual
    Identity IsFinite IsInf IsNan LeakyRelu Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mul MulNoNan Neg NotEqual OnesLike Pow PreventGradient RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt
    SelectV2 Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square SquaredDifference StopGradient Sub Tan
    Tanh Xdivy Xlog1py Xlogy ZerosLike"""
)
def _elementwise(op: Op) -> Plan | None:
    from_the_end = op.rank() - op.axis
    axes = {index: op.rank(index) - from_the_end for index in range(len(op.inputs))}
    split = {index: axis for index, axis in axes.items() if axis >= 0 and op.inputs[index].shape[axis] != 1}
    return Plan(split, max(axes.values()), may_broadcast=True)


@_rule_for("Select")
def _select(op: Op) -> Plan | None:
    return _elementwise(op) if op.rank(0) == op.rank(1) else None


@_rule_for(
    """AdjustContrastv2 AvgPool AvgPool3D BiasAdd Conv2D Conv3D DepthToSpace DepthwiseConv2dNative ExtractImagePatches
    HSVToRGB LRN MaxPool MaxPool3D RGBToHSV ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor
    SpaceToDepth"""
)
def _batch_first(op: Op) -> Plan | None:
    is_batch = op.axis == 0 and op.rank() > (3 if op.type == "AdjustContrastv2" else 1)
    return _only_the_lead(op, 0) if is_batch else None


@_rule_for("LogSoftmax Softmax TopKV2")
def _along_the_last_axis(op: Op) -> Plan | None:
    return _only_the_lead(op, op.axis) if op.axis < op.rank() - 1 else None


@_rule_for("ImageProjectiveTransformV3 InTopKV2 SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _two_batches(op: Op) -> Plan | None:
    return Plan({0: 0, 1: 0}, 0, may_broadcast=True) if op.axis == 0 and op.lead < 2 else None


@_rule_for("All Any ArgMax ArgMin Max Mean Min Prod Sum")
def _reduction(op: Op) -> Plan | None:
    plan = _without(op, op.axes_in(1))
    return plan and plan._replace(output_axis=op.axis) if op.flag("keep_dims") else plan


@_rule_for("Cumprod Cumsum ReverseV2")
def _along_an_axis(op: Op) -> Plan | None:
    return _without(op, op.axes_in(1)) and _only_the_lead(op, op.axis)


@_rule_for("Split SplitV")
def _split(op: Op) -> Plan | None:
    value, axis = (1, 0) if op.type == "Split" else (0, 2)
    return _only_the_lead(op, op.axis, value) if op.axes_in(axis) not in (None, [op.axis]) else None


@_rule_for("ConcatV2")
def _concat(op: Op) -> Plan | None:
    if op.axes_in(-1) in (None, [op.axis]):
        return None
    return Plan(dict.fromkeys(range(len(op.inputs) - 1), op.axis), op.axis)


@_rule_for("Pack")
def _stack(op: Op) -> Plan | None:
    new_axis = op.number("axis") % (op.rank() + 1)
    return Plan(dict.fromkeys(range(len(op.inputs)), op.axis), op.axis + (new_axis <= op.axis))


@_rule_for("Unpack")
def _unstack(op: Op) -> Plan | None:
    return _without(op, [op.number("axis") % op.rank()])


@_rule_for("Squeeze")
def _squeeze(op: Op) -> Plan | None:
    named = op.attrs["squeeze_dims"].list.i if "squeeze_dims" in op.attrs else ()
    return _without(op, [axis % op.rank() for axis in named] or None)


@_rule_for("ExpandDims")
def _expand(op: Op) -> Plan | None:
    new = op.axes_in(1, op.rank() + 1)
    return _only_the_lead(op, op.axis + (new[0] <= op.axis)) if new else None


@_rule_for("OneHot")
def _one_hot(op: Op) -> Plan | None:
    return _only_the_lead(op, op.axis + (op.number("axis", -1) % (op.rank() + 1) <= op.axis))


@_rule_for("Transpose")
def _transpose(op: Op) -> Plan | None:
    order = op.axes_in(1)
    return _only_the_lead(op, order.index(op.axis)) if order else None


@_rule_for("MirrorPad Pad PadV2")
def _pad(op: Op) -> Plan | None:
    paddings = tf.get_static_value(op.inputs[1])
    return None if paddings is None or paddings[op.axis].any() else _only_the_lead(op, op.axis)


@_rule_for("Tile")
def _tile(op: Op) -> Plan | None:
    multiples = tensor_util.constant_value_as_shape(op.inputs[1])
    return _only_the_lead(op, op.axis) if multiples.rank and multiples[op.axis] == 1 else None


@_rule_for("StridedSlice")
def _index(op: Op) -> Plan | None:
    if (strides := tf.get_static_value(op.inputs[3])) is None:
        return None

    def has(mask: str, place: int) -> bool:
        return bool(op.number(f"{mask}_mask") >> place & 1)

    named = sum(not (has("new_axis", place) or has("ellipsis", place)) for place in range(len(strides)))
    source = output = 0
    for place, stride in enumerate(strides):
        if has("ellipsis", place):
            if op.axis < source + op.rank() - named:
                break
            source, output = source + op.rank() - named, output + op.rank() - named
        elif has("new_axis", place):
            output += 1
        elif source < op.axis:
            source, output = source + 1, output + (not has("shrink_axis", place))
        elif has("begin", place) and has("end", place) and stride == 1 and not has("shrink_axis", place):
            break
        else:
            return None
    return _only_the_lead(op, output + op.axis - source)


@_rule_for("GatherV2 ResourceGather")
def _gather(op: Op) -> Plan | None:
    is_variable, batch_axes = op.type == "ResourceGather", op.number("batch_dims")
    along = [0] if is_variable else op.axes_in(2, op.rank(0))
    if batch_axes:
        return Plan({0: op.axis, 1: op.axis}, op.axis) if op.axis < batch_axes and not is_variable else None
    if along and op.lead == 1:
        return Plan({1: op.axis}, along[0] + op.axis)
    if not along or along[0] == op.axis:
        return None
    return _only_the_lead(op, op.axis if op.axis < along[0] else op.axis + op.rank(1) - 1)


@_rule_for("MatMul")
def _matmul(op: Op) -> Plan | None:
    kept = (int(op.flag("transpose_a")), int(not op.flag("transpose_b")))[op.lead]
    return Plan({op.lead: kept}, op.lead) if op.axis == kept else None


@_rule_for("BatchMatMulV2 BatchMatMulV3")
def _batch_matmul(op: Op) -> Plan | None:
    return _elementwise(op) if op.axis < op.rank() - 2 else None


@_rule_for("Einsum")
def _einsum(op: Op) -> Plan | None:
    operands, result = op.attrs["equation"].s.decode().split("->")
    terms = operands.split(",")
    # Digits stand for the axes under an ellipsis, which line up at its end.
    widths = [op.rank(index) - len(term) + 3 if "..." in term else 0 for index, term in enumerate(terms)]
    terms = [term.replace("...", "0123456789"[:width][::-1]) for term, width in zip(terms, widths, strict=True)]
    result, letter = result.replace("...", "0123456789"[: max(widths)][::-1]), terms[op.lead][op.axis]
    if result.count(letter) != 1 or any(term.count(letter) > 1 for term in terms):
        return None
    axes = {index: term.index(letter) for index, term in enumerate(terms) if letter in term}
    split = {index: axis for index, axis in axes.items() if op.inputs[index].shape[axis] != 1}
    return Plan(split, result.index(letter), may_broadcast=True)
