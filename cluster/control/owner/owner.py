"""The one place that changes a cluster. Its methods take and return plain data, so other processes can call them."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import msgspec

from cluster.control.owner.call_feed import CallFeed
from cluster.control.owner.dead_clients import close_context
from cluster.control.owner.fault_book import NEEDS_PROXY, FaultBook
from cluster.control.owner.link_check import check_links
from cluster.control.owner.slot import Slot
from cluster.control.owner.state_store import StateStore
from cluster.control.owner.supervisor import Supervisor
from cluster.errors import ClusterError, Code, ConfigError, RemoteError
from cluster.events import Event, FaultEvent, History, TaskEvent, Traffic
from cluster.hosts.shell import working_folder
from cluster.hosts.work.kind import Work
from cluster.network.plan import Destination
from cluster.topology.config import ClusterConfig
from cluster.topology.fault_kind import FaultKind, LinkFault
from cluster.topology.fields import signal_name
from cluster.topology.job import MAX_TASKS, Address, Job, Tasks
from cluster.topology.names import TaskName, known_task
from cluster.topology.numbering import Numbering, client_name
from cluster.topology.roles import Roles
from cluster.topology.state import ClusterState, KillOutcome, TaskStatus, Usage

if TYPE_CHECKING:
    from cluster.control.stacks import Stacks

_logger = logging.getLogger(__name__)
_GENTLE_SIGNAL_SECONDS = 2.0


def _made_folder(path: str | None) -> str | None:
    if path is None:
        return None
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the log folder {path}: {error.strerror}") from None
    return os.path.abspath(path)


class Regrouping(Protocol):
    """What a launch does when the tasks change under it. The owner's lock is held."""

    def disband(self, task: TaskName, change: str) -> None:
        """Stop the tasks that were told of this one, which is being added, removed or replaced."""

    def regroup(self, newcomers: Sequence[Slot]) -> None:
        """Start those again, and the newcomers."""

    def stop(self, slots: Sequence[Slot]) -> None:
        """End these, with the grace."""


