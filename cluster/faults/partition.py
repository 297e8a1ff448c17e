"""A link on which calls fail."""

from typing import ClassVar

from cluster.topology.fault_kind import LinkFault


class Partition(LinkFault, frozen=True, kw_only=True):
    """Fail the calls between two tasks, jobs or groups."""

    verb: ClassVar[str] = "partition"

    def cuts(self, caller: str | None, callee: str) -> bool:
        return self.covers(caller, callee)
