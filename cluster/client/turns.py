"""Limits how many tensors a task receives at once.

Each receive holds one of its request threads until the sender's have answered. So two tasks that receive enough from
each other would wait for good, and a paused sender could take all of a healthy task's threads.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Hashable, Iterator

# In-process servers share one pool, which has 8 threads if a client was there first.
_FOR_EACH_PROCESS = 6
_FOR_EACH_SENDER = 2
_turns: weakref.WeakValueDictionary[Hashable, threading.Semaphore] = weakref.WeakValueDictionary()
_lock = threading.Lock()
os.register_at_fork(after_in_child=_turns.clear)


def _semaphore(key: Hashable, size: int) -> threading.Semaphore:
    with _lock:
        return _turns.get(key) or _turns.setdefault(key, threading.Semaphore(size))


@contextlib.contextmanager
def receiving_turn(process: Hashable, sender: Hashable) -> Iterator[None]:
    with _semaphore((process, sender), _FOR_EACH_SENDER), _semaphore(process, _FOR_EACH_PROCESS):
        yield
