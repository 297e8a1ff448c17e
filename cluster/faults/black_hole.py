"""A link on which calls get no answer."""

from typing import ClassVar

from cluster.topology.fault_kind import LinkFault


class BlackHole(LinkFault, frozen=True, kw_only=True):
    """Leave the calls between two tasks, jobs or groups without an answer, until the undo."""

    verb: ClassVar[str] = "black_hole"
    is_silent: ClassVar[bool] = True

    def cuts(self, caller: str | None, callee: str) -> bool:
        return self.covers(caller, callee)
