"""Starts and ends the lives of tasks, and notices what happens to them."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cluster.control import logs
from cluster.control.board import Board
from cluster.control.fabric import Fabric
from cluster.control.sites import Site, Sites
from cluster.errors import ClusterError, StartError
from cluster.events import History, TaskEvent
from cluster.hosts.host import START_SECONDS, Notice, Preload, Program, Server, TaskSpec, describe_exit
from cluster.network.plan import Route
from cluster.topology import definitions
from cluster.topology.config import LOOPBACK, Address, ClusterConfig, Job
from cluster.topology.names import TaskName
from cluster.topology.state import State, Task

_REAP_SECONDS = 30.0
_LOG_TAIL_LINES = 12


@dataclass(frozen=True)
class Launch:
    program: Program
    preload: Preload
    env: Mapping[str, str]


def _loading(job: Job, launch: Launch | None) -> tuple[Preload, Mapping[str, str]]:
    """What a task's fork server loads, and under which variables."""
    return (launch.preload, {**job.env, **launch.env}) if launch else ("library", job.env)


@dataclass(eq=False)
class Life:
    """A task as users see it, with what only the owner needs to know."""

    task: Task
    site: Site
    is_over: bool = False
    was_asked_to_end: bool = False
    is_serving: bool = False
    failed_at: float | None = None
    traceback: str = ""
    returned: bytes | None = None
    own_logs: tuple[str, ...] = ()


@dataclass(eq=False)
class Slot:
    """What a task keeps from one life to the next. With a `launch`, its next life is that program."""

    name: TaskName
    job: Job
    site: Site
    port: int
    address: str
    gpus: tuple[str, ...]
    life: Life = field(init=False)
    attempts: int = 0
    launch: Launch | None = None


