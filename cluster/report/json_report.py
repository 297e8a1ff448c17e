"""The history as one JSON document."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from cluster.events import Event, FaultEvent, Remark, TaskEvent
from cluster.report.summary import ScenarioSummary, summarize


def to_json(events: Iterable[Event]) -> str:
    return json.dumps(to_plain(events))


def to_plain(events: Iterable[Event]) -> dict[str, Any]:
    scenarios = summarize(events)
    return {"ok": all(scenario.ok for scenario in scenarios), "scenarios": list(map(_scenario, scenarios))}


def _scenario(scenario: ScenarioSummary) -> dict[str, Any]:
    kinds = {TaskEvent: "task", FaultEvent: "fault", Remark: "remark"}
    return {
        "file": scenario.file,
        "ok": scenario.ok,
        "seconds": scenario.seconds,
        "error": scenario.error,
        "steps": [{"ok": not step.failure, **asdict(step)} for step in scenario.steps],
        "events": [{"kind": kinds[type(event)], **asdict(event)} for event in scenario.events if type(event) in kinds],
    }
