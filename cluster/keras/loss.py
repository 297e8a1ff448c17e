"""Undoes a step's own scaling of its loss by the number of workers, since it sees the global batch.

Inside a step, `num_replicas_in_sync` is 1. But a script may have kept the number from before, and then only the source
can tell `loss / workers` from `loss / 2`.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import math
import re
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf

from .messages import KerasError
from .replacing import Function, making_ops_with, replaced_for_now

_ARITHMETIC = ("Mul", "RealDiv", "DivNoNan")
_LIBRARIES = ("tensorflow.", "keras.", f"{__package__}.")
# What lies between an operator in the script and its op.
_OPERATOR_MODULES = re.compile(r"math_op|operator|weak_tensor|\.framework\.|\.util\.|\.numpy$|\.sparse$")
_MODEL_MODULES = ("keras.src.layers.", "keras.src.losses.", "keras.src.metrics.", "keras.src.optimizers.")
_KEPT_NUMBER = re.compile(r"(\w+)\s*=\s*(?:1(?:\.0?)?\s*/\s*)?[\w.()]*num_replicas_in_sync")


@contextlib.contextmanager
def as_one_replica(strategy: Any, workers: int) -> Iterator[None]:
    def make_op(make: Function, op_type: str, inputs: Sequence[Any], *rest: Any, **options: Any) -> Any:
        if op_type in _ARITHMETIC:
            scaled = [_is_scaling(op_type, inputs, index, workers) for index in range(2)]
            inputs = [tf.ones_like(one) if is_scaling else one for one, is_scaling in zip(inputs, scaled, strict=True)]
        return make(op_type, inputs, *rest, **options)

    with (
        replaced_for_now(type(strategy), "num_replicas_in_sync", lambda *_: 1),
        making_ops_with(make_op),
    ):
        yield


def refuse_kept_number(step: Function) -> None:
    """For a step that runs eagerly, and so makes no ops that could be looked at."""
    code = getattr(inspect.unwrap(step), "__code__", None)
    if code and (names := _kept_names(code.co_filename) & {*code.co_names, *code.co_freevars}):
        raise KerasError(
            f"With run_eagerly, {code.co_name} sees the global batch, and must not scale its loss by {min(names)}. "
            "Read strategy.num_replicas_in_sync inside the step."
        )


def _is_scaling(op_type: str, inputs: Sequence[Any], index: int, workers: int) -> bool:
    number, other = inputs[index], inputs[1 - index]
    value = tf.get_static_value(number) if number.shape.rank == 0 else None
    if value is None or not any(math.isclose(abs(value), one, rel_tol=1e-6) for one in (workers, 1 / workers)):
        return False
    if value < 0 or not (frame := _scripts_frame()):
        return False
    names = _names_in_operand(frame, index)
    kept = _kept_names(frame.f_code.co_filename)
    if any(name in kept or re.search("(replica|worker)s|world_size", name.lower()) for name in names or ()):
        return True
    shrinks = (value < 1) == (op_type == "Mul") and (index == 1 or op_type == "Mul")
    if names != set() and shrinks and other.shape.rank == 0 and other.dtype.is_floating and _is_in_the_step(frame):
        raise KerasError(
            f"{frame.f_code.co_filename}:{frame.f_lineno} scales a value by 1/{workers}, and there are {workers} "
            "workers. If that is the reason, write strategy.num_replicas_in_sync there. If not, write the number."
        )
    return False


def _frames(frame: FrameType | None) -> Iterator[tuple[FrameType, str]]:
    while frame:
        yield frame, frame.f_globals.get("__name__", "")
        frame = frame.f_back


def _scripts_frame() -> FrameType | None:
    """None if the op is a library's own."""
    for frame, module in _frames(sys._getframe()):
        if not module.startswith(_LIBRARIES):
            return frame
        if not (module in (__name__, making_ops_with.__module__) or _OPERATOR_MODULES.search(module)):
            break
    return None


def _is_in_the_step(frame: FrameType) -> bool:
    """And not in a layer, a loss or a metric, which Keras never asks to scale anything."""
    return not any(module.startswith(_MODEL_MODULES) for _, module in _frames(frame))


def _kept_names(file: str) -> set[str]:
    return set(_KEPT_NUMBER.findall("".join(linecache.getlines(file))))


def _names_in_operand(frame: FrameType, index: int) -> set[str] | None:
    """Empty for a plain number, and None if the source cannot be read."""
    where = getattr(inspect.getframeinfo(frame), "positions", None)
    for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
        if where != tuple(getattr(node, key, 0) for key in ("lineno", "end_lineno", "col_offset", "end_col_offset")):
            continue
        if isinstance(node, ast.BinOp):
            operands = [node.left, node.right]
        elif isinstance(node, ast.AugAssign):
            operands = [node.target, node.value]
        elif isinstance(node, ast.Call):
            operands = node.args
        else:
            continue
        if index < len(operands):
            return {name for one in ast.walk(operands[index]) if (name := getattr(one, "id", getattr(one, "attr", "")))}
    return None
