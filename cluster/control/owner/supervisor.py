"""Starts and ends the lives of tasks, and notices what happens to them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cluster.control import logs
from cluster.control.owner.fabric import Fabric
from cluster.control.owner.sites import Site, Sites
from cluster.control.owner.state_store import StateStore
from cluster.errors import ClusterError, StartError
from cluster.events import History, TaskEvent
from cluster.hosts.host import START_SECONDS, Notice, TaskSpec, describe_exit
from cluster.hosts.work.kind import Work
from cluster.hosts.work.server import Server
from cluster.network.plan import Destination
from cluster.topology import definitions
from cluster.topology.config import LOOPBACK, Address, ClusterConfig, Job
from cluster.topology.names import TaskName
from cluster.topology.state import STOPPED_WITH_CLUSTER, State, TaskStatus

_REAP_SECONDS = 30.0
_LOG_TAIL_LINES = 12


def _variables(job: Job, work: Work) -> dict[str, str]:
    return {**job.env, **work.environment}


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"


@dataclass(eq=False)
class Life:
    """A task as users see it, with what only the owner needs to know."""

    task: TaskStatus
    site: Site
    is_over: bool = False
    last_signal: int | None = None
    is_serving: bool = False
    failed_at: float | None = None
    traceback: str = ""
    returned: bytes | None = None
    own_logs: tuple[str, ...] = ()

    @property
    def was_asked_to_end(self) -> bool:
        return self.last_signal is not None

    def update(self, **changes: Any) -> None:
        self.task = dataclasses.replace(self.task, **changes)


@dataclass(eq=False)
class Slot:
    """What a task keeps from one life to the next. Without a `program`, its next life is a plain server."""

    name: TaskName
    job: Job
    site: Site
    port: int
    address: str
    gpus: tuple[str, ...]
    life: Life = field(init=False)
    attempts: int = 0
    program: Work | None = None


class Supervisor:
    def __init__(
        self, config: ClusterConfig, store: StateStore, history: History, log_folder: str | None, scratch: bool
    ) -> None:
        self.slots: dict[TaskName, Slot] = {}
        self.sites = Sites(config, self._on_notice, log_folder if scratch else None)
        self.fabric = Fabric(config, self.sites)
        self._config = config
        self._store = store
        self._history = history
        self._log_folder = log_folder
        self._lives: dict[int, Life] = {}
        self._is_scratch = scratch
        self._is_closing = False
        self.is_abandoned = False
        # Called with the name of a task that is no longer paused, whoever resumed or killed it.
        self.on_unpaused: Callable[[TaskName], None] = lambda _: None

    def connect(self, programs: Mapping[str, Work]) -> None:
        self.sites.connect()
        for site in self.sites.remote or [self.sites.home]:
            for name, job in self._config.jobs.items():
                work = programs.get(name) or Server()
                site.host.prepare(work.preload, _variables(job, work))
        self.fabric.open()
        self._store.publish(is_direct=not self.fabric.is_proxied, is_exposed=self.fabric.is_exposed)

    def allot(self, name: TaskName, job: Job, wanted: Address) -> Slot:
        site = self.sites.choose(job, wanted)
        with self._naming(name, ()):
            slot = Slot(name, job, site, *self.fabric.reserve(site, wanted), site.take_gpus(job))
        slot.life = Life(TaskStatus(name, slot.address, secrets.randbits(63), host=site.name), site, is_over=True)
        self.slots[name] = slot
        return slot

    def free(self, slot: Slot) -> None:
        if self.slots.get(slot.name) is slot:
            del self.slots[slot.name]
        if slot.job.gpus.each:
            slot.site.gpus_in_use.difference_update(slot.gpus)
        self.fabric.withdraw(slot.address)
        slot.site.host.release(slot.port)

    def publish(self, fate: str = "") -> None:
        """Show each slot's life. `fate` is what became of the lives that this takes out of the state."""
        with self._store.changed:
            tasks = {name: slot.life.task for name, slot in self.slots.items()}
            state, lives = self._store.state, {task.life for task in tasks.values()}
            # Without its logs, whose list would make the state grow with the square of the restarts.
            gone = {
                task.life: dataclasses.replace(task, fate=fate, log_files=())
                for task in state.tasks.values()
                if task.life not in lives
            }
            self._store.publish(
                tasks=tasks,
                superseded={**state.superseded, **gone},
                removed=(state.removed | state.tasks.keys()) - tasks.keys(),
            )

    def start(self, slots: Sequence[Slot]) -> None:
        """Give each slot a new life. If one cannot start, none is left running."""
        lives = [self._new_life(slot) for slot in slots]
        pairs = list(zip(slots, lives, strict=True))
        started: list[Life] = []
        try:
            self.fabric.route(
                {
                    s.address: (s.site, Destination(s.name, s.port, life.task.life, patient=bool(s.program)))
                    for s, life in pairs
                }
            )
            addresses = {name: slot.address for name, slot in self.slots.items()}
            for slot, life in pairs:
                with self._naming(slot.name, life.own_logs):
                    slot.site.host.start(self._spec(slot, life, addresses))
                started.append(life)
            for slot, life in pairs:
                with self._naming(slot.name, life.own_logs):
                    self._await_start(life)
        except BaseException:
            for life in started:
                life.last_signal = signal.SIGKILL
                life.site.host.signal(life.task.life, signal.SIGKILL)
            self._store.wait_for(lambda: all(life.is_over or not life.task.pid for life in started), _REAP_SECONDS)
            raise
        with self._store.changed:
            for slot, life in pairs:
                slot.life = life
                if not life.is_over and life.task.state is State.DEAD:
                    life.update(state=State.RUNNING)

    def _new_life(self, slot: Slot) -> Life:
        slot.attempts += 1
        stem = f"{self._log_folder}/{slot.name.job}-{slot.name.number}.{slot.attempts}"
        suffixes = (logs.STDOUT_SUFFIX, ".log") if slot.program else (".log",)
        own_logs = tuple(stem + suffix for suffix in suffixes) if self._log_folder else ()
        with self._naming(slot.name, ()):
            self._create_logs(own_logs)
        task = TaskStatus(
            slot.name,
            slot.address,
            secrets.randbits(63),
            host=slot.site.name,
            is_program=bool(slot.program),
            ending="",
            log_files=slot.life.task.log_files + own_logs,
        )
        life = self._lives[task.life] = Life(task, slot.site, own_logs=own_logs)
        return life

    def _create_logs(self, paths: Sequence[str]) -> None:
        for path in paths:
            # It may have been removed since, and in the shared temporary folder someone else may then have made it.
            os.makedirs(folder := os.path.dirname(path), 0o700 if self._is_scratch else 0o777, exist_ok=True)
            if self._is_scratch and os.lstat(folder).st_uid != os.geteuid():
                raise StartError(f"its log folder {folder} belongs to another user")
            open(path, "wb").close()

    def _await_start(self, life: Life) -> None:
        if not life.task.is_program:
            life.site.host.await_ready(life.task.life)
        if not self._store.wait_for(lambda: life.task.pid or life.is_over or self.is_abandoned, START_SECONDS):
            raise StartError(f"it was not running after {START_SECONDS:g} s")
        if not life.task.pid:
            raise StartError(f"it {life.task.ending or STOPPED_WITH_CLUSTER}")

    @contextlib.contextmanager
    def _naming(self, name: TaskName, log_files: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except (StartError, OSError) as error:
            log = logs.tail(log_files, _LOG_TAIL_LINES)
            raise StartError(f"{name} could not start: {error}" + (f"\nIts log ends:\n{log}" if log else "")) from None

    def _spec(self, slot: Slot, life: Life, addresses: definitions.Addresses) -> TaskSpec:
        # A server listens on the port of its own entry, which behind a proxy may not be the advertised one.
        own = (
            addresses if slot.address.endswith(f":{slot.port}") else {**addresses, slot.name: f"{LOOPBACK}:{slot.port}"}
        )
        work = slot.program or Server(self._server_def(slot, own), f"{slot.name} at {slot.address}")
        log_files = life.own_logs or (os.devnull,)
        return TaskSpec(
            name=slot.name,
            life=life.task.life,
            port=slot.port,
            work=work,
            job_env=_variables(slot.job, work),
            tf_config=definitions.tf_config(own, slot.name) if work.is_program else None,
            threads=slot.job.threads,
            gpus=slot.gpus,
            directory=_working_folder(),
            stdout=log_files[0],
            stderr=log_files[-1],
        )

    def _server_def(self, slot: Slot, addresses: definitions.Addresses) -> bytes:
        config = definitions.session_config(slot.job.threads, len(slot.gpus))
        if self._config.in_process and slot.gpus:
            config.gpu_options.visible_device_list = ",".join(slot.gpus)
        return bytes(definitions.server_def(addresses, slot.name, config).SerializeToString())

    def signal(self, lives: Sequence[Life], number: int, patience: float = _REAP_SECONDS) -> bool:
        """Send a signal that should end them, and wait. Returns whether all did end."""
        for life in lives:
            if not life.is_over:
                life.last_signal = number
                life.site.host.signal(life.task.life, number)
                if life.task.state is State.PAUSED and number != signal.SIGKILL:
                    life.site.host.signal(life.task.life, signal.SIGCONT)
        return self._store.wait_for(lambda: all(life.is_over for life in lives), patience)

    def end(self, lives: Sequence[Life]) -> None:
        # A successor would silently share its port with a server that is still there.
        if not self.signal(lives, signal.SIGKILL):
            survivor = next(life.task for life in lives if not life.is_over)
            raise ClusterError(f"{survivor.name} (pid {survivor.pid}) is still there {_REAP_SECONDS:g} s after SIGKILL")

    def close(self) -> None:
        self._is_closing = True
        self.fabric.close()
        self.sites.close()

    def _on_notice(self, notice: Notice) -> None:
        if not (life := self._lives.get(notice.life)):
            return
        with self._store.changed:
            match notice.kind:
                case "spawned":
                    life.update(pid=notice.value)
                    self._record(life.task, "started", f"pid {notice.value} at {life.task.address}")
                case "paused":
                    life.update(state=State.PAUSED, paused_at=time.monotonic())
                    self._record(life.task, notice.kind)
                case "resumed":
                    life.update(state=State.RUNNING)
                    self._record(life.task, notice.kind)
                case "serving":
                    life.is_serving = True
                case "failing":
                    life.failed_at, life.traceback = time.monotonic(), notice.value
                case "returned":
                    life.returned = notice.value
                case "exited":
                    self._on_end(life, notice.value, describe_exit(notice.value))
                case "lost":
                    self._on_end(life, None, notice.value)
            task, tasks = life.task, self._store.state.tasks
            is_shown = task.name in tasks and tasks[task.name].life == task.life
            self._store.publish(tasks={**tasks, task.name: task} if is_shown else tasks)
            if is_shown and (life.is_over or notice.kind == "resumed") and not self._is_closing:
                self.on_unpaused(task.name)

    def _on_end(self, life: Life, status: int | None, ending: str) -> None:
        del self._lives[life.task.life]
        life.is_over = True
        life.update(state=State.DEAD, exit_status=status, ending=STOPPED_WITH_CLUSTER if self._is_closing else ending)
        if self._is_closing:
            return
        if status != 0:
            life.failed_at = life.failed_at or time.monotonic()
        # A program that ended well before SIGKILL arrived was not killed by it.
        has_finished = life.task.is_program and status == 0 and life.last_signal in (None, signal.SIGKILL)
        change = "finished" if has_finished else "killed" if life.was_asked_to_end else "died"
        if change == "died":
            life.update(log_tail=logs.tail(life.own_logs, _LOG_TAIL_LINES))
        self._record(life.task, change, ending)
        self.fabric.mark_down(life.site, life.task.address, life.task.life)

    def _record(self, task: TaskStatus, change: str, detail: str = "") -> None:
        self._history.note(TaskEvent(task=task.name, change=change, detail=detail, log_tail=task.log_tail))
