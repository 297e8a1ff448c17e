"""pdb in a task, on the launcher's stdin and stdout. Like `sitecustomize`, it imports nothing of ours.

It speaks through the task's stdout: it "waits" for its turn, "asks" for each command, and "leaves". The host types the
launcher's answers into a pipe.
"""

from __future__ import annotations

import os
import pdb
import secrets
from collections.abc import Callable
from types import FrameType
from typing import Any


class _Terminal:
    """Both stdin and stdout to pdb."""

    def __init__(self, new_mark: Callable[[str], int], prefix: str) -> None:
        self._token, self._prefix = secrets.token_hex(4), prefix
        reader, self._writer = os.pipe()
        self._input = open(reader, errors="replace")  # noqa: SIM115
        self._mark = new_mark(self._token)
        os.write(self._mark, str(reader).encode())
        self._unfinished_line = ""

    def say(self, word: str) -> None:
        os.write(1, f"{self._prefix}{self._token} {word}\n".encode(errors="replace"))

    def ask(self, word: str) -> str:
        self.say(word)
        return self._input.readline()

    def write(self, text: str) -> None:
        lines, newline, self._unfinished_line = (self._unfinished_line + text).rpartition("\n")
        os.write(1, (lines + newline).encode(errors="replace"))

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        prompt, self._unfinished_line = self._unfinished_line, ""
        return self.ask(f"asks {prompt}")


class _Debugger(pdb.Pdb):
    def __init__(self, terminal: Any) -> None:
        super().__init__(stdin=terminal, stdout=terminal, nosigint=True)
        self._terminal = terminal
        self._has_turn = False

    def interaction(self, *arguments: Any) -> None:
        if not self._has_turn:
            self._terminal.ask("waits")
            self._has_turn = True
        super().interaction(*arguments)

    def set_continue(self) -> None:
        """After `next` or `step` the turn is kept."""
        super().set_continue()
        self._has_turn = False
        self._terminal.say("leaves")


_debuggers: dict[int, _Debugger] = {}


def stop_at(frame: FrameType, new_mark: Callable[[str], int], prefix: str) -> None:
    if os.getpid() not in _debuggers:
        _debuggers[os.getpid()] = _Debugger(_Terminal(new_mark, prefix))
    _debuggers[os.getpid()].set_trace(frame)
