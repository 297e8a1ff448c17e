"""Keeps one eager context in step with a cluster.

A context leaks its server and threads, so each is given a ServerDef once, then only updated, and is reused.
"""

import itertools
import logging
import os
import threading
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from cluster import protos
from cluster.client.transport.courier import Courier, new_op_ids
from cluster.client.transport.stranded import StrandedTensors
from cluster.client.transport.update_gate import UpdateGate
from cluster.client.transport.view import ClusterView
from cluster.errors import Code, RemoteError, StartError
from cluster.native import addresses
from cluster.native.context import Context
from cluster.native.library import NativeError
from cluster.native.settings import configure_this_process
from cluster.network.keeper import PortKeeper
from cluster.network.sockets import disown_calls_to
from cluster.topology import definitions
from cluster.topology.job import LOOPBACK, MAX_TASKS
from cluster.topology.names import TaskName
from cluster.topology.state import ClusterState, State

_logger = logging.getLogger(__name__)
_RETRY_SECONDS = 5.0
# Every task makes a pool for each client, on which the nodes of its functions run.
_MIN_FUNCTION_THREADS = 8
_aliases = itertools.count()


class Settings(NamedTuple):
    """What an update cannot change, so only a context with the same settings can be reused."""

    name: TaskName
    explicit_placement: bool = False
    device_filters: tuple[tuple[str, tuple[str, ...]], ...] = ()


class _Member(NamedTuple):
    life: int
    advertised: str
    address: str


class Connection:
    def __init__(self, settings: Settings, context: Context, config: protos.Proto) -> None:
        self.settings = settings
        self.context = context
        self.joined: Mapping[TaskName, _Member] = {}
        self.incarnations: dict[str, int] = {}
        self.server_def: protos.Proto = None
        self.view: ClusterView | None = None
        self.gate = UpdateGate()
        self.stranded = StrandedTensors()
        self._op_ids = new_op_ids()
        self._config = config
        self._keeper = PortKeeper()
        self._address = ""
        self._scope: Collection[TaskName] | None = None
        self._is_current = False
        self._lock = threading.Lock()
        self.couriers: dict[int, Courier] = {}
        self._couriers_lock = threading.Lock()

    def open(self, view: ClusterView, scope: Collection[TaskName] | None) -> None:
        """`scope` narrows the tasks that the context is told about."""
        self.view, self._scope = view, scope
        _open.add(self)
        self._keeper.open(exposed=view.state().is_exposed)
        address = view.route_client(self.settings.name, self._keeper.port, self.context.id)
        self._is_current &= address == self._address
        self._address = address

    def close(self) -> None:
        """The server cannot stop, but serves nobody until the connection is opened again."""
        _open.discard(self)
        self._keeper.shut()
        if self.view:
            self.view.dismiss_client(self.settings.name)

    def leave(self) -> None:
        """Have the tasks drop all that they hold for this context. Runs on a worker thread."""
        self._scope = ()
        self.follow()

    def is_free_for(self, view: ClusterView) -> bool:
        # Leaving a cluster means calling its tasks, which a fault in that other cluster could block.
        return not self.joined or self.view is None or self.view is view or self.view.state().stopped

    def knows(self, task: TaskName) -> bool:
        return self._scope is None or task in self._scope

    def has_joined(self, state: ClusterState, task: TaskName) -> bool:
        return task in self.joined and self.joined[task].life == state.tasks[task].life

    def address_of(self, task: TaskName) -> str:
        """Of a task that has joined, or of the client's own server."""
        return self.joined[task].address if task in self.joined else self._address

    def courier(self, task: TaskName, life: int) -> Courier | None:
        """None if that life has not joined, or this build of TensorFlow has no couriers."""
        if not addresses.are_available():
            return None
        with self._couriers_lock:
            if not (member := self.joined.get(task)) or member.life != life:
                return None
            if member.life not in self.couriers:
                view = self.view
                assert view
                self.couriers[member.life] = Courier(
                    self.context,
                    task,
                    member.life,
                    member.address,
                    is_alive=lambda: view.state().is_alive(task, member.life),
                    op_ids=self._op_ids,
                )
            return None if self.couriers[member.life].is_spent else self.couriers[member.life]

    def blocker(self, state: ClusterState) -> str | None:
        """Why the context cannot be updated now. An update that misses a live task would wipe that task."""
        for name, member in self.joined.items():
            # A successor on the same port counts too, since the update tells it to drop its predecessor's context.
            task = state.tasks.get(name)
            is_called = task and task.state is not State.DEAD and task.address == member.advertised
            if is_called and (obstacle := state.update_obstacle(self.settings.name, name)):
                return obstacle
        return None

    def _newcomers(self, state: ClusterState) -> list[TaskName]:
        return [
            name
            for name, task in state.tasks.items()
            if task.state is State.RUNNING
            and not task.is_program
            and self.knows(name)
            and not self.has_joined(state, name)
            and not state.update_obstacle(self.settings.name, name)
        ]

    def is_behind(self, state: ClusterState) -> bool:
        # A dead task alone is no reason: calls to it fail at once, and each update leaks four threads.
        gone = any(task not in state.tasks or not self.knows(task) for task in self.joined)
        return not state.stopped and (gone or not self._is_current or bool(self._newcomers(state)))

    def follow(self) -> None:
        """Catch up with the cluster, unless something blocks that. Runs on a worker thread."""
        assert self.view
        with self._lock:
            give_up = time.monotonic() + _RETRY_SECONDS
            while self.is_behind(state := self.view.state()) and not self.blocker(state):
                try:
                    with self.gate.updating():
                        # The cluster may have changed again while calls were finishing.
                        if not self.blocker(state := self.view.state()):
                            self._update(self.view, state)
                except NativeError as error:
                    _logger.debug("the update of %s failed: %s", self.settings.name, error)
                    # Most likely a task has just died, and the next state will say so.
                    if time.monotonic() > give_up:
                        message = f"{self.settings.name} could not join the cluster.\n{error}"
                        raise RemoteError(message, Code.UNAVAILABLE) from None
                    self.view.await_change(state.version, 0.1)

    def _update(self, view: ClusterView, state: ClusterState) -> None:
        members = {t: m for t, m in self.joined.items() if state.is_alive(t, m.life) and self.knows(t)}
        for task in members:
            # A connection that was just reset fails one call, and that must not be the update's own.
            if not self.context.is_alive(task.path):
                raise NativeError(Code.UNAVAILABLE, f"{task} does not answer")
        for task in self._newcomers(state):
            new = state.tasks[task]
            members[task] = _Member(new.life, new.address, _fresh_spelling(new.address, state))
        dialled = {task: member.address for task, member in members.items()} | {self.settings.name: self._address}
        server_def = definitions.server_def(dialled, self.settings.name, self._config)
        server_def.port = self._keeper.port
        self._is_current = False
        _logger.info("%s joins %s", self.settings.name, ", ".join(members) or "no task")
        if self.context.id:
            self.context.update_server_def(server_def.SerializeToString())
        else:
            _add_device_filters(server_def, self.settings)
            self.context.set_server_def(server_def.SerializeToString())
            self._prove_guard()
            view.route_client(self.settings.name, self._keeper.port, self.context.id)
        self.incarnations = self.context.devices()
        with self._couriers_lock:
            self.joined, self.server_def, self._is_current = members, server_def, True
            ended = [self.couriers.pop(life) for life in self.couriers.keys() - {m.life for m in members.values()}]
        for courier in ended:
            courier.close()

    def _prove_guard(self) -> None:
        try:
            self._keeper.prove()
        except StartError:
            self._keeper.cut_off_server()
            raise


