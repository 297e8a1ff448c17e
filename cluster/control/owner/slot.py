"""The owner's records of a task: a Slot for all its lives, and a Life for each."""

import dataclasses
import enum
import math
from dataclasses import dataclass, field
from typing import Any

from cluster.control.owner.sites import Site
from cluster.hosts.work.kind import Work
from cluster.topology.job import Gpus, Job
from cluster.topology.names import TaskName
from cluster.topology.state import TaskStatus


class Serving(enum.IntEnum):
    """Whether a program only serves. One that does `PROBABLY` may yet have work of its own beside its server."""

    NO = 0
    PROBABLY = 1
    SURELY = 2


@dataclass(eq=False)
class Life:
    """A task as users see it, with what only the owner needs to know. Times are on the monotonic clock."""

    task: TaskStatus
    site: Site
    is_over: bool = False
    last_signal: int | None = None
    own_logs: tuple[str, ...] = ()
    resumed_at: float | None = None
    # The rest is for programs.
    serving: Serving = Serving.NO
    failed_at: float | None = None
    traceback: str = ""
    finished_at: float | None = None
    returned: bytes | None = None
    asked_for_stack_at: float = -math.inf
    is_preempted: bool = False
    was_terminated: bool = False
    was_evicted: bool = False
    # None until it has been warned, and its host has said whether it handles SIGTERM.
    is_saving: bool | None = None
    unhandled_signals: list[int] = field(default_factory=list)

    @property
    def was_asked_to_end(self) -> bool:
        return self.last_signal is not None

    def update(self, **changes: Any) -> None:
        self.task = dataclasses.replace(self.task, **changes)


@dataclass(eq=False)
class Slot:
    """Without a `program`, its next life is a plain server. `gpus` are what it was granted for `gpus_asked`."""

    name: TaskName
    job: Job
    site: Site
    port: int
    address: str
    life: Life = field(init=False)
    lives: int = 0
    gpus_asked: Gpus = field(default_factory=Gpus)
    gpus: tuple[str, ...] = ()
    program: Work | None = None
    next_attempt: int = 0

    @property
    def variables(self) -> dict[str, str]:
        """Those that the user has set."""
        return {**self.job.env, **(self.program.environment if self.program else {})}
