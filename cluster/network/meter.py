"""Counts the calls that a proxy relays, and keeps them for a trace."""

from cluster.events import Call, Calls, Traffic, add_to_links

_MOST_KEPT = 100_000


class Meter:
    def __init__(self) -> None:
        self.links: dict[tuple[str, str], Traffic] = {}
        self._kept: list[Call] | None = None
        self._dropped = 0

    def add(self, call: Call) -> None:
        add_to_links(self.links, call)
        if self._kept is not None and len(self._kept) < _MOST_KEPT:
            self._kept.append(call)
        elif self._kept is not None:
            self._dropped += 1

    def take(self, go_on: bool) -> Calls:
        calls = Calls(self._kept or [], self._dropped)
        self._kept, self._dropped = [] if go_on else None, 0
        return calls
