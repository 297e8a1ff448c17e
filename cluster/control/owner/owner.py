"""The one place that changes a cluster. Its methods take and return plain data, so other processes can call them."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence

from cluster.control.owner.dead_clients import close_context
from cluster.control.owner.fault_book import NEEDS_PROXY, FaultBook
from cluster.control.owner.state_store import StateStore
from cluster.control.owner.supervisor import Slot, Supervisor
from cluster.errors import ClusterError, Code, ConfigError, RemoteError
from cluster.events import Event, FaultEvent, History, TaskEvent
from cluster.hosts.work.kind import Work
from cluster.network.plan import Destination
from cluster.topology.config import MAX_TASKS, Address, ClusterConfig, Job, Tasks
from cluster.topology.fault_kind import FaultKind, LinkFault
from cluster.topology.fields import signal_name
from cluster.topology.names import TaskName, known_task
from cluster.topology.numbering import Numbering, client_name
from cluster.topology.state import ClusterState, KillOutcome, TaskStatus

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


class Owner:
    def __init__(self, config: ClusterConfig, history: History, log_dir: str | None) -> None:
        self.store = StateStore()
        self.lock = threading.RLock()
        self._config = config
        self._history = history
        # In-process servers write no log of their own, and have no fork server to remove a folder after a crash.
        self._is_scratch = log_dir is None and not config.in_process
        self._log_dir = tempfile.mkdtemp(prefix="tfcluster-logs-") if self._is_scratch else _made_folder(log_dir)
        self.supervisor = Supervisor(config, self.store, history, self._log_dir, self._is_scratch)
        self.faults = FaultBook(self.supervisor, self.store, history, config.in_process)
        self._numbering = Numbering(config.addresses)
        # For the port of each client's server, its advertised address and its context.
        self._client_routes: dict[int, tuple[str, int]] = {}
        self._clients_lock = threading.Lock()

    def start(self, programs: Mapping[str, Work]) -> None:
        """Jobs in `programs` get their ports, and wait for a launch."""
        with self.changing():
            _logger.info("starting %s", ", ".join(self._config.addresses))
            self.supervisor.connect(programs)
            # Fixed ports first, so that none of them is picked as an unused one.
            wanted = self._config.addresses
            for name in sorted(wanted, key=lambda name: not wanted[name].port):
                self.supervisor.allot(name, self._config.jobs[name.job], wanted[name])
            self.supervisor.slots = {name: self.supervisor.slots[name] for name in wanted}
            self.supervisor.start([slot for slot in self.supervisor.slots.values() if slot.name.job not in programs])
            self.supervisor.publish()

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

    def _slot(self, task: TaskName) -> Slot:
        return self.supervisor.slots[known_task(task, self.supervisor.slots)]

    def add(self, job: str) -> TaskStatus:
        with self.changing():
            if len(self.supervisor.slots) >= MAX_TASKS:
                raise ConfigError(f"the cluster has reached the limit of {MAX_TASKS} tasks")
            name = self._numbering.next_task(job, self.store.state.clients)
            slot = self.supervisor.allot(name, self._config.jobs.get(job, Job(Tasks())), Address())
            try:
                self.revive([slot], "restarted")
            except BaseException:
                self.end([slot])
                self.supervisor.free(slot)
                self.supervisor.publish("removed")
                raise
            return slot.life.task

    def remove(self, task: TaskName) -> None:
        with self.changing():
            self.end([slot := self._slot(task)])
            try:
                self.supervisor.free(slot)
            finally:
                self.supervisor.publish("removed")
                self._history.note(TaskEvent(task=task, change="removed"))

    def restart(self, task: TaskName) -> TaskStatus:
        with self.changing():
            self.end([slot := self._slot(task)])
            self.revive([slot], "restarted")
            return slot.life.task

    def replace(self, task: TaskName) -> TaskStatus:
        with self.changing():
            self.end([old := self._slot(task)])
            if old.job.gpus.each:
                old.site.gpus_in_use.difference_update(old.gpus)
            # The new port is taken while the old one is still held, so that it really is another.
            new = self.supervisor.allot(task, old.job, Address())
            new.life, new.attempts, new.program, old.gpus = old.life, old.attempts, old.program, ()
            self.supervisor.free(old)
            self.revive([new], "replaced")
            return new.life.task

    def kill(self, task: TaskName, number: int) -> KillOutcome:
        with self.changing():
            life = self._slot(task).life
            was_alive = not life.is_over
            if number == signal.SIGKILL:
                self.supervisor.end([life])
            elif not self.supervisor.signal([life], number, _GENTLE_SIGNAL_SECONDS):
                life.last_signal = None
                detail = f"survived {signal_name(number)}, and is still running"
                self._history.note(TaskEvent(task=task, change="survived", detail=detail))
                return KillOutcome.SURVIVED
            if was_alive and not (number == signal.SIGKILL and life.task.exit_status == 0):
                return KillOutcome.KILLED
            if life.task.is_program:
                message = f"There was nothing to kill on {task}: its program {life.task.ending} before that."
                raise RemoteError(message, Code.FAILED_PRECONDITION, task)
            return KillOutcome.ALREADY_DEAD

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
