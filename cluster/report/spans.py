"""A scenario's events as stretches of time on lanes. The page and the trace both draw these."""

from collections.abc import Iterator
from typing import NamedTuple

from cluster.events import FaultEvent, StepFinished, TaskEvent
from cluster.report.summary import ScenarioSummary, remark_of

RUN_LANE = "run"
_ENDINGS = ("killed", "died", "finished", "removed")


class Span(NamedTuple):
    """`kind` is step, failed, running, dead, fault or remark. `event` is a step's, or the one that ended a life."""

    lane: str
    kind: str
    start: float
    end: float
    label: str
    event: StepFinished | TaskEvent | None = None


def spans_of(scenario: ScenarioSummary) -> list[Span]:
    end = scenario.began + scenario.seconds
    return sorted([*_lives(scenario, end), *_faults(scenario, end), *_steps(scenario)], key=lambda span: span.start)


def lane_order(lane: str) -> tuple[object, ...]:
    return lane != RUN_LANE, not lane.startswith("client:"), lane.partition(":")[0], len(lane), lane


def _lives(scenario: ScenarioSummary, end: float) -> Iterator[Span]:
    latest: dict[str, TaskEvent] = {}

    def since(last: TaskEvent, until: float, ending: TaskEvent | None) -> Span:
        if last.change != "started":
            return Span(last.task, "dead", last.time, until, f"{last.task} {last.detail}")
        label = f"{last.task} is running" if last.attempt is None else f"attempt {last.attempt}"
        return Span(last.task, "running", last.time, until, label, ending)

    for event in scenario.events:
        if isinstance(event, TaskEvent) and event.change in ("started", *_ENDINGS):
            if last := latest.pop(event.task, None):
                yield since(last, event.time, event)
            if event.change not in ("removed", "finished"):
                latest[event.task] = event
    yield from (since(last, end, None) for last in latest.values())


def _faults(scenario: ScenarioSummary, end: float) -> Iterator[Span]:
    in_force: dict[int, FaultEvent] = {}
    lasted: list[tuple[FaultEvent, float]] = []
    for event in scenario.events:
        if isinstance(event, FaultEvent) and event.active:
            in_force[event.fault_id] = event
        elif isinstance(event, FaultEvent) and (fault := in_force.pop(event.fault_id, None)):
            lasted.append((fault, event.time))
    for fault, until in [*lasted, *((fault, end) for fault in in_force.values())]:
        yield from (Span(task, "fault", fault.time, until, fault.description) for task in fault.tasks or [RUN_LANE])


def _steps(scenario: ScenarioSummary) -> Iterator[Span]:
    for event in scenario.events:
        if isinstance(event, StepFinished):
            kind, label = "failed" if event.failure else "step", f"{event.number}: {event.summary}"
            for lane in (RUN_LANE, *event.tasks):
                yield Span(lane, kind, event.time - event.seconds, event.time, label, event)
        elif said := remark_of(event):
            yield Span(RUN_LANE, "remark", event.time, event.time, said)


class Rows:
    """Gives stretches that overlap different rows. They may come in order of their starts, or of their ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def place(self, start: float, end: float) -> int:
        row = next((row for row, taken_until in enumerate(self.ends) if taken_until <= start), len(self.ends))
        self.ends[row : row + 1] = [end]
        return row
