"""The handle of a launch, in the process that made it."""

import pickle
import threading
from collections.abc import Callable
from typing import Any

from cluster.control.interface import Requests
from cluster.control.programs.blame import Setback
from cluster.control.programs.output import Output
from cluster.control.programs.printer import Printer
from cluster.control.programs.signal_relay import SignalRelay
from cluster.control.programs.standing import Order, Oversight, Standing
from cluster.errors import ClusterError, ConfigError, ProgramError
from cluster.events import History
from cluster.spawn import WARNINGS
from cluster.topology.fields import Duration, Signal, signal_name

# Starts the programs, and is given the function to call with each new standing.
type Begin = Callable[[Callable[[Standing], None]], Oversight]


class Run:
    """A program that `Cluster.launch` has started. It goes on in the background until you `wait` or `stop`."""

    def __init__(
        self,
        begin: Begin,
        control: Requests,
        history: History,
        output: Output | None,
        on_end: Callable[[Exception | None], None] | None,
    ) -> None:
        self._on_end = on_end
        self._standing = Standing()
        self._ended = threading.Event()
        self._relay: SignalRelay | None = None
        self._printer = Printer(output, control)
        self._history = history
        history.listeners.append(self._printer.hear)
        try:
            self._oversight = begin(self._hear)
        except BaseException:
            history.listeners.remove(self._printer.hear)
            raise
        # `on_end` refers to the cluster, which would take the logs with it if it were dropped.
        self._printer.start(self._oversight.obey, on_end)

    @property
    def is_finished(self) -> bool:
        """Whether the run has ended, well or not."""
        return self._ended.is_set()

    @property
    def setbacks(self) -> list[Setback]:
        """The failures so far. Each has the `task` that caused it, its `ending`, and its `casualties`."""
        return list(self._standing.setbacks)

    @property
    def has_timed_out(self) -> bool:
        """Whether the launch's `timeout` is what ended it."""
        return self._standing.has_timed_out

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """What each task's function returned (None for a script). Raises ProgramError if the run failed.

        Running out of time here leaves the program running.
        """
        if not self._ended.wait(timeout := timeout and Duration.parse(timeout)):
            raise ProgramError(f"the program is still running after {timeout:g} s")
        self._printer.join()
        self._close_relay()
        if error := self._printer.error or self._standing.error:
            raise error
        return {task: value and pickle.loads(value) for task, value in self._standing.returned.items()}

    def signal(self, signal: object) -> None:
        """Pass USR1 or USR2 on to the programs that handle it. TERM begins to stop the run. Returns at once."""
        if (number := Signal.parse(signal)) not in WARNINGS:
            raise ConfigError(f"a run takes TERM, USR1 and USR2; for {signal_name(number)}, use kill")
        self._oversight.signal(number)

    def stop(self, at_once: bool = False) -> None:
        """End the program and all that it started. What handles SIGTERM gets the grace, unless Ctrl-C comes."""
        try:
            if not (at_once or self.is_finished):
                self._oversight.obey(Order.STOP)
                self._ended.wait()
        finally:
            if not self.is_finished:
                self._oversight.obey(Order.KILL)
                self._ended.wait()
        self._printer.join(1)
        self._close_relay()

    def _await_end(self, timeout: float) -> bool:
        return self._ended.wait(timeout)

    def _relay_signals(self) -> None:
        """On the launching thread, since only the main one can set handlers."""
        self._relay = SignalRelay(self._oversight.signal)
        if self.is_finished:
            self._close_relay()

    def _close_relay(self) -> None:
        if self._relay:
            self._relay.close()

    def _hear(self, standing: Standing) -> None:
        self._standing = standing
        self._printer.follow(standing.logs)
        if not standing.is_finished:
            return
        on_end, self._on_end = self._on_end, None
        try:
            if on_end:
                on_end(standing.error)
        except ClusterError as error:
            self._standing = standing._replace(error=standing.error or error)
        finally:
            self._history.listeners.remove(self._printer.hear)
            self._printer.finish()
            self._ended.set()
            self._printer.join(1)
            self._close_relay()
