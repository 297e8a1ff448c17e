"""Values as a scenario file writes them."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from cluster.client.function import Function
from cluster.errors import ConfigError, within
from cluster.native.dtypes import Array, DType, to_array
from cluster.native.ops import op_def
from cluster.scenario.stage import Stage
from cluster.topology.fields import convert, describe, mapping, scalar


class OpType(str):
    json_schema: ClassVar[dict[str, Any]] = {"type": "string", "examples": ["MatMul"]}

    @classmethod
    def parse(cls, value: object) -> OpType:
        return cls(op_def(convert(value, str).strip()).name)


class Data:
    """A scalar or nested lists. What spells a number is one, quoted or not, unless the dtype is string."""

    json_schema: ClassVar[dict[str, Any]] = {"type": ["number", "string", "boolean", "array"]}

    def __init__(self, text: Any, plain: Any) -> None:
        self._text = text
        self._plain = plain

    @classmethod
    def parse(cls, value: object) -> Data:
        _measure(value)
        kinds: set[type] = set()
        plain = _read(value, kinds)
        if str in kinds and len(kinds) > 1:
            return cls(value, None)
        return cls(value, plain)

    def plain(self, dtype: DType | None = None) -> Any:
        if dtype is DType.string:
            return self._text
        if self._plain is None:
            word = next(text for text in np.array(self._text, object).flat if isinstance(scalar(text), str))
            raise ConfigError(f"{word!r} is not a number, unlike other elements; for text, say dtype: string")
        return self._plain

    def array(self, dtype: DType | None = None) -> Array:
        return to_array(self.plain(dtype), dtype)[0]


def _measure(value: object) -> tuple[int, ...]:
    if not isinstance(value, list):
        if value is None or isinstance(value, Mapping):
            raise ConfigError(f"wanted a number, text or a list; got {describe(value)}")
        return ()
    first: tuple[int, ...] = ()
    for index, item in enumerate(value):
        try:
            shape = _measure(item)
        except ConfigError as error:
            error.path = (index, *error.path)
            raise
        first = first if index else shape
        if shape != first:
            raise ConfigError(f"the value is ragged: this row has shape {list(shape)}, the first {list(first)}", index)
    return (len(value), *first)


def _read(value: Any, kinds: set[type]) -> Any:
    if isinstance(value, list):
        return [_read(item, kinds) for item in value]
    value = scalar(value) if isinstance(value, str) else value
    kinds.add(type(value))
    return value


def operand(stage: Stage, given: Any) -> Any:
    """An input: a name, a number, a list of either, or `{value: ..., dtype: ...}`."""
    if isinstance(given, Mapping):
        dtype = mapping(given, ("value", "dtype")).get("dtype")
        with within("value"):
            return Data.parse(given.get("value")).array(dtype and DType.parse(dtype))
    if isinstance(given, list):
        return operands(stage, given)
    if given is None:
        raise ConfigError("an input has no value")
    if not isinstance(value := scalar(given) if isinstance(given, str) else given, str):
        return value
    if isinstance(found := stage.get(given), Function):
        raise ConfigError(f"{given!r} is a function, not a value")
    return found


def operands(stage: Stage, given: list[Any]) -> list[Any]:
    resolved = []
    for index, item in enumerate(given):
        with within(index):
            resolved.append(operand(stage, item))
    return resolved


def show(array: Any) -> str:
    """On one line, with the middle of a large array left out."""
    text = np.array2string(np.asarray(array), separator=", ", threshold=64, floatmode="unique")
    return " ".join(text.split()).replace("[ ", "[").replace(" ,", ",").replace(" ]", "]")[:2000]
