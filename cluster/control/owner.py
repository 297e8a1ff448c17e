"""The one place that changes a cluster. Its methods take and return plain data, so other processes can call them."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence

from cluster.control.board import Board
from cluster.control.fault_book import NEEDS_PROXY, FaultBook
from cluster.control.supervisor import Launch, Slot, Supervisor
from cluster.errors import ClusterError, ConfigError
from cluster.events import Event, FaultEvent, History, TaskEvent
from cluster.network.plan import Route
from cluster.topology.config import MAX_TASKS, Address, ClusterConfig, Job, Tasks, check_job_to_add
from cluster.topology.faults import AnyFault, LinkFault
from cluster.topology.names import TaskName, known_task
from cluster.topology.state import ClusterState, Task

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
        self.board = Board()
        self.lock = threading.RLock()
        self._config = config
        self._history = history
        # In-process servers write no log of their own, and have no fork server to remove a folder after a crash.
        self._is_scratch = log_dir is None and not config.in_process
        self._log_dir = tempfile.mkdtemp(prefix="tfcluster-logs-") if self._is_scratch else _made_folder(log_dir)
        self.supervisor = Supervisor(config, self.board, history, self._log_dir, self._is_scratch)
        self.faults = FaultBook(self.supervisor, self.board, history, config.in_process)
        self._next_index = {name: max(job.tasks) + 1 for name, job in config.jobs.items()}
        self._client_addresses: dict[int, str] = {}
        self._clients_lock = threading.Lock()

    def start(self, programs: Mapping[str, Launch]) -> None:
        """Jobs in `programs` get their ports, and wait for a launch."""
        with self.changing():
            self.supervisor.connect(programs)
            # Fixed ports first, so that none of them is picked as an unused one.
            wanted = self._config.addresses
            for name in sorted(wanted, key=lambda name: not wanted[name].port):
                self.supervisor.allot(name, self._config.jobs[name.job], wanted[name])
            self.supervisor.slots = {name: self.supervisor.slots[name] for name in wanted}
            self.supervisor.start([slot for slot in self.supervisor.slots.values() if slot.name.job not in programs])
            self.supervisor.publish()

    def stop(self) -> None:
        with self.lock:
            if self.board.state.stopped:
                return
            self.board.publish(stopped=True)
            try:
                self.supervisor.close()
            finally:
                if self._is_scratch and self._log_dir:
                    shutil.rmtree(self._log_dir, ignore_errors=True)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock:
            if self.board.state.stopped:
                raise ClusterError("the cluster has been stopped")
            yield

    def state(self) -> ClusterState:
        return self.board.state

    def await_change(self, version: int, timeout: float) -> ClusterState:
        self.board.wait_for(lambda: self.board.state.version != version, timeout)
        return self.board.state

    def config(self) -> ClusterConfig:
        return self._config

    def events(self) -> list[Event]:
        return list(self._history.events)

    def _slot(self, task: TaskName) -> Slot:
        return self.supervisor.slots[known_task(task, self.supervisor.slots)]

    def add(self, job: str) -> Task:
        with self.changing():
            check_job_to_add(job, self._next_index)
            if len(self.supervisor.slots) >= MAX_TASKS:
                raise ConfigError(f"the cluster has reached the limit of {MAX_TASKS} tasks")
            names = (TaskName.of(job, index) for index in itertools.count(self._next_index.get(job, 0)))
            name = next(name for name in names if name not in self.board.state.clients)
            self._next_index[job] = name.number + 1
            slot = self.supervisor.allot(name, self._config.jobs.get(job, Job(Tasks())), Address())
            try:
                self.revive([slot], "restarted")
            except BaseException:
                self.supervisor.free(slot)
                raise
            return slot.life.task

    def remove(self, task: TaskName) -> None:
        with self.changing():
            self.end([slot := self._slot(task)])
            self.supervisor.free(slot)
            self.supervisor.publish({slot.life.task.life: "removed"})
            self._history.record(TaskEvent(task=task, change="removed"))

    def restart(self, task: TaskName) -> Task:
        with self.changing():
            self.end([slot := self._slot(task)])
            self.revive([slot], "restarted")
            return slot.life.task

    def replace(self, task: TaskName) -> Task:
        with self.changing():
            self.end([old := self._slot(task)])
            if old.job.gpus.each:
                old.site.gpus_in_use.difference_update(old.gpus)
            # The new port is taken while the old one is still held, so that it really is another.
            new = self.supervisor.allot(task, old.job, Address())
            new.life, new.attempts, new.launch, old.gpus = old.life, old.attempts, old.launch, ()
            self.supervisor.free(old)
            self.revive([new], "replaced")
            return new.life.task

    def kill(self, task: TaskName, number: int) -> None:
        with self.changing():
            slot = self._slot(task)
            if number == signal.SIGKILL:
                self.end([slot])
            else:
                self.supervisor.signal([slot.life], number, _GENTLE_SIGNAL_SECONDS)
                self.faults.forget_pauses(slot)

    def end(self, slots: Sequence[Slot]) -> None:
        self.supervisor.end([slot.life for slot in slots])
        for slot in slots:
            self.faults.forget_pauses(slot)

    def revive(self, slots: Sequence[Slot], how: str) -> None:
        earlier = {slot.life.task.life: how for slot in slots}
        self.supervisor.start(slots)
        for slot in slots:
            self.faults.arm(slot)
        self.supervisor.publish(earlier)

    def inject(self, fault: AnyFault) -> int:
        with self.changing():
            return self.faults.inject(fault)

    def undo(self, fault_ids: Sequence[int]) -> None:
        with self.lock:
            for fault_id in fault_ids if not self.board.state.stopped else ():
                self.faults.undo(fault_id)

    def resume(self, task: TaskName) -> None:
        with self.changing():
            self.faults.forget_pauses(slot := self._slot(task))
            self.faults.hold(slot, paused=False)

    def reset(self, link: LinkFault) -> None:
        with self.changing():
            if not self.supervisor.fabric.is_proxied:
                raise ConfigError(NEEDS_PROXY)
            self.supervisor.fabric.reset(link)
            for active in (True, False):
                description = f"reset_connections {link.link}"
                self._history.record(FaultEvent(fault_id=0, description=description, tasks=link.tasks, active=active))

    def admit_client(self, name: TaskName | None) -> TaskName:
        with self.changing():
            state = self.board.state
            if name in state.tasks:
                raise ConfigError(f"a client cannot be {name}: the cluster has a task of that name")
            names = (TaskName.of("client", index) for index in itertools.count())
            name = name or next(free for free in names if free not in state.tasks and free not in state.clients)
            self.board.publish(clients=(*state.clients, name))
            return name

    def route_client(self, name: TaskName, port: int, context_id: int) -> str:
        fabric, home = self.supervisor.fabric, self.supervisor.sites.home
        with self._clients_lock:
            if port not in self._client_addresses:
                self._client_addresses[port] = fabric.advertise(home, port)
            fabric.route({self._client_addresses[port]: (home, Route(name, port, context_id=context_id))})
            return self._client_addresses[port]

    def dismiss_client(self, name: TaskName) -> None:
        with self.lock:
            clients = list(self.board.state.clients)
            if name in clients:
                clients.remove(name)
                self.board.publish(clients=tuple(clients))
