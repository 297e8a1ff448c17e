"""A link with latency."""

from typing import ClassVar

from cluster.topology.fault_kind import LinkFault, Memory
from cluster.topology.fields import Duration


class Delay(LinkFault, frozen=True, kw_only=True):
    """Hold each message between two tasks, jobs or groups."""

    verb: ClassVar[str] = "delay"

    seconds: Duration

    def on_message(self, source: str | None, target: str | None, size: int, memory: Memory) -> float:
        if not self.covers(source, target):
            return 0
        return self.seconds

    def __str__(self) -> str:
        return f"delay {self.link} by {self.seconds:g} s"
