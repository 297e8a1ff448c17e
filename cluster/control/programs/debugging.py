"""The launcher's end of `breakpoint()`: lends its stdin to one task's pdb at a time. See `hosts/site/debugger.py`."""

import contextlib
import os
import re
import select
from collections.abc import Callable

from cluster.control.interface import Requests
from cluster.control.programs.output import Screen
from cluster.control.programs.standing import Order
from cluster.hosts.site.sitecustomize import DEBUGGER_SAYS
from cluster.topology.names import TaskName

_WORD = re.compile(rf"(.*){DEBUGGER_SAYS}([0-9a-f]{{8}}) (waits|asks|leaves) ?(.*)", re.DOTALL)


class Debugging:
    """Never blocks, so that the run can end while a prompt waits."""

    def __init__(self, screen: Screen, control: Requests, order: Callable[[Order], None]) -> None:
        self._screen = screen
        self._control = control
        self._order = order
        # Each debugger's task, life and token. The first has its turn.
        self._queue: list[tuple[TaskName, int, str]] = []
        self._has_begun = self.is_at_prompt = False
        self._typed = b""

    @property
    def is_under_way(self) -> bool:
        return bool(self._queue)

    def takes(self, task: TaskName, line: str) -> bool:
        """Whether this line of stdout was a debugger's word to us."""
        if DEBUGGER_SAYS not in line or not (found := _WORD.fullmatch(line)):
            return False
        if not (status := self._control.state().tasks.get(task)):
            return False
        unfinished, token, word, prompt = found.groups()
        if unfinished:
            self._screen(task, unfinished, True)
        if word == "waits":
            self._queue.append((task, status.life, token))
            self._order(Order.DEBUGGING)
        elif self._queue[:1] == [(task, status.life, token)]:
            if word == "asks":
                self.is_at_prompt = True
                self._screen.prompt(task, prompt)
            else:
                self._next_turn()
        return True

    def serve(self) -> None:
        if not self._queue:
            return
        task, life, token = self._queue[0]
        if not self._has_begun:
            self._has_begun, line = True, "\n"
            self._screen.debugs(task)
        elif line := self._read_line() if self.is_at_prompt else "":
            self.is_at_prompt = False
            self._screen.answered(line)
        is_alive = self._control.state().is_alive(task, life)
        if not is_alive or (line and not self._control.type_into_debugger(task, token, line)):
            self._next_turn()

    def _next_turn(self) -> None:
        self._queue.pop(0)
        if not self._queue:
            self._order(Order.DEBUGGED)
        self._has_begun = self.is_at_prompt = False

    def _read_line(self) -> str:
        """A byte at a time, so that what follows is left for the next task. With no more input, the program goes on."""
        while not self._typed.endswith(b"\n"):
            byte = b""
            with contextlib.suppress(OSError):
                if not select.select([0], [], [], 0)[0]:
                    return ""
                byte = os.read(0, 1)
            self._typed += byte or (b"\n" if self._typed else b"continue\n")
        line, self._typed = self._typed.decode(errors="replace"), b""
        return line