def _fresh_spelling(address: str, state: ClusterState) -> str:
    """Another name for a loopback address.

    gRPC shares connections by address, so a task restarted on its port would inherit its predecessor's backoff.
    """
    host, _, port = address.rpartition(":")
    if host != LOOPBACK or not state.is_direct:
        return address
    number = next(_aliases) % (250 * 250)
    return f"127.0.{number // 250}.{number % 250 + 1}:{port}"


def _add_device_filters(server_def: protos.Proto, settings: Settings) -> None:
    jobs: dict[str, protos.Proto] = {}
    # Whole jobs come first, so that a task's own entry wins.
    for who, filters in sorted(settings.device_filters, key=lambda entry: ":" in entry[0]):
        job, _, index = who.partition(":")
        if job not in jobs:
            jobs[job] = server_def.cluster_device_filters.jobs.add(name=job)
        # Updates ignore filters, so tasks that a job may gain later get theirs now.
        for number in [int(index)] if index else range(MAX_TASKS):
            jobs[job].tasks[number].device_filters[:] = filters


def _leave_parents_connections() -> None:
    if dialled := {member.address for connection in _open for member in connection.joined.values()}:
        disown_calls_to(dialled)
    _open.clear()


_open: set[Connection] = set()
_idle: list[Connection] = []
_idle_lock = threading.Lock()
os.register_at_fork(after_in_child=_leave_parents_connections)


def _new_connection(settings: Settings) -> Connection:
    configure_this_process()
    config = definitions.session_config(inter_op_threads=max(_MIN_FUNCTION_THREADS, len(os.sched_getaffinity(0))))
    config.experimental.disable_eager_executor_streaming_enqueue = True
    config.experimental.collective_group_leader = settings.name.path
    return Connection(settings, Context.create(config.SerializeToString(), settings.explicit_placement), config)


def acquire(settings: Settings, view: ClusterView) -> Connection:
    with _idle_lock:
        for connection in _idle:
            if connection.settings == settings and connection.is_free_for(view):
                _idle.remove(connection)
                return connection
    return _new_connection(settings)


def release(connection: Connection) -> None:
    connection.close()
    with _idle_lock:
        _idle.append(connection)