class Supervisor:
    def __init__(
        self, config: ClusterConfig, board: Board, history: History, log_folder: str | None, scratch: bool
    ) -> None:
        self.slots: dict[TaskName, Slot] = {}
        self.sites = Sites(config, self._on_notice, log_folder if scratch else None)
        self.fabric = Fabric(config, self.sites)
        self._config = config
        self._board = board
        self._history = history
        self._log_folder = log_folder
        self._lives: dict[int, Life] = {}
        self._is_closing = False

    def connect(self, launches: Mapping[str, Launch]) -> None:
        self.sites.connect()
        for site in self.sites.remote or [self.sites.home]:
            for name, job in self._config.jobs.items():
                site.host.prepare(*_loading(job, launches.get(name)))
        self.fabric.open()
        self._board.publish(is_direct=not self.fabric.is_proxied, is_exposed=self.fabric.is_exposed)

    def allot(self, name: TaskName, job: Job, wanted: Address) -> Slot:
        site = self.sites.choose(job, wanted)
        with self._naming(name, ()):
            slot = Slot(name, job, site, *self.fabric.reserve(site, wanted), site.take_gpus(job))
        slot.life = Life(Task(name, slot.address, secrets.randbits(63), host=site.name), site, is_over=True)
        self.slots[name] = slot
        return slot

    def free(self, slot: Slot) -> None:
        if self.slots.get(slot.name) is slot:
            del self.slots[slot.name]
        if slot.job.gpus.each:
            slot.site.gpus_in_use.difference_update(slot.gpus)
        self.fabric.withdraw(slot.address)
        slot.site.host.release(slot.port)

    def publish(self, superseded: Mapping[int, str] | None = None) -> None:
        with self._board.changed:
            tasks = {name: slot.life.task for name, slot in self.slots.items()}
            state = self._board.state
            self._board.publish(
                tasks=tasks,
                superseded={**state.superseded, **superseded} if superseded else state.superseded,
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
                    s.address: (s.site, Route(s.name, s.port, life.task.life, patient=bool(s.launch)))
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
                life.was_asked_to_end = True
                life.site.host.signal(life.task.life, signal.SIGKILL)
            self._board.wait_for(lambda: all(life.is_over or not life.task.pid for life in started), _REAP_SECONDS)
            raise
        with self._board.changed:
            for slot, life in pairs:
                slot.life = life
                if not life.is_over and life.task.state is State.DEAD:
                    life.task.state = State.RUNNING

    def _new_life(self, slot: Slot) -> Life:
        slot.attempts += 1
        stem = f"{self._log_folder}/{slot.name.job}-{slot.name.number}.{slot.attempts}"
        suffixes = (logs.STDOUT_SUFFIX, ".log") if slot.launch else (".log",)
        own_logs = tuple(stem + suffix for suffix in suffixes) if self._log_folder else ()
        for path in own_logs:
            open(path, "wb").close()
        task = Task(slot.name, slot.address, secrets.randbits(63), host=slot.site.name, is_program=bool(slot.launch))
        task.ending, task.log_files = "", slot.life.task.log_files + own_logs
        life = self._lives[task.life] = Life(task, slot.site, own_logs=own_logs)
        return life

    def _await_start(self, life: Life) -> None:
        if not life.task.is_program:
            life.site.host.await_ready(life.task.life)
        if not self._board.wait_for(lambda: life.task.pid or life.is_over, START_SECONDS):
            raise StartError(f"it was not running after {START_SECONDS:g} s")
        if not life.task.pid:
            raise StartError(f"it {life.task.ending}")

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
        env = {"TF_NUM_INTRAOP_THREADS": str(slot.job.threads)} if slot.job.threads else {}
        if slot.launch:
            env["TF_CONFIG"] = json.dumps(definitions.tf_config(own, slot.name))
        if not slot.launch or any(name.job == "ps" for name in addresses):
            # By default TensorFlow waits for a dead peer for ever.
            env["GRPC_FAIL_FAST"] = "use_caller"
        preload, job_env = _loading(slot.job, slot.launch)
        log_files = life.own_logs or (os.devnull,)
        return TaskSpec(
            name=slot.name,
            life=life.task.life,
            port=slot.port,
            work=slot.launch.program
            if slot.launch
            else Server(self._server_def(slot, own), f"{slot.name} at {slot.address}"),
            preload=preload,
            job_env=job_env,
            task_env=env,
            gpus=slot.gpus,
            directory=os.getcwd(),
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
                life.was_asked_to_end = True
                life.site.host.signal(life.task.life, number)
                if life.task.state is State.PAUSED and number != signal.SIGKILL:
                    life.site.host.signal(life.task.life, signal.SIGCONT)
        return self._board.wait_for(lambda: all(life.is_over for life in lives), patience)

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
        task = life.task
        with self._board.changed:
            match notice.kind:
                case "spawned":
                    task.pid = notice.value
                    self._record(task, "started", f"pid {task.pid} at {task.address}")
                case "paused" | "resumed":
                    task.state = State.PAUSED if notice.kind == "paused" else State.RUNNING
                    self._record(task, notice.kind)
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
            self._board.publish()

    def _on_end(self, life: Life, status: int | None, ending: str) -> None:
        task = life.task
        del self._lives[task.life]
        life.is_over, task.state, task.exit_status, task.ending = True, State.DEAD, status, ending
        if self._is_closing:
            task.ending = "was stopped with its cluster"
            return
        if status != 0:
            life.failed_at = life.failed_at or time.monotonic()
        change = "killed" if life.was_asked_to_end else "finished" if task.is_program and status == 0 else "died"
        task.log_tail = logs.tail(life.own_logs, _LOG_TAIL_LINES) if change == "died" else ""
        self._record(task, change, ending)
        self.fabric.mark_down(life.site, task.address, task.life)

    def _record(self, task: Task, change: str, detail: str = "") -> None:
        self._history.record(TaskEvent(task=task.name, change=change, detail=detail, log_tail=task.log_tail))
