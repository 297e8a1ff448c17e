"""The side of a named cluster in a process that has attached to it."""

import contextlib
import dataclasses
import logging
import os
import socket
import threading
from multiprocessing.connection import Connection
from typing import Any

from cluster import rpc
from cluster.client.transport.view import ClusterView
from cluster.control.interface import Queries, Requests
from cluster.control.named import registry
from cluster.errors import ClusterError
from cluster.forks import closed_in_children
from cluster.topology.state import STOPPED_WITH_CLUSTER, ClusterState, State

_logger = logging.getLogger(__name__)
_FOR_CLIENTS = rpc.methods_of(ClusterView) - rpc.methods_of(Queries)
_QUERY_SECONDS = 10.0
_VERB_SECONDS = 150.0
# By cluster and context. Each stays open until this process ends, which tells the owner to free that context.
_leases: dict[tuple[int, int], Connection] = {}
_leases_lock = threading.Lock()
os.register_at_fork(after_in_child=_leases.clear)


class OwnerProxy(rpc.StandIn):
    """Stands in for the Owner of a cluster that another process runs."""

    def __init__(self, name: str | None) -> None:
        super().__init__(Requests, self._send)
        self.name = registry.resolve(name)
        self._last_state = ClusterState()
        self._is_closed = False
        self._start_afresh()
        self.state()

    def _start_afresh(self) -> None:
        self._idle: list[Connection] = []
        self._for_clients: list[Connection] = []
        self._clients_lock = threading.Lock()
        self._bell: socket.socket | None = None
        self._rings = 0
        self._rings_answered = -1
        self._state_lock = threading.Lock()
        self._pid = os.getpid()

    def _leave_parents_connections(self) -> None:
        """A forked child makes its own, or the two would get each other's answers."""
        if os.getpid() != self._pid:
            self._start_afresh()

    def state(self) -> ClusterState:
        """Every call of a client needs it, so it is asked for only after the owner has rung."""
        self._leave_parents_connections()
        with self._state_lock:
            self._listen()
            if (rings := self._rings) == self._rings_answered:
                return self._last_state
        state = self._ask_state("state")
        with self._state_lock:
            if rings == self._rings and not state.stopped:
                self._last_state, self._rings_answered = state, rings
        return state

    def _listen(self) -> None:
        """Counts a ring too whenever there is no bell to rely on."""
        try:
            if not self._bell:
                self._bell = self._hang_bell()
            self._bell.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
            # Counted before it is taken, so that Ctrl-C cannot lose it.
            self._rings += 1
            self._bell.recv(2**16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass
        except OSError, EOFError:
            self._rings += 1

    def _hang_bell(self) -> socket.socket:
        bell = self._connect()
        with Connection(os.dup(bell.fileno())) as asking:
            asking.send(rpc.Request.of("watch"))
            # After this first ring, no change goes unannounced.
            asking.poll(_QUERY_SECONDS)
        return bell

    def await_change(self, version: int, timeout: float) -> ClusterState:
        return self._ask_state("await_change", version, timeout)

    def _ask_state(self, method: str, *arguments: object) -> ClusterState:
        try:
            state: ClusterState = self._send(rpc.Request.of(method, *arguments))
        except _GoneError:
            return self._final_state()
        return state

    def _final_state(self) -> ClusterState:
        """No task outlives its owner. But a cluster that this process has only let go of stays as it was last seen."""
        last = self._last_state
        if not last.stopped:
            ended = {
                name: dataclasses.replace(task, state=State.DEAD, ending=STOPPED_WITH_CLUSTER)
                for name, task in last.tasks.items()
                if task.state is not State.DEAD and not self._is_closed
            }
            self._last_state = last = dataclasses.replace(last, tasks={**last.tasks, **ended}, stopped=True)
        return last

    def route_client(self, name: str, port: int, context_id: int) -> Any:
        if context_id:
            self._lease(context_id)
        return self._send(rpc.Request.of("route_client", name, port, context_id))

    def _lease(self, context_id: int) -> None:
        """Not on this attachment's connections: a context outlives them, and is used again by the next."""
        with _leases_lock, contextlib.suppress(OSError, EOFError):
            # An owner says nothing on a lease, so one that can be read has ended.
            for key in [key for key, lease in _leases.items() if lease.poll()]:
                _leases.pop(key).close()
            if (key := (self.state().id, context_id)) not in _leases:
                _leases[key] = self._open()
                _leases[key].send(rpc.Request.of("lease", context_id))

    def open_launch(self) -> Connection:
        """A connection that the owner hands to `programs.guest`."""
        try:
            (connection := self._open()).send(rpc.Request.of("launch"))
        except OSError, EOFError:
            raise _GoneError(f"the cluster {self.name} has stopped") from None
        return connection

    def dismiss_client(self, name: str) -> None:
        with contextlib.suppress(_GoneError):
            self._send(rpc.Request.of("dismiss_client", name))

    def shut_down(self) -> None:
        if self.state().stopped:
            return
        with contextlib.suppress(_GoneError):
            self._send(rpc.Request.of("shut_down"))
        if not registry.await_release(self.name, _QUERY_SECONDS):
            raise ClusterError(f"the cluster {self.name} has not stopped")
        self._final_state()

    def close(self) -> None:
        self._is_closed = True
        if self._bell:
            self._bell.close()
        while connections := self._idle or self._for_clients:
            connections.pop().close()

    def _send(self, request: rpc.Request) -> Any:
        self._leave_parents_connections()
        if request.method in _FOR_CLIENTS:
            # All on one connection, whose end tells the owner that these clients are gone.
            with self._clients_lock:
                return self._send_on(self._for_clients, request)
        return self._send_on(self._idle, request)

    def _send_on(self, pool: list[Connection], request: rpc.Request) -> Any:
        limit = _QUERY_SECONDS if request.method in rpc.methods_of(Queries) else _VERB_SECONDS
        if request.method == "await_change":
            limit += request.arguments[1]
        _logger.log(
            logging.DEBUG if request.method in rpc.methods_of(Queries) else logging.INFO,
            "asking the cluster %s: %s",
            self.name,
            request.method,
        )
        try:
            connection = self._take(pool)
            connection.send(request)
            answer = rpc.await_answer(connection, request, limit)
        except OSError, EOFError:
            raise _GoneError(f"the cluster {self.name} has stopped") from None
        if not answer:
            raise ClusterError(f"the owner of {self.name} gave no answer in {limit:.0f} s")
        pool.append(connection)
        return answer.outcome()

    def _take(self, pool: list[Connection]) -> Connection:
        # A call under way at `close` puts its connection back afterwards.
        if self._is_closed:
            raise EOFError
        with contextlib.suppress(IndexError):
            return pool.pop()
        return self._open()

    def _open(self) -> Connection:
        return closed_in_children(Connection(self._connect().detach()))

    def _connect(self) -> socket.socket:
        if self._is_closed:
            raise EOFError
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(None)
            registry.connect(channel, self.name)
            if not registry.peer_is_this_user(channel):
                raise ClusterError(f"the socket of {self.name} belongs to another user")
            if self._last_state.id:
                # Another cluster may have taken the name since.
                with Connection(os.dup(channel.fileno())) as greeting:
                    greeting.send(rpc.Request.of("expect", self._last_state.id))
            return closed_in_children(channel.dup())


class _GoneError(ClusterError):
    pass
