"""Has the signals with which a scheduler warns this process reach its programs, instead of ending it."""

import contextlib
import os
import signal
from collections.abc import Callable

from cluster.spawn import WARNINGS


class SignalRelay:
    """Takes only signals that have no handler, and only on the main thread. SIGTERM ends the process afterwards."""

    def __init__(self, pass_on: Callable[[int], None]) -> None:
        self._pass_on = pass_on
        self._pid = os.getpid()
        self._is_open = True
        self._was_terminated = False
        with contextlib.suppress(ValueError):
            for number in WARNINGS:
                # An earlier run's relay is still in place if that ended unseen by the main thread.
                handler = signal.getsignal(number)
                if handler == signal.SIG_DFL or (isinstance(handler, SignalRelay) and not handler._is_open):
                    signal.signal(number, self)

    def __call__(self, number: int, _frame: object) -> None:
        if self._is_open and os.getpid() == self._pid:
            self._was_terminated |= number == signal.SIGTERM
            self._pass_on(number)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def close(self) -> None:
        """Once the run has ended."""
        self._is_open = False
        with contextlib.suppress(ValueError):
            for number in WARNINGS:
                if signal.getsignal(number) is self:
                    signal.signal(number, signal.SIG_DFL)
        if self._was_terminated:
            os.kill(self._pid, signal.SIGTERM)
