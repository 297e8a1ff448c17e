"""Lets other processes of the same user call a cluster's owner, over a Unix socket."""

from __future__ import annotations

import contextlib
import itertools
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

from cluster import rpc
from cluster.control.interface import Requests
from cluster.control.named import registry
from cluster.errors import ClusterError, ConfigError
from cluster.forks import closed_in_children
from cluster.topology.names import TaskName

if TYPE_CHECKING:
    from cluster.control.owner.owner import Owner

ANY_NAME = ""


class Holder(NamedTuple):
    """What the owner's `Cluster` does itself, since its clients and its launch are part of it."""

    stop: Callable[[], None]
    serve_guest: Callable[[Connection], None]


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

    def serve(self, owner: Owner, holder: Holder) -> None:
        threading.Thread(target=self._accept, args=(owner, holder), name="tfcluster-control", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._record.close()
        with contextlib.suppress(ClusterError, OSError):
            registry.running()

    def _accept(self, owner: Owner, holder: Holder) -> None:
        while not self._is_closed:
            try:
                self._stay_in_place()
                self._record.listener.settimeout(registry.CHECK_SECONDS)
                with self._record.listener.accept()[0] as accepted:
                    if registry.peer_is_this_user(accepted):
                        accepted.settimeout(None)
                        arguments = (closed_in_children(Connection(accepted.detach())), owner, holder)
                        threading.Thread(target=_answer, args=arguments, daemon=True).start()
            except TimeoutError:
                pass
            except ClusterError, OSError:
                # Out of descriptors or of space, which may pass.
                time.sleep(registry.CHECK_SECONDS)

    def _stay_in_place(self) -> None:
        """A cluster whose record is gone could never be stopped. If its name was taken meanwhile, it gets a number."""
        with self._lock:
            if not (self._is_closed or self._record.is_in_place()):
                self._record.close()
                self._record = _claim_first(_numbered(self.name, self.name[:56]), self._record.runtime) or self._record


def _answer(connection: Connection, owner: Owner, holder: Holder) -> None:
    admitted: list[TaskName] = []
    contexts: list[int] = []
    with connection, contextlib.suppress(OSError, EOFError):
        while True:
            request: rpc.Request = connection.recv()
            # The first four say what the connection is for, and get no answer.
            match request.method:
                case "expect":
                    if request.arguments[0] != owner.state().id:
                        return
                case "shut_down":
                    holder.stop()
                    return
                case "launch":
                    holder.serve_guest(connection)
                    return
                case "watch":
                    _ring_at_changes(connection, owner)
                case "lease":
                    contexts += request.arguments
                case _:
                    answer = rpc.perform(request, Requests, rpc.on(owner))
                    if request.method == "admit_client" and not answer.error:
                        admitted.append(answer.result)
                    elif request.method == "dismiss_client" and request.arguments[0] in admitted:
                        admitted.remove(request.arguments[0])
                    connection.send(answer)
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
