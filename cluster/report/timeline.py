"""The history as one self-contained page, with a lane for each task. It has no script and loads nothing."""

from __future__ import annotations

import html
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import NamedTuple

from cluster.events import Event, FaultEvent, StepFinished, TaskEvent
from cluster.report.summary import ScenarioSummary, describe_failure, printable, summarize

_STEPS_LANE = "all steps"
_ENDINGS = ("killed", "died", "finished", "removed")


class _Span(NamedTuple):
    lane: str
    kind: str
    start: float
    end: float
    label: str
    link: str = ""


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def to_html(events: Iterable[Event]) -> str:
    style = resources.files("cluster.report").joinpath("timeline.css").read_text("utf-8")
    sections = "".join(_section(number, scenario) for number, scenario in enumerate(summarize(events)))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>tfcluster report</title><style>{style}</style><body>{sections}</body></html>\n"
    )


def _section(number: int, scenario: ScenarioSummary) -> str:
    verdict = "passed" if scenario.ok else "failed"
    parts = [
        f'<h1><span class="verdict {verdict}">{verdict}</span> {_text(scenario.file)}</h1>',
        f"<p>{len(scenario.steps)} of {max(scenario.planned_steps, len(scenario.steps))} steps ran"
        f" in {scenario.seconds:.2f} s.</p>",
    ]
    if scenario.error:
        parts.append(f'<pre class="failure">{_text(scenario.error)}</pre>')
    for step in scenario.steps:
        if step.failure:
            parts.append(f"<h2>Step {step.number}: {_text(step.summary)}</h2>")
            parts.append(f'<pre class="failure">{_text(describe_failure(scenario.file, step))}</pre>')
            parts += [
                f"<h3>Log of {_text(task)}</h3><pre>{_text(log)}</pre>" for task, log in step.failure.logs.items()
            ]
    parts += [_chart(list(_spans(number, scenario))), _table(number, scenario)]
    return f"<section>{''.join(parts)}</section>"


def _spans(number: int, scenario: ScenarioSummary) -> Iterator[_Span]:
    steps, end = scenario.steps, scenario.seconds
    alive: dict[str, float] = {}
    dead: dict[str, tuple[float, str]] = {}
    faults: dict[int, FaultEvent] = {}
    for event in scenario.events:
        now = event.time - scenario.began
        if isinstance(event, TaskEvent) and event.change in ("started", *_ENDINGS):
            if event.task in alive:
                yield _Span(event.task, "running", alive.pop(event.task), now, f"{event.task} is running")
            if event.task in dead:
                since, ending = dead.pop(event.task)
                yield _Span(event.task, "dead", since, now, ending)
            if event.change == "started":
                alive[event.task] = now
            elif event.change != "removed":
                dead[event.task] = (now, f"{event.task} {event.detail}")
        elif isinstance(event, FaultEvent) and event.active:
            faults[event.fault_id] = event
        elif isinstance(event, FaultEvent) and (fault := faults.pop(event.fault_id, None)):
            yield from (_Span(t, "fault", fault.time - scenario.began, now, fault.description) for t in fault.tasks)
    yield from (_Span(task, "running", since, end, f"{task} is running") for task, since in alive.items())
    yield from (_Span(task, "dead", since, end, ending) for task, (since, ending) in dead.items())
    for fault in faults.values():
        yield from (_Span(task, "fault", fault.time - scenario.began, end, fault.description) for task in fault.tasks)
    for step in steps:
        finish, kind = step.time - scenario.began, "step failed" if step.failure else "step"
        for lane in (_STEPS_LANE, *step.tasks):
            yield _Span(
                lane, kind, finish - step.seconds, finish, f"{step.number}: {step.summary}", _anchor(number, step)
            )


def _anchor(number: int, step: StepFinished) -> str:
    return f"step-{number}-{step.number}"


def _chart(spans: list[_Span]) -> str:
    if not spans:
        return ""
    # The axis starts at the first step: before it there is only the wait for TensorFlow to load.
    first = min((span.start for span in spans if span.link), default=0.0)
    length = max(max(span.end for span in spans) - first, 1e-3)
    lanes: dict[str, list[str]] = defaultdict(list)
    for span in spans:
        start = max(span.start - first, 0)
        place = f"left:{start / length:.3%};width:{max(span.end - first - start, 0) / length:.3%}"
        link = f' href="#{span.link}"' if span.link else ""
        shown = _text(span.label) if span.kind in ("fault", "dead") else ""
        lanes[span.lane].append(f'<a class="{span.kind}" style="{place}" title="{_text(span.label)}"{link}>{shown}</a>')
    unit = 10 ** math.floor(math.log10(length / 2))
    unit *= next(factor for factor in (1, 2, 5) if length / (unit * factor) <= 10)
    ticks = "".join(
        f'<span style="left:{tick * unit / length:.3%}">{tick * unit:g} s</span>'
        for tick in range(int(length / unit) + 1)
    )
    order = sorted(lanes, key=lambda lane: (lane != _STEPS_LANE, lane.partition(":")[0], len(lane), lane))
    rows = "".join(f'<b>{_text(lane)}</b><div class="lane">{"".join(lanes[lane])}</div>' for lane in order)
    legend = "".join(
        f'<i class="{kind}"></i>{kind.split()[-1]}' for kind in ("step", "step failed", "running", "dead", "fault")
    )
    chart = f'<div class="chart">{rows}<b></b><div class="axis">{ticks}</div></div>'
    return f'<h2>Timeline</h2>{chart}<p class="legend">{legend}</p>'


def _table(number: int, scenario: ScenarioSummary) -> str:
    rows = "".join(
        f'<tr id="{_anchor(number, step)}" class="{"failed" if step.failure else ""}"><td>{step.number}'
        f"<td>{step.line or ''}<td>{step.seconds * 1000:.1f}<td>{_text(step.summary)}"
        f"<td>{'failed' if step.failure else _text(step.result)}"
        for step in scenario.steps
    )
    return f"<h2>Steps</h2><table><tr><th>#<th>line<th>ms<th>step<th>result{rows}</table>"
