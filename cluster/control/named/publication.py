"""Lets other processes of the same user call a cluster's owner, over a Unix socket."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from cluster.control.named import registry
from cluster.errors import ClusterError, ConfigError
from cluster.forks import closed_in_children
from cluster.topology.state import STOPPED_WITH_CLUSTER, ClusterState, State

if TYPE_CHECKING:
    from cluster.control.owner.owner import Owner

ANY_NAME = ""
_QUERIES = {"state", "await_change", "config", "events"}
_VERBS = {"add", "remove", "restart", "replace", "kill", "inject", "undo", "resume", "reset"}
_FOR_CLIENTS = {"admit_client", "route_client", "dismiss_client"}
_QUERY_SECONDS = 10.0
_VERB_SECONDS = 150.0


def _peer_is_this_user(connection: socket.socket) -> bool:
    """Messages are pickles, so neither end may listen to anyone else."""
    _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


def _claim_first(names: Iterable[str], runtime: str) -> registry.Record | None:
    return next(filter(None, (registry.Record.claim(name, runtime) for name in names)), None)


def _numbered(first: str, stem: str) -> Iterator[str]:
    return itertools.chain([first], (f"{stem}-{number}" for number in itertools.count(2)))


class Publication:
    """Holds a name from before the cluster starts until it has stopped. ANY_NAME picks a free one."""

    def __init__(self, name: str) -> None:
        record = _claim_first([name] if name else _numbered("default", "cluster"), registry.runtime_folder())
        if not record:
            raise ConfigError(f"a cluster named {name!r} is running already; end it with: tfcluster down --name {name}")
        self.name = record.name
        self._record = record
        self._is_closed = False
        self._lock = threading.Lock()

    def serve(self, owner: Owner, stop: Callable[[], None]) -> None:
        threading.Thread(target=self._accept, args=(owner, stop), name="tfcluster-control", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._record.close()
        with contextlib.suppress(ClusterError, OSError):
            registry.running()

    def _accept(self, owner: Owner, stop: Callable[[], None]) -> None:
        while not self._is_closed:
            try:
                self._stay_in_place()
                self._record.listener.settimeout(registry.CHECK_SECONDS)
                with self._record.listener.accept()[0] as accepted:
                    if _peer_is_this_user(accepted):
                        accepted.settimeout(None)
                        arguments = (closed_in_children(Connection(accepted.detach())), owner, stop)
                        threading.Thread(target=_answer, args=arguments, daemon=True).start()
            except TimeoutError:
                pass
            except (ClusterError, OSError):
                # Out of descriptors or of space, which may pass.
                time.sleep(registry.CHECK_SECONDS)

    def _stay_in_place(self) -> None:
        """A cluster whose record is gone could never be stopped. If its name was taken meanwhile, it gets a number."""
        with self._lock:
            if not (self._is_closed or self._record.is_in_place()):
                self._record.close()
                self._record = _claim_first(_numbered(self.name, self.name[:56]), self._record.runtime) or self._record


def _answer(connection: Connection, owner: Owner, stop: Callable[[], None]) -> None:
    admitted, contexts = [], []
    with connection, contextlib.suppress(OSError, EOFError):
        while True:
            method, arguments = connection.recv()
            if method == "expect":
                if arguments[0] != owner.state().id:
                    return
                continue
            if method == "shut_down":
                stop()
                return
            if method == "watch":
                _ring_at_changes(connection, owner)
            if method == "lease":
                contexts += arguments
                continue
            assert method in _QUERIES | _VERBS | _FOR_CLIENTS
            try:
                result, error = getattr(owner, method)(*arguments), None
            except Exception as raised:
                result, error = None, raised if isinstance(raised, ClusterError) else ClusterError(repr(raised))
            if method == "admit_client" and not error:
                admitted.append(result)
            elif method == "dismiss_client" and arguments[0] in admitted:
                admitted.remove(arguments[0])
            connection.send((result, error))
    # The other process went without closing its clients.
    for name in admitted:
        owner.dismiss_client(name)
    for context_id in contexts:
        owner.forget_context(context_id)


def _ring_at_changes(connection: Connection, owner: Owner) -> None:
    """Sends a byte now, and one at each change of the state. Raises EOFError when the other end goes."""

    def ring() -> None:
        # If the buffer is full, the other end has been told already.
        with contextlib.suppress(OSError):
            bell.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    with closed_in_children(socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)) as bell:
        bell.settimeout(None)
        owner.store.watchers.add(ring)
        try:
            ring()
            while True:
                connection.recv()
        finally:
            with owner.store.changed:
                owner.store.watchers.remove(ring)


# By cluster and context. Each stays open until this process ends, which tells the owner to free that context.
_leases: dict[tuple[int, int], Connection] = {}
_leases_lock = threading.Lock()
os.register_at_fork(after_in_child=_leases.clear)


class OwnerProxy:
    """Stands in for the Owner of a cluster that another process runs."""

    def __init__(self, name: str | None) -> None:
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

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method not in _QUERIES | _VERBS | _FOR_CLIENTS:
            raise AttributeError(method)
        return functools.partial(self._ask, method)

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
        except (OSError, EOFError):
            self._rings += 1

    def _hang_bell(self) -> socket.socket:
        bell = self._connect()
        with Connection(os.dup(bell.fileno())) as asking:
            asking.send(("watch", ()))
            # After this first ring, no change goes unannounced.
            asking.poll(_QUERY_SECONDS)
        return bell

    def await_change(self, version: int, timeout: float) -> ClusterState:
        return self._ask_state("await_change", version, timeout)

    def _ask_state(self, method: str, *arguments: object) -> ClusterState:
        try:
            state: ClusterState = self._ask(method, *arguments)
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
        return self._ask("route_client", name, port, context_id)

    def _lease(self, context_id: int) -> None:
        """Not on this attachment's connections: a context outlives them, and is used again by the next."""
        with _leases_lock, contextlib.suppress(OSError, EOFError):
            # An owner says nothing on a lease, so one that can be read has ended.
            for key in [key for key, lease in _leases.items() if lease.poll()]:
                _leases.pop(key).close()
            if (key := (self.state().id, context_id)) not in _leases:
                _leases[key] = self._open()
                _leases[key].send(("lease", (context_id,)))

    def dismiss_client(self, name: str) -> None:
        with contextlib.suppress(_GoneError):
            self._ask("dismiss_client", name)

    def shut_down(self) -> None:
        if self.state().stopped:
            return
        with contextlib.suppress(_GoneError):
            self._ask("shut_down")
        if not registry.await_release(self.name, _QUERY_SECONDS):
            raise ClusterError(f"the cluster {self.name} has not stopped")
        self._final_state()

    def close(self) -> None:
        self._is_closed = True
        if self._bell:
            self._bell.close()
        while connections := self._idle or self._for_clients:
            connections.pop().close()

    def _ask(self, method: str, *arguments: object) -> Any:
        self._leave_parents_connections()
        if method in _FOR_CLIENTS:
            # All on one connection, whose end tells the owner that these clients are gone.
            with self._clients_lock:
                return self._ask_on(self._for_clients, method, arguments)
        return self._ask_on(self._idle, method, arguments)

    def _ask_on(self, pool: list[Connection], method: str, arguments: tuple[object, ...]) -> Any:
        limit = _QUERY_SECONDS if method in _QUERIES else _VERB_SECONDS
        limit += float(str(arguments[1])) if method == "await_change" else 0
        try:
            connection = self._take(pool)
            connection.send((method, arguments))
            began = time.monotonic()
            if not connection.poll(limit):
                raise ClusterError(f"the owner of {self.name} gave no answer in {time.monotonic() - began:.0f} s")
            result, error = connection.recv()
        except (OSError, EOFError):
            raise _GoneError(f"the cluster {self.name} has stopped") from None
        pool.append(connection)
        if error:
            raise error
        return result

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
            if not _peer_is_this_user(channel):
                raise ClusterError(f"the socket of {self.name} belongs to another user")
            if self._last_state.id:
                # Another cluster may have taken the name since.
                with Connection(os.dup(channel.fileno())) as greeting:
                    greeting.send(("expect", (self._last_state.id,)))
            return closed_in_children(channel.dup())


class _GoneError(ClusterError):
    pass
