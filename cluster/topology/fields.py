"""Fills typed structs from loose values, and says which field is wrong and what would be right."""

import enum
import functools
import math
import re
import signal
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import msgspec

from cluster.errors import ConfigError, unknown, within

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "": 1.0, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_BYTES_PER_UNIT = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_PLAIN_DECIMAL = re.compile(r"-?\d{1,40}\.\d{1,40}(?:e[-+]?\d{1,3})?", re.ASCII)
_QUANTITY = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) *([A-Za-z/]*)", re.ASCII)
MAX_SECONDS = 365 * 86400


class Duration(float):
    """Seconds, written as a number or with a unit: `2s`, `500ms`, `1m`."""

    json_schema: ClassVar[dict[str, Any]] = {"type": ["number", "string"]}

    @classmethod
    def parse(cls, value: object) -> Duration:
        match = _QUANTITY.fullmatch(str(value).strip())
        if not match or match[2].lower() not in _SECONDS_PER_UNIT:
            raise ConfigError(f"{describe(value)} is not a duration; write it like 2s, 500ms or 1.5")
        seconds = float(match[1]) * _SECONDS_PER_UNIT[match[2].lower()]
        if seconds > MAX_SECONDS:
            raise ConfigError(f"{describe(value)} is longer than the limit of a year")
        return cls(seconds)


class ByteRate(float):
    """Bytes a second, written as a number or with a unit: `500kB`, `10MB/s`, `1MiB`."""

    json_schema: ClassVar[dict[str, Any]] = {"type": ["number", "string"]}

    @classmethod
    def parse(cls, value: object) -> ByteRate:
        match = _QUANTITY.fullmatch(str(value).strip())
        # A small b would mean bits to some readers and bytes to others.
        unit = match[2].removesuffix("/s").removesuffix("B").lower() if match else None
        if not match or unit not in _BYTES_PER_UNIT or not 0 < float(match[1]) < math.inf:
            raise ConfigError(f"{describe(value)} is not a rate in bytes; write it like 500kB or 10MB/s")
        return cls(float(match[1]) * _BYTES_PER_UNIT[unit])


class Signal(int):
    """A signal that can end a process, by name (`TERM`, `sigkill`) or number."""

    json_schema: ClassVar[dict[str, Any]] = {"type": ["string", "integer"]}

    @classmethod
    def parse(cls, value: object) -> Signal:
        by_name = {name.removeprefix("SIG"): int(member) for name, member in signal.Signals.__members__.items()}
        text = str(int(value) if isinstance(value, int) else value).strip().upper().removeprefix("SIG")
        number = int(text) if text.isdecimal() else by_name.get(text)
        if number is None or number not in signal.valid_signals():
            raise ConfigError(unknown("signal", value, by_name))
        if number in (signal.SIGSTOP, signal.SIGCONT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
            raise ConfigError(f"{value} does not end a task; use pause and resume")
        return cls(number)


def signal_name(number: int) -> str:
    return {member.value: member.name for member in signal.Signals}.get(number, f"signal {number}")


def describe(value: object) -> str:
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    return "nothing" if value is None else repr(value)[:80]


def scalar(text: str) -> bool | int | float | complex | str:
    """The boolean or number that the text spells, else the text."""
    # Most of a large value, which would each cost an exception from `int` below.
    if _PLAIN_DECIMAL.fullmatch(text):
        return float(text)
    word = text.strip().lower()
    if word in ("true", "false"):
        return word == "true"
    if word.isascii() and len(word) < 400:
        word = re.sub(r"^([-+]?)\.(inf|nan)$", r"\1\2", word) if word.endswith(("f", "n")) else word
        for number in (int, float, functools.partial(int, base=0), complex):
            try:
                if number is not complex or re.search(r"\dj", word):
                    return number(word)
            except ValueError:
                pass
    return text


def mapping(value: object, keys: Collection[str] | None = None) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        wanted = f" with keys from: {', '.join(keys)}" if keys else ""
        raise ConfigError(f"wanted a mapping{wanted}; got {describe(value)}")
    for key in value if keys is not None else ():
        if key not in (keys or ()):
            raise ConfigError(unknown("key", key, keys or ()), str(key))
    return value


@functools.cache
def fields_of(struct: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    """By key. A field whose key begins with an underscore is not one that users give."""
    return {field.encode_name: field for field in msgspec.structs.fields(struct) if field.encode_name[0] != "_"}


def convert[T](value: object, wanted: type[T]) -> T:
    """`value` as the type `wanted`. A class with a `parse` method reads itself."""
    return typing.cast(T, _convert(value, wanted))


def fill(value: object, struct: Any) -> Any:
    """Make `struct` from a mapping of its fields."""
    fields = fields_of(struct)
    given = mapping(value, fields)
    arguments = {}
    for key, field in fields.items():
        if given.get(key) is not None:
            with within(key):
                arguments[field.name] = _convert(given[key], field.type)
        elif field.required:
            raise ConfigError(f"the key {key!r} " + ("has no value" if key in given else "is missing"), key)
    return struct(**arguments)


def _convert(value: object, wanted: Any) -> Any:
    origin, parts = typing.get_origin(wanted), typing.get_args(wanted)
    if wanted is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _convert(value, parts[0])
    if origin is list:
        items = value if isinstance(value, list | tuple) else [value]
        return [_convert_part(item, parts[0], index) for index, item in enumerate(items)]
    if origin is dict:
        return {str(key): _convert_part(item, parts[1], str(key)) for key, item in mapping(value).items()}
    if hasattr(wanted, "parse"):
        return wanted.parse(value)
    if issubclass(wanted, msgspec.Struct):
        return fill(value, wanted)
    return _convert_scalar(value, wanted)


def _convert_part(value: object, wanted: Any, key: str | int) -> Any:
    with within(key):
        return _convert(value, wanted)


def _convert_scalar(value: object, wanted: type) -> Any:
    if issubclass(wanted, enum.Enum):
        for choice in wanted:
            if choice.value == str(value).strip().lower():
                return choice
        raise ConfigError(unknown("choice", value, wanted))
    if wanted is str and value is not None and not isinstance(value, Mapping | list | tuple):
        return str(value)
    if wanted is bool and (word := str(value).strip().lower()) in _BOOLEANS:
        return _BOOLEANS[word]
    number = scalar(str(value)) if not isinstance(value, Mapping | list | tuple) else None
    if type(number) in (int, float):
        if wanted is float:
            return float(str(number))
        if wanted is int and (isinstance(number, int) or (isinstance(number, float) and number.is_integer())):
            return int(number)
    kind = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}[wanted]
    raise ConfigError(f"wanted {kind}; got {describe(value)}")
