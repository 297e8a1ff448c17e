"""A link with latency."""

import random
from collections.abc import Mapping
from typing import ClassVar

from cluster.topology.fault_kind import LinkFault, Memory
from cluster.topology.fields import Duration


class Delay(LinkFault, frozen=True, kw_only=True):
    """Hold each message between two tasks, jobs or groups."""

    verb: ClassVar[str] = "delay"
    help: ClassVar[Mapping[str, str]] = {"jitter": "Up to this much less or more for each message, such as 5ms."}

    seconds: Duration
    jitter: Duration = Duration(0)

    def on_message(self, source: str | None, target: str | None, size: int, memory: Memory) -> float:
        if not self.covers(source, target):
            return 0
        return max(0, self.seconds + random.uniform(-self.jitter, self.jitter))

    def __str__(self) -> str:
        return f"delay {self.link} by {self.seconds:g} s" + (f", give or take {self.jitter:g} s" if self.jitter else "")
