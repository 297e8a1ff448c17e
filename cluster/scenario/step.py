"""What all steps share, and the kinds of field that they have."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec

from cluster.errors import ConfigError, unknown, within
from cluster.topology.fields import convert, describe, fields_of, fill, mapping, scalar
from cluster.topology.names import Device, TaskName, known_group

if TYPE_CHECKING:
    from cluster.scenario.stage import Stage

DEFAULT_SECONDS = 60.0


class Place(str):
    """A task, or one of its devices."""

    json_schema: ClassVar[dict[str, Any]] = {"type": "string", "examples": ["worker:0"]}

    @classmethod
    def parse(cls, value: object) -> Place:
        if isinstance(value, Mapping) and len(value) == 1:
            # YAML reads `worker: 0` as a mapping.
            value = ":".join(map(str, next(iter(value.items()))))
        device = Device.parse(convert(value, str))
        return cls(device.task if device.unit == "CPU:0" else f"{device.task}/{device.unit}")


class Group(list[str]):
    """A task, a job, or a list of them."""

    json_schema: ClassVar[dict[str, Any]] = {"type": ["string", "array"], "items": {"type": "string"}}

    @classmethod
    def parse(cls, value: object) -> Group:
        return cls([Place.parse(value)] if isinstance(value, Mapping) else convert(value, list[str]))


class Name(str):
    """What a scenario calls one of its values."""

    json_schema: ClassVar[dict[str, Any]] = {"type": "string"}

    @classmethod
    def parse(cls, value: object) -> Name:
        text = convert(value, str)
        if not text or not isinstance(scalar(text), str):
            raise ConfigError(f"{describe(text)} cannot be a name: among inputs it would be read as a value")
        return cls(text)


class Pattern(str):
    """A regular expression, which may match anywhere in a line."""

    json_schema: ClassVar[dict[str, Any]] = {"type": "string"}

    @classmethod
    def parse(cls, value: object) -> Pattern:
        try:
            return cls(re.compile(convert(value, str)).pattern)
        except re.error as error:
            raise ConfigError(f"{describe(value)} is not a regular expression: {error}") from None


class Step(msgspec.Struct, frozen=True):
    """The class's name, in snake case, is the verb. The first `shorthand` fields may be given without their keys."""

    shorthand: ClassVar[int] = 1
    needs_client: ClassVar[bool] = False
    needs_proxy: ClassVar[bool] = False
    # Other processes attach to the cluster.
    needs_name: ClassVar[bool] = False
    # Whether it ends by itself when its timeout is up. Any other step runs on a thread, which the runner waits for.
    keeps_own_time: ClassVar[bool] = False
    # Whether it takes over programs that are held still. Any other step lets them go.
    takes_hold: ClassVar[bool] = False

    @classmethod
    def verb(cls) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()

    @classmethod
    def parse(cls, value: object) -> Self:
        keys = list(fields_of(cls))[: cls.shorthand]
        if value is None:
            value = {}
        elif len(keys) == 1 and not isinstance(value, Mapping):
            try:
                return fill({keys[0]: value}, cls)  # type: ignore[no-any-return]
            except ConfigError as error:
                error.path = error.path[1:] if error.path[:1] == (keys[0],) else ()
                raise
        elif len(keys) > 1 and isinstance(value, list) and len(keys) <= len(value) <= len(fields_of(cls)):
            value = dict(zip(fields_of(cls), value, strict=False))
        return fill(value, cls)  # type: ignore[no-any-return]

    def check(self, stage: Stage) -> None:
        """Before anything starts. Raises ConfigError if the step cannot work."""

    def run(self, stage: Stage) -> str | None:
        """May return a short result to show. Raises ClusterError, or MismatchError, if it fails."""
        raise NotImplementedError

    def places(self) -> dict[str, Place | Group]:
        fields = msgspec.structs.asdict(self)
        return {key: value for key, value in fields.items() if isinstance(value, Place | Group)}


def parse_verb(value: object, kinds: Mapping[str, type[Step]], modifiers: Collection[str] = ()) -> Step:
    """From `{verb: fields}`, which may have `modifiers` beside the verb, or from a bare verb."""
    entry = {value: None} if isinstance(value, str) else mapping(value)
    keys = [key for key in entry if key not in modifiers]
    verbs = [key for key in keys if key in kinds]
    for key in keys:
        if key not in kinds and not verbs:
            raise ConfigError(unknown("step", key, kinds), key)
        if key != verbs[0]:
            if key in fields_of(kinds[verbs[0]]):
                raise ConfigError(f"{key!r} belongs inside {verbs[0]!r}; indent it further", key)
            if key in kinds:
                raise ConfigError(f"a step has one verb, and this has {verbs[0]!r} too; begin each with '- '", key)
            raise ConfigError(unknown("key", key, modifiers), key)
    if not verbs:
        raise ConfigError("the step has no verb")
    with within(verbs[0]):
        if isinstance(fields := entry[verbs[0]], Mapping):
            for key in fields.keys() & set(modifiers) - fields_of(kinds[verbs[0]]).keys():
                raise ConfigError(f"{key!r} belongs beside {verbs[0]!r}, not inside it", key)
        return kinds[verbs[0]].parse(fields)


def check_places(step: Step, known: Collection[TaskName]) -> None:
    for key, place in step.places().items():
        with within(key):
            known_group(place, known)


class MismatchError(Exception):
    def __init__(self, subject: str, wanted: object, got: object) -> None:
        super().__init__(f"{subject} is not as expected")
        self.subject = subject
        self.wanted = str(wanted)
        self.got = str(got)
