"""Passes the lines of a launch's programs on to its `output`, from a thread of its own."""

from __future__ import annotations

import threading

from cluster.control import logs
from cluster.control.owner.owner import Owner
from cluster.control.programs.debugging import Debugging
from cluster.control.programs.output import Output, Screen
from cluster.errors import ProgramError
from cluster.topology.names import TaskName
from cluster.topology.roles import Roles

# Each look costs CPU time that the programs could use, so the looks slow down while there are no new lines.
_QUICK_SECONDS, _SLOW_SECONDS = 0.03, 0.2


class Printer:
    """What tasks wrote before it was made is skipped. Output that cannot be written sets `error`."""

    def __init__(self, owner: Owner, roles: Roles, output: Output | None) -> None:
        self.error: Exception | None = None
        self._state = owner.state
        self.debugging = Debugging(output, owner.life_of) if isinstance(output, Screen) else None
        self._roles = roles
        self._output = output
        self._files: dict[TaskName, tuple[str, ...]] = {}
        self._reader = logs.LogReader()
        for task in self._state().tasks.values() if output else ():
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
        pause = _QUICK_SECONDS
        try:
            while self._output:
                is_last_round = self._is_last_round.is_set()
                is_busy = self._print_round(self._output, is_last_round)
                pause = _QUICK_SECONDS if is_busy else min(2 * pause, _SLOW_SECONDS)
                if is_last_round and (lost := self._reader.missing):
                    raise ProgramError(f"Some of the program's output is lost: {min(lost)} was removed.")
                if is_last_round:
                    return
                self._is_last_round.wait(pause)
        except Exception as error:
            self.error = error
        finally:
            self._reader.close()

    def _print_round(self, output: Output, is_last_round: bool) -> bool:
        """Returns whether more is to be expected soon."""
        tasks, has_printed = self._state().tasks, False
        # A task that was removed keeps its entry, for its last lines.
        self._files |= {
            name: task.log_files
            for name, task in tasks.items()
            if self._roles.runs_program(name.job) and task.is_program
        }
        for name, files in self._files.items():
            # Other tasks' lines wait, or they would break into what is being typed.
            if self.debugging and self.debugging.is_at_prompt and not is_last_round:
                break
            for path, line in self._reader.new_lines(files, complete=is_last_round or name not in tasks):
                has_printed = True
                if not (self.debugging and self.debugging.takes(name, line)):
                    output(name, line, path.endswith(logs.STDOUT_SUFFIX))
        if isinstance(output, Screen) and self.debugging:
            self.debugging.serve()
            output.show_bars({} if is_last_round or self.debugging.is_under_way else self._progress_bars())
        return has_printed or bool(self.debugging and self.debugging.is_under_way)

    def _progress_bars(self) -> dict[tuple[str, bool], str]:
        paths = ((name, path) for name, files in self._files.items() for path in files[-2:])
        return {
            (name, path.endswith(logs.STDOUT_SUFFIX)): bar
            for name, path in paths
            if (bar := self._reader.progress_bar(path))
        }
