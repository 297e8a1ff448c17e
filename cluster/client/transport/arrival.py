"""Waits until a task has dealt with what was sent to it.

A task loses a cancellation that reaches it before the op has begun, and acknowledges none. A dequeue that was
cancelled could then go on to take an item that nobody receives. So one is sent only once its op has arrived, and
later calls wait until it has arrived itself.
"""

import contextlib
import time
from collections.abc import Collection

from cluster.client.transport.connection import Connection
from cluster.native.library import NativeError
from cluster.topology.names import TaskName

# Requests are taken up in order but on many threads, so the one before a probe may still be some steps behind it.
_PROBES, _SECONDS_BETWEEN = 5, 0.005
# A thread that is still busy by then is running the client's own share of a function.
_SENDING_SECONDS = 2.0


def await_arrival(connection: Connection, tasks: Collection[TaskName], sender_clock: int | None = None) -> None:
    """`sender_clock` is the CPU clock of a thread that may not have sent its op yet. It has once it lies still."""
    give_up, probes, used = time.monotonic() + _SENDING_SECONDS, 0, _read(sender_clock)
    while probes < _PROBES:
        time.sleep(_SECONDS_BETWEEN)
        for task in tasks:
            # The client's own task cannot be probed, and needs no probe. Nor does one that is gone.
            with contextlib.suppress(NativeError), connection.gate.passing():
                connection.context.is_alive(task.path)
        before, used = used, _read(sender_clock)
        probes = probes + 1 if used == before or time.monotonic() > give_up else 0


def _read(clock: int | None) -> int:
    return 0 if clock is None else time.clock_gettime_ns(clock)
