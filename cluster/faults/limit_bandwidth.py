"""A narrow link."""

import time
from typing import ClassVar

from cluster.topology.fault_kind import LinkFault, Memory
from cluster.topology.fields import ByteRate


class LimitBandwidth(LinkFault, frozen=True, kw_only=True):
    """Limit the bytes a second between two tasks, jobs or groups."""

    verb: ClassVar[str] = "limit_bandwidth"

    bytes_per_second: ByteRate

    def on_message(self, source: str | None, target: str | None, size: int, memory: Memory) -> float:
        if not self.covers(source, target):
            return 0
        # Messages in one direction take turns.
        now = time.monotonic()
        busy_until: float = max(now, memory.get((source, target), 0)) + size / self.bytes_per_second
        memory[source, target] = busy_until
        return busy_until - now

    def __str__(self) -> str:
        return f"limit_bandwidth {self.link} to {self.bytes_per_second:,.0f} B/s"
