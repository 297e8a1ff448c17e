"""A history, cut into its scenarios."""

import html
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from cluster.events import Event, Remark, ScenarioFinished, ScenarioStarted, StepFinished, TaskEvent

# Control characters could steer a terminal or break XML, and the bidirectional ones reorder what is shown.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def escaped(value: object) -> str:
    """For a page, in its text or in a quoted attribute."""
    return html.escape(printable(str(value)))


def html_table(caption: str, heads: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    def row(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return f"<table><caption>{escaped(caption)}</caption><thead>{row('th', heads)}</thead><tbody>{body}</tbody></table>"


def in_units(size: float) -> str:
    unit = min(max(len(str(int(size))) - 1, 0) // 3, 4)
    return f"{size / 1000**unit:.{1 if unit and size < 100 * 1000**unit else 0}f} {['B', 'kB', 'MB', 'GB', 'TB'][unit]}"


@dataclass
class ScenarioSummary:
    file: str
    planned_steps: int
    began: float
    seconds: float = 0.0
    error: str | None = None
    events: list[Event] = field(default_factory=list)

    @property
    def steps(self) -> list[StepFinished]:
        return [event for event in self.events if isinstance(event, StepFinished)]

    @property
    def ok(self) -> bool:
        return self.error is None and not any(step.failure for step in self.steps)


def summarize(events: Iterable[Event]) -> list[ScenarioSummary]:
    summaries: list[ScenarioSummary] = []
    for event in events:
        if isinstance(event, ScenarioStarted):
            summaries.append(ScenarioSummary(event.file, event.steps, event.time))
        elif isinstance(event, ScenarioFinished):
            summaries[-1].seconds, summaries[-1].error = event.time - summaries[-1].began, event.error
            summaries[-1].events.sort(key=lambda other: other.time)
        elif summaries:
            summaries[-1].events.append(event)
    return summaries


def describe_failure(file: str, step: StepFinished) -> str:
    assert step.failure
    failure = step.failure
    lines = f"{file}:{step.line}: {failure.reason}".splitlines()
    if failure.wanted is not None:
        lines[1:1] = [f"wanted: {failure.wanted}", f"got:    {failure.got}"]
    return "\n".join(lines)


def remark_of(event: object) -> str:
    """What a launch tells its user with this event, if anything."""
    if isinstance(event, TaskEvent) and event.change == "blamed":
        return event.detail
    return event.text if isinstance(event, Remark) else ""
