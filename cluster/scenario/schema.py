"""The JSON Schema of configs and scenarios, made from the types that read them."""

import enum
import inspect
import types
import typing
from collections.abc import Iterable
from typing import Any

import msgspec

from cluster.native.dtypes import DType
from cluster.scenario.client_steps import BodyStep
from cluster.scenario.expansion import Repeat
from cluster.scenario.scenario import STEP_KINDS, Modifiers
from cluster.scenario.step import Step
from cluster.topology.config import ClusterConfig, HostConfig
from cluster.topology.fields import fields_of
from cluster.topology.job import Gpus, Job, Tasks

type Schema = dict[str, Any]
_STEPS = {"$ref": "#/definitions/steps"}
_SCALARS = {str: ["string", "number", "boolean"], int: "integer", float: "number", bool: "boolean"}


def schema() -> Schema:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "tfcluster config or scenario",
        "type": "object",
        "properties": {
            **{key: {"type": "string"} for key in ("$schema", "name", "description")},
            "cluster": _of(ClusterConfig),
            "vars": {"type": "object"},
            "steps": _STEPS,
        },
        "additionalProperties": False,
        "definitions": {verb: _step(kind) for verb, kind in STEP_KINDS.items()} | {"steps": _steps()},
    }


def _steps() -> Schema:
    times = {"type": ["integer", "string"]}
    rounds = {"type": "object", "properties": {"times": times, "as": {"type": "string"}, "steps": _STEPS}}
    repeat = {
        "description": inspect.getdoc(Repeat),
        "type": "object",
        "properties": {"repeat": {"anyOf": [times, rounds]}, "steps": _STEPS},
        "required": ["repeat"],
    }
    return {
        "type": "array",
        "items": {"anyOf": [_entry(STEP_KINDS.values(), _struct(Modifiers)["properties"]), repeat]},
    }


def _entry(kinds: Iterable[type[Step]], modifiers: Schema) -> Schema:
    verbs = {kind.verb(): kind for kind in kinds}
    bare = [verb for verb, kind in verbs.items() if "required" not in _struct(kind)]
    keyed = {
        "type": "object",
        "properties": {verb: {"$ref": f"#/definitions/{verb}"} for verb in verbs} | modifiers,
        "additionalProperties": False,
        "oneOf": [{"required": [verb]} for verb in verbs],
    }
    return {"anyOf": [keyed, {"enum": bare}]} if bare else keyed


def _step(kind: type[Step]) -> Schema:
    forms = [_struct(kind)]
    fields = list(fields_of(kind).values())
    if kind.shorthand == 1 and fields and not any(field.required for field in fields[1:]):
        forms.append(_of(fields[0].type))
    if kind.shorthand > 1:
        forms.append({"type": "array", "items": [_of(field.type) for field in fields], "minItems": kind.shorthand})
    if "required" not in forms[0]:
        forms.append({"type": "null"})
    return {"description": inspect.getdoc(kind), "anyOf": forms}


def _struct(struct: type[msgspec.Struct]) -> Schema:
    fields = fields_of(struct)
    required = [key for key, field in fields.items() if field.required]
    properties = {key: _of(field.type) for key, field in fields.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False} | (
        {"required": required} if required else {}
    )


def _of(wanted: Any) -> Schema:
    origin, parts = typing.get_origin(wanted), typing.get_args(wanted)
    if wanted is Any:
        return {}
    if origin in (types.UnionType, typing.Union):
        return _of(parts[0])
    if origin is list:
        return {"anyOf": [{"type": "array", "items": _of(parts[0])}, _of(parts[0])]}
    if origin is dict:
        return {"type": "object", "additionalProperties": _of(parts[1])}
    if wanted is BodyStep:
        return _entry(BodyStep.kinds, {})
    if wanted is Gpus:
        return {"type": ["integer", "array"], "items": {"type": ["integer", "string"]}}
    if hasattr(wanted, "json_schema"):
        return dict(wanted.json_schema)
    if issubclass(wanted, enum.Enum):
        return {"enum": [member.name if wanted is DType else member.value for member in wanted]}
    if wanted in (Job, HostConfig):
        return {"anyOf": [_struct(wanted), _of(Tasks) if wanted is Job else {"type": "string"}]}
    return _struct(wanted) if issubclass(wanted, msgspec.Struct) else {"type": _SCALARS[wanted]}
