"""A run in Chrome's trace format, which Perfetto opens. Each task is a process there."""

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TextIO

from cluster.events import Call, Calls, Event, Traffic, add_to_links
from cluster.report.spans import Rows, spans_of
from cluster.report.summary import summarize

# A client's upload, or a fetch in one call, is an ordinary request or answer. Any op's answer may have up to 4 kB.
_TENSOR_BYTES = 8192
_MOST_ARROWS = 1500
_TRACKS = {"running": "life", "dead": "life", "failed": "step", "remark": "step"}


def transfer_in(call: Call) -> tuple[str, str] | None:
    """The source and the target, if the call moved a tensor."""
    if call.status != "OK":
        return None
    if call.is_transfer or (call.method.endswith("Enqueue") and call.received >= _TENSOR_BYTES):
        return call.callee, call.caller
    return (call.caller, call.callee) if call.method.endswith("Enqueue") and call.sent >= _TENSOR_BYTES else None


class Digest:
    """What the page shows of a trace: the total of each link, and the largest transfers."""

    def __init__(self) -> None:
        self.links: dict[tuple[str, str], Traffic] = {}
        self.transfers = self.dropped = 0
        self._largest: list[tuple[int, int, Call]] = []

    def add(self, calls: Calls) -> None:
        self.dropped += calls.dropped
        for call in calls.calls:
            add_to_links(self.links, call)
            if transfer_in(call):
                self.transfers += 1
                # Among equal sizes a scattered sample stays, not only the last.
                entry = (call.bytes, hash(str(self.transfers)), call)
                (heapq.heappush if len(self._largest) < _MOST_ARROWS else heapq.heappushpop)(self._largest, entry)

    @property
    def largest(self) -> list[Call]:
        return [call for _, _, call in self._largest]


class TraceWriter:
    def __init__(self, file: TextIO, began: float) -> None:
        self._file = file
        self._began = began
        self._processes: dict[str, int] = {}
        self._threads: dict[tuple[str, str, int], int] = {}
        self._rows: dict[tuple[str, str], Rows] = defaultdict(Rows)
        self._flows = itertools.count(1)
        self._separator = '{"traceEvents": [\n'

    def add(self, calls: Iterable[Call]) -> None:
        for call in calls:
            details: dict[str, object] = {
                "caller": call.caller,
                "callee": call.callee,
                "method": call.method,
                "status": call.status,
            }
            details |= {"bytes": call.bytes, "request": call.sent, "response": call.received}
            here = self._slice(call.caller, "calls", call.began, call.ended, call.method, details)
            if link := transfer_in(call):
                # An arrow runs between two slices, so the other task gets a short one.
                is_fetch = link[0] == call.callee
                moment = call.began if is_fetch else call.ended
                name = f"to {call.caller}" if is_fetch else f"from {call.caller}"
                there = self._slice(call.callee, "tensors", moment, moment, name, {})
                source, target = (there, here | {"ts": here["ts"] + here["dur"] / 2}) if is_fetch else (here, there)
                flow = {"name": "tensor", "cat": "transfer", "id": next(self._flows)}
                self._write(flow | {key: source[key] for key in ("pid", "tid", "ts")} | {"ph": "s"})
                self._write(flow | {key: target[key] for key in ("pid", "tid", "ts")} | {"ph": "f", "bp": "e"})

    def close(self, events: Iterable[Event], dropped: int) -> None:
        with self._file:
            for scenario in summarize(events):
                for span in spans_of(scenario):
                    self._slice(span.lane, _TRACKS.get(span.kind, span.kind), span.start, span.end, span.label, {})
            self._write({"ph": "M", "name": "dropped_calls", "pid": 0, "tid": 0, "args": {"count": dropped}})
            self._file.write("\n]}\n")

    def _slice(self, task: str, track: str, start: float, end: float, name: str, details: object) -> dict[str, Any]:
        """Slices on one thread must not overlap, so a track has as many threads as it needs."""
        first, last = (round((moment - self._began) * 1e6) for moment in (start, end))
        last = max(last, first + 1)
        if task not in self._processes:
            self._processes[task] = len(self._processes) + 1
            self._write({"ph": "M", "name": "process_name", "pid": self._processes[task], "args": {"name": task}})
        if (key := (task, track, self._rows[task, track].place(first, last))) not in self._threads:
            self._threads[key] = len(self._threads) + 1
            names = {"pid": self._processes[task], "tid": self._threads[key], "args": {"name": track}}
            self._write({"ph": "M", "name": "thread_name", **names})
        place = {"pid": self._processes[task], "tid": self._threads[key], "ts": first, "dur": last - first}
        self._write({"ph": "X", "name": name, "cat": track, **place, "args": details})
        return place

    def _write(self, event: object) -> None:
        self._file.write(self._separator + json.dumps(event))
        self._separator = ",\n"
