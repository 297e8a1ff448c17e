"""Loads a scenario, and checks all of it before anything starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from cluster.control.cluster import Cluster
from cluster.errors import CallError, Code, ConfigError, within
from cluster.scenario.client_steps import CLIENT_STEPS
from cluster.scenario.cluster_steps import CLUSTER_STEPS, FaultStep
from cluster.scenario.expansion import Path, expand
from cluster.scenario.moment_steps import MOMENT_STEPS
from cluster.scenario.program_steps import PROGRAM_STEPS
from cluster.scenario.result_steps import RESULT_STEPS
from cluster.scenario.stage import CheckingStage, Roster
from cluster.scenario.step import Step, check_places, parse_verb
from cluster.scenario.value_steps import VALUE_STEPS
from cluster.scenario.workload_steps import WORKLOAD_STEPS
from cluster.topology.config import FILE_KEYS, ClusterConfig, Network
from cluster.topology.document import Document
from cluster.topology.fields import Duration, fields_of, fill, mapping

STEP_KINDS: dict[str, type[Step]] = {
    kind.verb(): kind
    for kind in (
        *VALUE_STEPS,
        *CLIENT_STEPS,
        *CLUSTER_STEPS,
        *PROGRAM_STEPS,
        *MOMENT_STEPS,
        *RESULT_STEPS,
        *WORKLOAD_STEPS,
    )
}
OK = "OK"
PROGRAM_FAILED = "PROGRAM_FAILED"
_SUMMARY_LENGTH = 100


class Outcome(str):
    """A status code, OK for a step that may also succeed, or PROGRAM_FAILED."""

    json_schema: ClassVar[dict[str, Any]] = {"enum": [*Code, OK, PROGRAM_FAILED]}

    @classmethod
    def parse(cls, value: object) -> Outcome:
        word = str(value).strip().upper()
        return cls(word if word in (OK, PROGRAM_FAILED) else Code.parse(value))


class Modifiers(msgspec.Struct, frozen=True):
    """What any step takes beside its verb."""

    raises: list[Outcome] = []
    timeout: Duration | None = None
    background: bool = False
    lasts: Duration | None = msgspec.field(default=None, name="for")


@dataclass(frozen=True)
class Entry:
    step: Step
    modifiers: Modifiers
    line: int
    summary: str
    path: Path = ()

    @classmethod
    def parse(cls, value: object, line: int = 0, path: Path = ()) -> Entry:
        value = _with_for_beside_the_verb(value)
        step = parse_verb(value, STEP_KINDS, fields_of(Modifiers))
        given = value if isinstance(value, Mapping) else {}
        modifiers = fill({key: given[key] for key in fields_of(Modifiers) if key in given}, Modifiers)
        if "raises" in given and not modifiers.raises:
            raise ConfigError("raises needs a code, such as UNAVAILABLE", "raises")
        if modifiers.timeout == 0:
            raise ConfigError("a timeout is longer than 0 s", "timeout")
        if modifiers.background and not step.needs_client:
            raise ConfigError(f"only a client's work can be in the background, and {step.verb()} is not", "background")
        if modifiers.background and modifiers.raises:
            raise ConfigError("a step with raises waits for its result, so it cannot be in the background", "raises")
        if modifiers.lasts is not None and not isinstance(step, FaultStep):
            raise ConfigError(f"only a fault that can be undone lasts for a time, and {step.verb()} is none", "for")
        fields = given.get(step.verb())
        summary = f"{step.verb()} {_brief(fields, top=True) if fields is not None else ''}".strip()
        return cls(step, modifiers, line, summary if len(summary) <= _SUMMARY_LENGTH else summary[:97] + "...", path)


def _with_for_beside_the_verb(value: object) -> object:
    if not isinstance(value, Mapping) or "for" in value:
        return value
    for verb, fields in value.items():
        if issubclass(STEP_KINDS.get(verb, Step), FaultStep) and isinstance(fields, Mapping) and "for" in fields:
            return {**value, verb: {key: one for key, one in fields.items() if key != "for"}, "for": fields["for"]}
    return value


def _brief(value: Any, top: bool = False) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{key}={_brief(item)}" for key, item in value.items() if key != "steps")
        return " ".join(pairs) if top else "{" + " ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join([*map(_brief, value[:4]), *["..."] * (len(value) > 4)]) + "]"
    return str(value)[:_SUMMARY_LENGTH]


@dataclass(frozen=True)
class Scenario:
    file: str
    config: ClusterConfig
    entries: list[Entry]

    @property
    def folder(self) -> str:
        return os.path.dirname(self.file)

    @classmethod
    def load(
        cls,
        path: str,
        cluster: Cluster | None = None,
        strict: bool = False,
        variables: Mapping[str, str] | None = None,
        **options: object,
    ) -> Scenario:
        """`options` override the file's cluster settings. A running `cluster` takes the place of the file's.

        With `strict`, the cluster must make sense to stock TensorFlow too.
        """
        document = Document.read(path, variables)
        with document.locating_errors():
            if cluster and "cluster" not in mapping(document.root, FILE_KEYS):
                config = cluster.config
            else:
                config = ClusterConfig.from_document(document).with_options(**options)
            if strict:
                config.check_coherent()
            steps = [] if "steps" in config.passed_on and not cluster else document.root.get("steps") or []
            entries = []
            for place, value in expand(steps):
                with within(*place):
                    entries.append(Entry.parse(value, document.line_of(*place), place))
            if cluster:
                config = cluster.config
            elif config.network is Network.DIRECT and any(entry.step.needs_proxy for entry in entries):
                config = config.with_options(network=Network.PROXIED)
            scenario = cls(path, config, entries)
            scenario.check(cluster)
        return scenario

    def check(self, cluster: Cluster | None) -> None:
        state = cluster.state if cluster else None
        roster = Roster(state.tasks, state.removed) if state else Roster(self.config.addresses)
        stage = CheckingStage(self.config, self.folder, roster)
        stage.is_attached = bool(cluster and cluster._lifetime.proxy)
        if any(entry.step.needs_client for entry in self.entries):
            stage.connect()
        is_direct = state.is_direct if state else self.config.network is Network.TRUSTED
        for entry in self.entries:
            stage.position = entry.path
            with within(*entry.path, entry.step.verb()):
                if entry.step.needs_proxy and is_direct:
                    raise ConfigError("this fault needs the proxy, and the cluster's connections are direct")
                check_places(entry.step, stage.roster.known)
                try:
                    entry.step.check(stage)
                except CallError as error:
                    if str(error.code) not in entry.modifiers.raises:
                        raise
        if self.entries:
            with within("cluster"):
                self.config.check_runnable()
