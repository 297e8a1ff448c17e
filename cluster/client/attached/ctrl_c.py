"""Lets Ctrl-C end a call of TensorFlow's own that waits for a task.

Python runs no handler until that call returns. But it writes each signal to its wake-up descriptor at once, so another
thread can hear of it, and break the connection that the call waits on.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

# A call that is merely under way gets this long to return by itself.
_PATIENCE_SECONDS = 0.25
_ROUNDS_ON_TROUBLED_TASKS = 2
_CALLS_THAT_WAIT = ("TFE_Py_Execute", "TFE_Py_FastPathExecute", "TFE_ContextSyncExecutors")

# The next call must not begin while connections are being broken for the last.
_breaking = threading.Lock()

# Its argument says whether to break the calls to healthy tasks too.
type BreakCalls = Callable[[bool], None]


def watch(break_calls: BreakCalls) -> None:
    """Only the main thread can ask for signals, and only its calls keep Ctrl-C waiting."""
    if threading.current_thread() is threading.main_thread():
        _listener(break_calls).take_signals()


class _Listener:
    def __init__(self, break_calls: BreakCalls) -> None:
        _let_interrupts_through()
        self._break_calls = break_calls
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        # Whoever had the descriptor before, as an event loop may, still gets every signal.
        self._earlier = -1
        threading.Thread(target=self._listen, name="tfcluster-ctrl-c", daemon=True).start()

    def take_signals(self) -> None:
        if (earlier := signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)) != self._writer:
            self._earlier = earlier

    def _listen(self) -> None:
        while numbers := os.read(self._reader, 256):
            with contextlib.suppress(OSError):
                os.write(self._earlier, numbers)
            if signal.SIGINT in numbers:
                self._free_main_thread()

    def _free_main_thread(self) -> None:
        place, rounds = _place_in_tensorflow(), 0
        while place:
            time.sleep(_PATIENCE_SECONDS)
            with _breaking:
                if _place_in_tensorflow() != place:
                    return
                self._break_calls(rounds >= _ROUNDS_ON_TROUBLED_TASKS)
                # Until gRPC has noticed, an idle connection that was broken would fail the next call.
                time.sleep(_PATIENCE_SECONDS)
            rounds += 1


_listener = functools.cache(_Listener)


def _place_in_tensorflow() -> tuple[object, int] | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    is_inside = frame and frame.f_globals.get("__name__", "").startswith(
        ("tensorflow.", f"{__package__}.", "cluster.native.")
    )
    return (frame, frame.f_lasti) if frame and is_inside else None


def _let_interrupts_through() -> None:
    """A broken call makes its exception in Python code, and pybind11 turns an interrupt there into a RuntimeError."""
    from tensorflow.python import pywrap_tfe

    def interruptible(call: Callable[..., Any]) -> Callable[..., Any]:
        def call_or_be_interrupted(*arguments: Any) -> Any:
            if _breaking.locked():
                with _breaking:
                    pass
            try:
                return call(*arguments)
            except RuntimeError as error:
                if "REPLACED BY KeyboardInterrupt" in str(error):
                    raise KeyboardInterrupt from None
                raise

        return call_or_be_interrupted

    for name in _CALLS_THAT_WAIT:
        setattr(pywrap_tfe, name, interruptible(getattr(pywrap_tfe, name)))
