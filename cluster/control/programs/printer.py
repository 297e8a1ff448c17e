"""Passes the lines of a launch's programs on to its `output`, from a thread of its own."""

import collections
import threading
import time
from collections.abc import Callable, Mapping

from cluster.control import logs
from cluster.control.interface import Requests
from cluster.control.programs.debugging import Debugging
from cluster.control.programs.output import Output, Screen
from cluster.control.programs.standing import Order
from cluster.errors import ProgramError
from cluster.events import Event
from cluster.report.summary import remark_of
from cluster.topology.names import TaskName

# Each look costs CPU time that the programs could use, so the looks slow down while there are no new lines.
_QUICK_SECONDS, _SLOW_SECONDS = 0.03, 0.2
_START_SECONDS = 2.0


class Printer:
    """Output that cannot be written sets `error`, and stops the launch."""

    def __init__(self, output: Output | None, control: Requests) -> None:
        self.error: Exception | None = None
        self._logs: Mapping[TaskName, tuple[str, ...]] = {}
        self._followed_at = 0.0
        self._output = output
        self._control = control
        self._remarks = collections.deque[str]()
        self._reader = logs.LogReader()
        self._is_last_round = threading.Event()
        self._is_done = threading.Event()

    def start(self, order: Callable[[Order], None], held: object) -> None:
        """`held` is referred to until the last line is out."""
        threading.Thread(target=self._print, args=(order, held), name="tfcluster-output", daemon=True).start()

    def follow(self, files: Mapping[TaskName, tuple[str, ...]]) -> None:
        self._logs, self._followed_at = files, time.monotonic()

    def hear(self, event: Event) -> None:
        """Only queues it: the owner's lock may be held, and a slow reader must not hold that."""
        if isinstance(self._output, Screen) and (text := remark_of(event)):
            self._remarks.append(text)

    def finish(self) -> None:
        self._is_last_round.set()

    def join(self, timeout: float | None = None) -> None:
        self._is_done.wait(timeout)

    def _print(self, order: Callable[[Order], None], _held: object) -> None:
        screen = self._output if isinstance(self._output, Screen) else None
        debugging = Debugging(screen, self._control, order) if screen else None
        pause, is_last_round = _QUICK_SECONDS, False
        while self._output and not is_last_round:
            is_last_round, is_busy = self._is_last_round.is_set(), False
            # Those that came before this round's lines were read, so that a task's last words go first.
            remarks = [self._remarks.popleft() for _ in range(len(self._remarks))]
            try:
                is_busy = not self.error and self._print_round(self._output, debugging, is_last_round)
            except Exception as error:
                self.error = error
                order(Order.STOP)
            for text in remarks:
                assert screen
                screen.remark(text)
            # Lives that have yet to say their first word are about to.
            is_busy |= time.monotonic() - self._followed_at < _START_SECONDS
            pause = _QUICK_SECONDS if is_busy else min(2 * pause, _SLOW_SECONDS)
            self._is_last_round.wait(pause)
        self._reader.close()
        self._is_done.set()

    def _print_round(self, output: Output, debugging: Debugging | None, is_last_round: bool) -> bool:
        """Returns whether more is to be expected soon."""
        tasks, has_printed = self._control.state().tasks, False
        for name, files in self._logs.items():
            # Other tasks' lines wait, or they would break into what is being typed.
            if debugging and debugging.is_at_prompt and not is_last_round:
                break
            for path, line in self._reader.new_lines(files, complete=is_last_round or name not in tasks):
                has_printed = True
                if not (debugging and debugging.takes(name, line)):
                    output(name, line, path.endswith(logs.STDOUT_SUFFIX))
        if isinstance(output, Screen) and debugging:
            debugging.serve()
            output.show_bars({} if is_last_round or debugging.is_under_way else self._progress_bars())
        if is_last_round and (lost := self._reader.missing):
            raise ProgramError(f"Some of the program's output is lost: {min(lost)} was removed.")
        return has_printed or bool(debugging and debugging.is_under_way)

    def _progress_bars(self) -> dict[tuple[str, bool], str]:
        paths = ((name, path) for name, files in self._logs.items() for path in files[-2:])
        return {
            (name, path.endswith(logs.STDOUT_SUFFIX)): bar
            for name, path in paths
            if (bar := self._reader.progress_bar(path))
        }
