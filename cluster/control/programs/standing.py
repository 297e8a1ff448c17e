"""What passes between a launch's overseer and whoever launched it, in one process or in two."""

import enum
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from cluster.control.programs.blame import Setback
from cluster.topology.names import TaskName


class Standing(NamedTuple):
    """`logs` has this launch's files, for the tasks that run the user's programs. `returned` has pickles."""

    logs: Mapping[TaskName, tuple[str, ...]] = {}
    setbacks: tuple[Setback, ...] = ()
    has_timed_out: bool = False
    is_finished: bool = False
    returned: Mapping[str, bytes | None] = {}
    error: Exception | None = None


class Order(enum.Enum):
    # End the programs, with their grace or without.
    STOP = enum.auto()
    KILL = enum.auto()
    # A program that waits in a debugger has not stalled.
    DEBUGGING = enum.auto()
    DEBUGGED = enum.auto()


class Oversight(Protocol):
    def signal(self, number: int) -> None:
        """Takes no lock, so that a signal handler may call it."""

    def obey(self, order: Order) -> None: ...
