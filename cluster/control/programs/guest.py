"""Both ends of a launch that one process makes on a cluster that another owns. It lasts as long as their connection."""

import contextlib
import dataclasses
import os
import queue
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from cluster import rpc
from cluster.control.programs.launch_plan import LaunchPlan
from cluster.control.programs.standing import Order, Oversight, Standing
from cluster.errors import ClusterError, ConfigError, ProgramError
from cluster.events import Calls, Event, History
from cluster.hosts.shell import Shell

_GONE = "the cluster has stopped"


class RemoteOverseer:
    """Stands in for the overseer in the owner's process. The owner's events go into `history` meanwhile."""

    def __init__(
        self, connection: Connection, plan: LaunchPlan, history: History, tell: Callable[[Standing], None]
    ) -> None:
        self._connection = connection
        self._history = history
        self._tell = tell
        self._standing = Standing()
        try:
            plan = dataclasses.replace(plan, output=None, shell=Shell.of_this_process())
            connection.send((plan, bool(history.tracers)))
            refusal = connection.recv()
        except OSError, EOFError:
            refusal = ClusterError(_GONE)
        except BaseException:
            connection.close()
            raise
        if refusal:
            connection.close()
            raise refusal
        threading.Thread(target=self._listen, name="tfcluster-run", daemon=True).start()

    def signal(self, number: int) -> None:
        self._send(int(number))

    def obey(self, order: Order) -> None:
        self._send(order)

    def _send(self, message: int | Order) -> None:
        # A message this short is one write, so threads and signal handlers need no lock.
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def _listen(self) -> None:
        try:
            while not self._standing.is_finished:
                match self._connection.recv():
                    case Standing() as standing:
                        self._standing = standing
                        self._tell(standing)
                    case Calls() as calls:
                        for tracer in list(self._history.tracers):
                            tracer(calls)
                    case Event() as event:
                        self._history.note(event)
        except OSError, EOFError:
            self._tell(self._standing._replace(is_finished=True, error=ProgramError(_GONE)))
        finally:
            self._connection.close()


def serve_guest(
    connection: Connection, history: History, begin: Callable[[LaunchPlan, Callable[[Standing], None]], Oversight]
) -> None:
    """In the owner's process. Returns when the guest has gone, and kills its programs if they still run."""
    # A guest that is suspended must not hold up the owner.
    outbox: queue.SimpleQueue[Standing | Event | Calls] = queue.SimpleQueue()
    plan, wants_trace = connection.recv()
    with contextlib.ExitStack() as cleanup:
        for audience in (history.listeners, history.tracers) if wants_trace else (history.listeners,):
            audience.append(outbox.put)
            cleanup.callback(audience.remove, outbox.put)
        try:
            _check_python(plan.shell)
            overseer = begin(plan, outbox.put)
        except Exception as error:
            connection.send(rpc.fit_to_travel(error))
            return
        sender = threading.Thread(target=_send_all, args=(outbox, connection), daemon=True)
        sender.start()
        cleanup.callback(sender.join)
        cleanup.callback(overseer.obey, Order.KILL)
        while True:
            if isinstance(message := connection.recv(), Order):
                overseer.obey(message)
            else:
                overseer.signal(message)


def _check_python(shell: Shell) -> None:
    if os.path.realpath(shell.python) != os.path.realpath(sys.prefix):
        raise ConfigError(
            f"the cluster was started from the Python in {sys.prefix}, and this launch from the one in {shell.python}, "
            "whose packages the program would not get. Start a cluster from here."
        )


def _send_all(outbox: queue.SimpleQueue[Standing | Event | Calls], connection: Connection) -> None:
    with contextlib.suppress(OSError):
        connection.send(None)
        while not (isinstance(message := outbox.get(), Standing) and message.is_finished):
            connection.send(message)
        connection.send(message._replace(error=message.error and rpc.fit_to_travel(message.error)))
