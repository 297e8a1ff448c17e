"""Reads a YAML or JSON file into dicts and lists that remember their lines.

Every scalar but null stays text, and the field that it fills decides what it means. So `no`, `1e-3`, `007`
and `"2"` never change type by accident.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import yaml

from cluster.errors import FROM_ROOT, ConfigError
from cluster.topology.variables import MAX_BYTES, apply_vars

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
_NULLS = {"", "~", "null", "Null", "NULL"}
_JSON_LITERAL = re.compile(r"true|false|-?(0|[1-9]\d{0,400})(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_SURROGATE_PAIR = re.compile(rb"\\(?:\\|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})")
_USUAL_SLIPS = (
    (rb"^ *\t", "indent YAML with spaces, not tabs"),
    (rb"\xc2\xa0", "replace the no-break space there with a plain one"),
    (rb"^```", "remove the ``` lines of the Markdown block"),
    (rb"^\s*(//|/\*)", "a comment begins with #"),
)


class _Mapping(dict[str, Any]):
    lines: dict[str, int]


class _Sequence(list[Any]):
    lines: list[int]


class _Node(NamedTuple):
    value: Any
    size: int
    height: int


class Document:
    def __init__(self, name: str, content: bytes) -> None:
        self.name = name
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{name}: the file is larger than the limit of {MAX_BYTES >> 20} MiB")
        if content.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
            # The two things that JSON allows and libyaml does not.
            content = _SURROGATE_PAIR.sub(_join_surrogates, content.replace(b"\t", b" "))
        self._content = content
        try:
            self.root = _Composer(name, content).compose()
        except yaml.MarkedYAMLError as error:
            raise ConfigError(_describe_syntax_error(name, content, error)) from None
        except yaml.reader.ReaderError as error:
            line = content.count(b"\n", 0, error.position) + 1
            raise ConfigError(f"{name}:{line}: not UTF-8 text ({error.reason}); save it as UTF-8") from None

    @classmethod
    def read(cls, path: str | os.PathLike[str], variables: Mapping[str, str] | None = None) -> Document:
        """With its `vars` filled in, of which `variables` set some."""
        try:
            with open(path, "rb") as file:
                document = cls(os.fspath(path), file.read(MAX_BYTES + 1))
        except OSError as error:
            raise ConfigError(f"{os.fspath(path)}: cannot read the file: {error.strerror}") from None
        with document.locating_errors():
            document.root = apply_vars(document.root, variables or {})
        return document

    def with_json_types(self) -> Any:
        """The root with its unquoted numbers and booleans as such, for values that fill no field."""
        return _Composer(self.name, self._content, has_types=True).compose()

    def line_of(self, *path: str | int) -> int:
        """The line of the deepest part of `path` that the file has."""
        node, line = self.root, 1
        for part in path:
            try:
                node, line = node[part], node.lines[part]
            except LookupError, AttributeError, TypeError:
                break
        return line

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Put the file, line and field in front of a ConfigError raised inside."""
        try:
            yield
        except ConfigError as error:
            path = [part for part in error.path if part != FROM_ROOT]
            field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
            place = f"{self.name}:{self.line_of(*path)}: " + (f"{field.lstrip('.')}: " if field else "")
            raise ConfigError(place + str(error)) from None


def _join_surrogates(match: re.Match[bytes]) -> bytes:
    return match[0] if match[0] == b"\\\\" else str(json.loads(b'"%s"' % match[0])).encode()


def _describe_syntax_error(name: str, content: bytes, error: yaml.MarkedYAMLError) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    message = f"{name}:{line + 1}: not valid YAML or JSON: {error.problem}"
    if error.context_mark and error.context_mark.line != line:
        message += f" ({error.context}, from line {error.context_mark.line + 1})"
    first = error.context_mark.line if error.context_mark else line
    nearby = b"\n".join(content.splitlines()[max(min(first, line - 1), 0) : line + 1])
    return message + next((f"; {advice}" for pattern, advice in _USUAL_SLIPS if re.search(pattern, nearby, re.M)), "")


class _Composer:
    """Builds values from parser events, so that every limit is checked before its cost is paid."""

    def __init__(self, name: str, content: bytes, has_types: bool = False) -> None:
        self._name = name
        self._has_types = has_types
        self._next: Callable[[], Any] = yaml.CBaseLoader(content).get_event
        self._anchors: dict[str, _Node] = {}
        self._values = 0

    def compose(self) -> Any:
        root = None
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                value = self._node(event, 1).value
                if root is not None and value is not None:
                    raise self._refusal(event, "a second document starts here; keep one to a file")
                root = root if value is None else value
        if root is None:
            raise ConfigError(f"{self._name}:1: the file is empty")
        return root

    def _refusal(self, event: Any, reason: str) -> ConfigError:
        return ConfigError(f"{self._name}:{event.start_mark.line + 1}: {reason}")

    def _node(self, event: Any, depth: int, is_key: bool = False) -> _Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refusal(event, f"the alias *{event.anchor} has no finished anchor before it")
            node = self._anchors[event.anchor]
            self._charge(event, node.size, depth + node.height - 1)
            return node
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|seq|map)", event.tag):
            raise self._refusal(event, f"the tag {event.tag} is not supported: these files hold data only")
        before = self._values
        if isinstance(event, yaml.ScalarEvent):
            # Long text counts for more, or aliases could multiply it without bound.
            self._charge(event, 1 + len(event.value) // 64, depth)
            value, height = None if not event.style and event.value in _NULLS else event.value, 0
            if self._has_types and not (event.style or is_key) and _JSON_LITERAL.fullmatch(event.value):
                value = json.loads(event.value)
        else:
            self._charge(event, 1, depth)
            collect = self._mapping if isinstance(event, yaml.MappingStartEvent) else self._sequence
            value, height = collect(depth)
        node = _Node(value, self._values - before, height + 1)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _charge(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise self._refusal(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self._values > MAX_VALUES:
            raise self._refusal(event, f"more than the limit of {MAX_VALUES:,} values, with aliases expanded")

    def _sequence(self, depth: int) -> tuple[Any, int]:
        sequence, height = _Sequence(), 0
        sequence.lines = []
        while not isinstance(event := self._next(), yaml.SequenceEndEvent):
            node = self._node(event, depth + 1)
            sequence.append(node.value)
            sequence.lines.append(event.start_mark.line + 1)
            height = max(height, node.height)
        return sequence, height

    def _mapping(self, depth: int) -> tuple[Any, int]:
        mapping, height = _Mapping(), 0
        mapping.lines = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            key = self._node(event, depth + 1, is_key=True).value
            if not isinstance(key, str):
                raise self._refusal(event, "a key must be plain text")
            if key in mapping:
                raise self._refusal(event, f"duplicate key {key!r}, first given on line {mapping.lines[key]}")
            node = self._node(self._next(), depth + 1)
            mapping[key], mapping.lines[key] = node.value, event.start_mark.line + 1
            height = max(height, node.height)
        if "<<" in mapping:
            merged = mapping.pop("<<")
            for source in merged if isinstance(merged, list) else [merged]:
                if not isinstance(source, _Mapping):
                    raise ConfigError(f"{self._name}:{mapping.lines['<<']}: << merges mappings only")
                for key in [key for key in source if key not in mapping]:
                    mapping[key], mapping.lines[key] = source[key], source.lines[key]
        return mapping, height