class Owner:
    def __init__(self, config: ClusterConfig, history: History, log_dir: str | None) -> None:
        self.store = StateStore()
        self.lock = threading.RLock()
        # Other processes find the jobs' scripts by it, from folders of their own.
        self._config = msgspec.structs.replace(config, folder=os.path.join(working_folder(), config.folder))
        self._history = history
        # In-process servers write no log of their own, and have no fork server to remove a folder after a crash.
        self._is_scratch = log_dir is None and not config.in_process
        self._log_dir = tempfile.mkdtemp(prefix="tfcluster-logs-") if self._is_scratch else _made_folder(log_dir)
        self.supervisor = Supervisor(config, self.store, history, self._log_dir, self._is_scratch)
        self.faults = FaultBook(self.supervisor, self.store, history, config.in_process)
        self.calls = CallFeed(self.supervisor.fabric, history)
        self.launch: Regrouping | None = None
        self._reaches_clients = False
        self._numbering = Numbering(config.addresses)
        # For the port of each client's server, its advertised address and its context.
        self._client_routes: dict[int, tuple[str, int]] = {}
        self._clients_lock = threading.Lock()

    def start(self, programs: Mapping[str, Work], roles: Roles) -> None:
        """Jobs in `programs` get their ports, and wait for a launch."""
        with self.changing():
            _logger.info("starting %s", ", ".join(self._config.addresses))
            self.supervisor.roles, slots = roles, self.supervisor.slots
            self.supervisor.connect(programs)
            self.calls.hand_over()
            # Fixed ports first, so that none of them is picked as an unused one.
            wanted = self._config.addresses
            for name in sorted(wanted, key=lambda name: not wanted[name].port):
                self.supervisor.allot(name, self._config.jobs[name.job], wanted[name])
            for name in wanted:
                slots[name] = slots.pop(name)
            self._check_links(for_clients=not programs)
            self.supervisor.start([slot for slot in slots.values() if slot.name.job not in programs])
            self.supervisor.publish()

    def _check_links(self, for_clients: bool) -> None:
        if self.supervisor.sites.remote and not self._reaches_clients:
            check_links(self.supervisor.sites, self.supervisor.fabric, self.supervisor.slots.values(), for_clients)
            self._reaches_clients = for_clients

    def close(self) -> None:
        self.shut_down()

    def shut_down(self) -> None:
        # A launch that waits for TensorFlow to load would hold the lock for seconds.
        self.supervisor.is_abandoned = True
        self.store.publish()
        with self.lock:
            if self.store.state.stopped:
                return
            _logger.info("stopping the cluster")
            self.store.publish(stopped=True)
            try:
                self.calls.close()
                self.supervisor.close()
            finally:
                if self._is_scratch and self._log_dir:
                    shutil.rmtree(self._log_dir, ignore_errors=True)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock:
            if self.store.state.stopped:
                raise ClusterError("the cluster has been stopped")
            yield

    def state(self) -> ClusterState:
        return self.store.state

    def await_change(self, version: int, timeout: float) -> ClusterState:
        self.store.wait_for(lambda: self.store.state.version != version, timeout)
        return self.store.state

    def config(self) -> ClusterConfig:
        return self._config

    def events(self) -> list[Event]:
        return list(self._history.events)

    def type_into_debugger(self, task: TaskName, token: str, line: str) -> bool:
        slot = self.supervisor.slots.get(task)
        return bool(slot and slot.site.host.type_into_debugger(slot.life.task.life, token, line))

    def stacks(self, tasks: Sequence[TaskName]) -> Stacks:
        from cluster.control.owner.watching import stacks_of

        return stacks_of([self._slot(task).life for task in tasks])

    def usage(self, seconds: float) -> dict[TaskName, Usage]:
        from cluster.control.owner.watching import measure

        lives = [slot.life for slot in list(self.supervisor.slots.values())]
        peers = [life.task.name for life in lives if self.supervisor.roles.works_in_step(life.task.name.job)]
        return measure(lives, peers if self.launch else [], seconds)

    def traffic(self) -> dict[tuple[str, str], Traffic]:
        if not self.supervisor.fabric.is_proxied:
            raise ConfigError("traffic is counted by the proxy, so start the cluster with network='proxied'")
        return self.supervisor.fabric.traffic()

    def _slot(self, task: TaskName) -> Slot:
        return self.supervisor.slots[known_task(task, self.supervisor.slots)]

    def add(self, job: str) -> TaskStatus:
        with self.changing():
            self._check_room(1)
            slot = self._allot(self._numbering.next_task(job, self.store.state.clients))
            try:
                if self.launch:
                    self.launch.disband(slot.name, "added")
                self._revive_with_group(slot, "restarted")
            except BaseException:
                self.end([slot])
                self.supervisor.free(slot)
                self.supervisor.publish("removed")
                raise
            return slot.life.task

    def enlist(self, tasks: Sequence[TaskName]) -> None:
        """Make sure that these tasks have slots, without starting them."""
        self._check_room(len(missing := [task for task in tasks if task not in self.supervisor.slots]))
        self._numbering.take(missing)
        for task in missing:
            self._allot(task)

    def _check_room(self, more: int) -> None:
        if len(self.supervisor.slots) + more > MAX_TASKS:
            raise ConfigError(f"the cluster has reached the limit of {MAX_TASKS} tasks")

    def _allot(self, task: TaskName) -> Slot:
        return self.supervisor.allot(task, self._config.jobs.get(task.job, Job(Tasks())), Address())

    def remove(self, task: TaskName) -> None:
        with self.changing():
            slot = self._slot(task)
            if self.launch:
                self.launch.disband(task, "removed")
            self._stop([slot])
            try:
                self.supervisor.free(slot)
            finally:
                self.supervisor.publish("removed")
                self._history.note(TaskEvent(task=task, change="removed"))
            if self.launch:
                self.launch.regroup([])

    def restart(self, task: TaskName) -> TaskStatus:
        with self.changing():
            self._stop([slot := self._slot(task)])
            self.revive([slot], "restarted")
            return slot.life.task

    def replace(self, task: TaskName) -> TaskStatus:
        with self.changing():
            old = self._slot(task)
            if self.launch:
                self.launch.disband(task, "replaced")
            self._stop([old])
            # The new port is taken while the old one is still held, so that it really is another.
            new = self.supervisor.allot(task, old.job, Address())
            new.life, new.lives, new.next_attempt = old.life, old.lives, old.next_attempt
            self.supervisor.free(old)
            self._revive_with_group(new, "replaced")
            return new.life.task

    def _stop(self, slots: Sequence[Slot]) -> None:
        (self.launch.stop if self.launch else self.end)(slots)

    def _revive_with_group(self, slot: Slot, fate: str) -> None:
        if self.launch:
            self.launch.regroup([slot])
        else:
            self.revive([slot], fate)

    def kill(self, tasks: Sequence[TaskName], number: int) -> KillOutcome:
        with self.changing():
            lives = [self._slot(task).life for task in tasks]
            alive = [life for life in lives if not life.is_over]
            for life in alive:
                # Afterwards it could not be told whether this is a failure of the program.
                self.supervisor.look_for_serving(life)
                life.was_terminated |= number == signal.SIGTERM
            if number == signal.SIGKILL:
                self.supervisor.end(alive)
            elif not self.supervisor.signal(alive, number, _GENTLE_SIGNAL_SECONDS):
                for life in [life for life in alive if not life.is_over]:
                    life.last_signal = None
                    detail = f"survived {signal_name(number)}, and is still running"
                    self._history.note(TaskEvent(task=life.task.name, change="survived", detail=detail))
                return KillOutcome.SURVIVED
            if any(number != signal.SIGKILL or life.task.exit_status != 0 for life in alive):
                return KillOutcome.KILLED
            if program := next((life.task for life in lives if life.task.is_program), None):
                message = f"There was nothing to kill on {program.name}: its program {program.ending} before that."
                raise RemoteError(message, Code.FAILED_PRECONDITION, program.name)
            return KillOutcome.ALREADY_DEAD

    def preempt(self, tasks: Sequence[TaskName]) -> None:
        with self.changing():
            slots = [slot for slot in map(self._slot, tasks) if not slot.life.is_over]
            if not slots:
                message = f"There was nothing to preempt on {', '.join(tasks)}: it had ended before that."
                raise RemoteError(message, Code.FAILED_PRECONDITION, tasks[0])
            for slot in slots:
                self.supervisor.look_for_serving(slot.life)
            self._stop(slots)
            for life in (slot.life for slot in slots):
                # Even one that saved and left with status 0 has not done its work.
                life.was_evicted, life.finished_at, life.failed_at = True, None, life.failed_at or time.monotonic()

    def end(self, slots: Sequence[Slot]) -> None:
        self.supervisor.end([slot.life for slot in slots])

    def revive(self, slots: Sequence[Slot], fate: str) -> None:
        self.supervisor.start(slots)
        try:
            for slot in slots:
                self.faults.rearm(slot.name)
        finally:
            self.supervisor.publish(fate)

    def inject(self, fault_id: int, fault: FaultKind) -> None:
        with self.changing():
            self.faults.inject(fault_id, fault)

    def undo(self, fault_ids: Sequence[int]) -> None:
        # One that cannot be undone does not keep the others in force.
        with self.lock, contextlib.ExitStack() as each:
            for fault_id in reversed(fault_ids) if not self.store.state.stopped else ():
                each.callback(self.faults.undo, fault_id)

    def resume(self, task: TaskName) -> None:
        with self.changing():
            self.faults.hold(self._slot(task).name, paused=False)

    def reset(self, link: LinkFault) -> None:
        with self.changing():
            if not self.supervisor.fabric.is_proxied:
                raise ConfigError(NEEDS_PROXY)
            self.supervisor.fabric.reset(link)
            for active in (True, False):
                description = f"reset_connections {link.link}"
                self._history.note(FaultEvent(fault_id=0, description=description, tasks=link.tasks, active=active))

    def admit_client(self, name: TaskName | None) -> TaskName:
        with self.changing():
            self._check_links(for_clients=True)
            state = self.store.state
            name = client_name(name, state.tasks, state.clients)
            self.store.publish(clients=(*state.clients, name))
            return name

    def route_client(self, name: TaskName, port: int, context_id: int) -> str:
        fabric, home = self.supervisor.fabric, self.supervisor.sites.home
        with self._clients_lock:
            address = self._client_routes[port][0] if port in self._client_routes else fabric.advertise(home, port)
            self._client_routes[port] = (address, context_id)
            fabric.route({address: (home, Destination(name, port, context_id=context_id))})
            return address

    def forget_context(self, context_id: int) -> None:
        """Free all that is held for a client whose process has ended. Returns when every task has done so."""
        _logger.info("freeing the state of a client whose process has ended")
        with self._clients_lock, contextlib.suppress(ClusterError):
            for port in [port for port, (_, known) in self._client_routes.items() if known == context_id]:
                if not self.store.state.stopped:
                    self.supervisor.fabric.withdraw(self._client_routes.pop(port)[0])
        close_context(self.store, context_id)

    def dismiss_client(self, name: TaskName) -> None:
        with self.lock:
            clients = list(self.store.state.clients)
            if name in clients:
                clients.remove(name)
                self.store.publish(clients=tuple(clients))
