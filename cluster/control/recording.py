"""Writes a run's report and trace to files."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cluster.errors import ClusterError, ConfigError
from cluster.events import Calls, Event, History, ScenarioFinished, ScenarioStarted

type File = str | os.PathLike[str]


def check_writable(*paths: File | None, inputs: Sequence[File] = ()) -> None:
    """Before the work, so that its results are not lost at the end."""
    taken = dict.fromkeys(map(os.path.realpath, inputs), "is an input, and would be overwritten")
    for path in filter(None, paths):
        if problem := taken.get(os.path.realpath(path)):
            raise ConfigError(f"{path} {problem}")
        taken[os.path.realpath(path)] = "is named for two outputs"
        folder = os.path.dirname(path) or "."
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None
        if os.path.isdir(path) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
            raise ConfigError(f"cannot write {path}")


@contextlib.contextmanager
def _writing(path: File) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClusterError(f"cannot write {path}: {error.strerror}") from None


def write_file(path: File, make_text: Callable[[], str]) -> None:
    with _writing(path):
        Path(path).write_text(make_text(), "utf-8")


class Recording:
    """Of what enters the history from now on. A trace is written as the calls come, so memory does not grow."""

    def __init__(self, history: History, report: File | None, trace: File | None, inputs: Sequence[File] = ()) -> None:
        check_writable(report, trace, inputs=inputs)
        self._history = history
        self._report = report and os.path.abspath(report)
        self._trace_path = trace
        self._began, self._first_event = time.time(), len(history.events)
        self._trace = self._digest = None
        self._error: ClusterError | None = None
        if trace:
            from cluster.report.trace import Digest, TraceWriter

            with _writing(trace):
                self._trace, self._digest = TraceWriter(open(trace, "w"), self._began), Digest()  # noqa: SIM115
            history.tracers.append(self._add)

    def _add(self, calls: Calls) -> None:
        assert self._trace and self._digest and self._trace_path
        self._digest.add(calls)
        try:
            with _writing(self._trace_path):
                self._trace.add(calls.calls)
        except ClusterError as error:
            # The run is worth more than its trace.
            self._error = error

    def finish_launch(self, title: str, error: Exception | None) -> None:
        started = ScenarioStarted(file=title, steps=0, time=self._began)
        self._write(
            [started, *self._history.events[self._first_event :], ScenarioFinished(error=str(error) if error else None)]
        )

    def finish(self) -> None:
        self._write(self._history.events[self._first_event :])

    def _write(self, events: Sequence[Event]) -> None:
        # One that cannot be written does not cost the other.
        with contextlib.ExitStack() as each:
            if self._report:
                from cluster.report.page import to_html

                each.callback(write_file, self._report, lambda: to_html(events, self._digest))
            if self._trace and self._digest and self._trace_path:
                self._history.tracers.remove(self._add)
                with _writing(self._trace_path):
                    self._trace.close(events, self._digest.dropped)
        if self._error:
            raise self._error
