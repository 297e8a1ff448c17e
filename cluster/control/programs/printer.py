"""Passes the lines of a launch's programs on to its `output`, from a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable

from cluster.control import logs
from cluster.control.programs.output import Output
from cluster.errors import ProgramError
from cluster.topology.names import TaskName
from cluster.topology.roles import Roles
from cluster.topology.state import ClusterState

_POLL_SECONDS = 0.02


class Printer:
    """What tasks wrote before it was made is skipped. Output that cannot be written sets `error`."""

    def __init__(self, state: Callable[[], ClusterState], roles: Roles, output: Output | None) -> None:
        self.error: Exception | None = None
        self._state = state
        self._roles = roles
        self._output = output
        self._files: dict[TaskName, tuple[str, ...]] = {}
        self._reader = logs.LogReader()
        for task in state().tasks.values() if output else ():
            self._reader.skip_to_end(task.log_files)
        self._reader.missing.clear()
        self._is_last_round = threading.Event()
        self._thread = threading.Thread(target=self._print, name="tfcluster-output", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        self._is_last_round.set()

    def join(self, timeout: float | None = None) -> None:
        self._thread.join(timeout)

    def _print(self) -> None:
        try:
            while self._output:
                is_last_round = self._is_last_round.is_set()
                self._print_round(self._output, is_last_round)
                if is_last_round and (lost := self._reader.missing):
                    raise ProgramError(f"Some of the program's output is lost: {min(lost)} was removed.")
                if is_last_round:
                    return
                self._is_last_round.wait(_POLL_SECONDS)
        except Exception as error:
            self.error = error
        finally:
            self._reader.close()

    def _print_round(self, output: Output, is_last_round: bool) -> None:
        tasks = self._state().tasks
        # A task that was removed keeps its entry, for its last lines.
        self._files |= {
            name: task.log_files
            for name, task in tasks.items()
            if self._roles.runs_program(name.job) and task.is_program
        }
        for name, files in self._files.items():
            for path, line in self._reader.new_lines(files, complete=is_last_round or name not in tasks):
                output(name, line, path.endswith(logs.STDOUT_SUFFIX))
