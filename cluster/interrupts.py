"""Keeps Ctrl-C from cutting a change in half."""

import _thread
import threading
from collections.abc import Callable
from typing import Any

_PATIENCE_SECONDS = 1.0


def uninterrupted[T](work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` to its end, whatever a signal handler raises meanwhile.

    Handlers run only on the main thread, so the work moves to another. The caller is still interrupted: once the work
    is done, or after a second, or at a second interrupt.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return work(*arguments)
    outcome: list[tuple[Any, BaseException | None]] = []
    done = threading.Lock()
    done.acquire()

    def perform() -> None:
        try:
            outcome.append((work(*arguments), None))
        except BaseException as error:
            outcome.append((None, error))
        done.release()

    try:
        try:
            # Unlike threading.Thread.start, this is one step, which an interrupt cannot split.
            _thread.start_new_thread(perform, ())
        except RuntimeError:
            # Python is ending, and starts no more threads.
            perform()
        done.acquire()
    except BaseException:
        done.acquire(timeout=0 if outcome else _PATIENCE_SECONDS)
        raise
    result, error = outcome.pop()
    if error:
        raise error
    return result  # type: ignore[no-any-return]
