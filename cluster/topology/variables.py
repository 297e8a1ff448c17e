"""A file's `vars`. In a file that has none, `${...}` is plain text."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cluster.errors import ConfigError, unknown, within
from cluster.topology.fields import mapping

MAX_BYTES = 16 * 2**20
_REFERENCE = re.compile(r"\$\{(\w+)\}")


def apply_vars(root: Any, settings: Mapping[str, str]) -> Any:
    """`settings` take the place of the file's own values."""
    has_vars = isinstance(root, Mapping) and "vars" in root and "task" not in root
    with within("vars"):
        values = dict(mapping(root["vars"] or {})) if has_vars else {}
    for name in settings.keys() - values.keys():
        raise ConfigError(f"--set: {unknown('variable', name, values) if values else 'this file has no vars'}")
    if not has_vars:
        return root
    values |= settings
    # A repeat's round is filled in later.
    rounds = {node["as"] for node in _nodes(root) if isinstance(node, Mapping) and isinstance(node.get("as"), str)}
    used = [name for node in _nodes(root) if isinstance(node, str) for name in _REFERENCE.findall(node)]
    for name in set(used) - values.keys() - rounds:
        raise ConfigError(f"${{{name}}}: {unknown('variable', name, values)}", "vars")
    sizes = {name: len(str(value)) for name, value in values.items()}
    if sum(sizes.get(name, 0) for name in used) > MAX_BYTES:
        raise ConfigError(f"with its variables filled in, the file is larger than {MAX_BYTES >> 20} MiB", "vars")
    return substituted(root, values)


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    for child in node.values() if isinstance(node, Mapping) else node if isinstance(node, list) else ():
        yield from _nodes(child)


def substituted(node: Any, values: Mapping[str, Any]) -> Any:
    """A copy, which knows its lines as the original does. A reference that stands alone may be a list or a mapping."""
    if isinstance(node, str):
        if (whole := _REFERENCE.fullmatch(node)) and whole[1] in values:
            return values[whole[1]]
        return _REFERENCE.sub(lambda found: _as_text(found[1], values.get(found[1], found[0])), node)
    if isinstance(node, dict | list):
        node = copy.copy(node)
        for key in node if isinstance(node, dict) else range(len(node)):
            node[key] = substituted(node[key], values)
    return node


def _as_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"${{{name}}} is inside a text, so its value must be a word or a number", "vars", name)
    return value
