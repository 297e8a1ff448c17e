"""The history of a cluster or a scenario. Every report is a view of these events."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Event:
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class TaskEvent(Event):
    """`change` is started, paused, resumed, removed, killed (on request), survived (a kill), finished (a program),
    died, or blamed (for a restart). A program has an `attempt`, and once it has ended the last of its `output`.
    """

    task: str
    change: str
    detail: str = ""
    log_tail: str = ""
    attempt: int | None = None
    output: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.task} {self.change}" + (f": {self.detail}" if self.detail else "")


@dataclass(frozen=True, kw_only=True)
class FaultEvent(Event):
    fault_id: int
    description: str
    tasks: tuple[str, ...]
    active: bool

    def __str__(self) -> str:
        return f"{'injected' if self.active else 'undid'} {self.description}"


@dataclass(frozen=True, kw_only=True)
class Remark(Event):
    """Something that a launch tells its user."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class ScenarioStarted(Event):
    file: str
    steps: int


@dataclass(frozen=True, kw_only=True)
class Failure:
    reason: str
    wanted: str | None = None
    got: str | None = None
    logs: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class StepStarted(Event):
    number: int
    summary: str

    def __str__(self) -> str:
        return f"step {self.number}: {self.summary}"


@dataclass(frozen=True, kw_only=True)
class StepFinished(Event):
    number: int
    line: int
    verb: str
    summary: str
    tasks: tuple[str, ...]
    seconds: float
    result: str = ""
    failure: Failure | None = None


@dataclass(frozen=True, kw_only=True)
class ScenarioFinished(Event):
    """`error` is set when the scenario ended outside any step, as when its cluster did not start."""

    error: str | None = None


class Call(NamedTuple):
    """One RPC. `tensor_bytes` is the size of the tensor that it fetched, if it was a transfer."""

    caller: str
    callee: str
    method: str
    status: str
    began: float
    ended: float
    sent: int
    received: int
    tensor_bytes: int | None = None

    @property
    def is_transfer(self) -> bool:
        """TensorFlow moves a tensor by having its receiver ask for it. RecvBuf is a collective's."""
        return self.method in ("RecvTensor", "RecvBuf")

    @property
    def bytes(self) -> int:
        return self.sent + self.received if self.tensor_bytes is None else self.tensor_bytes


class Calls(NamedTuple):
    """`dropped` counts those that came faster than they were taken."""

    calls: list[Call]
    dropped: int


class Traffic(NamedTuple):
    """From one task to another. A transfer counts as a call in the direction of its tensor, not of its request."""

    bytes: int = 0
    calls: int = 0

    def plus(self, size: int, calls: int) -> Traffic:
        return Traffic(self.bytes + size, self.calls + calls)


def add_to_links(links: dict[tuple[str, str], Traffic], call: Call) -> None:
    for link, size, count in (
        ((call.caller, call.callee), call.sent, not call.is_transfer),
        ((call.callee, call.caller), call.received, call.is_transfer),
    ):
        links[link] = links.get(link, Traffic()).plus(size, count)


class History:
    """Calls are too many to keep, so they only pass through the `tracers`."""

    def __init__(self, *listeners: Callable[[Event], None]) -> None:
        self.events: list[Event] = []
        self.tracers: list[Callable[[Calls], None]] = []
        self.listeners = list(listeners)
        self._unseen_error: Exception | None = None

    def record(self, event: Event) -> None:
        """Raises what a listener raised, as on a closed pipe: now, or during an earlier `note`."""
        self.note(event)
        error, self._unseen_error = self._unseen_error, None
        if error:
            raise error

    def note(self, event: Event) -> None:
        """For the owner of a cluster, which must go on whatever becomes of a listener."""
        self.events.append(event)
        if isinstance(event, TaskEvent | FaultEvent | Remark | StepStarted):
            _logger.info("%s", event)
        for listener in list(self.listeners):
            try:
                listener(event)
            except Exception as error:
                self._unseen_error = self._unseen_error or error
