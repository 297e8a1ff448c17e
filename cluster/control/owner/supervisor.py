"""Starts and ends the lives of tasks, and notices what happens to them."""

import contextlib
import dataclasses
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from cluster.control import logs
from cluster.control.owner.fabric import Fabric
from cluster.control.owner.gpu_ledger import GpuLedger
from cluster.control.owner.sites import Sites
from cluster.control.owner.slot import Life, Serving, Slot
from cluster.control.owner.state_store import StateStore
from cluster.errors import ClusterError, StartError
from cluster.events import History, TaskEvent
from cluster.hosts.host import START_SECONDS, Loading, Notice, TaskSpec, describe_exit
from cluster.hosts.shell import Shell, working_folder
from cluster.hosts.work.kind import Work
from cluster.hosts.work.server import Server
from cluster.network.plan import Destination
from cluster.topology import definitions
from cluster.topology.config import ClusterConfig
from cluster.topology.job import LOOPBACK, Address, Job
from cluster.topology.names import TaskName
from cluster.topology.roles import Roles, serves_by_convention
from cluster.topology.state import STOPPED_WITH_CLUSTER, State, TaskStatus

_REAP_SECONDS = 30.0
_LOG_TAIL_LINES, _OUTPUT_LINES = 12, 60
_ENDINGS = ("finished", "killed", "died")


class Supervisor:
    def __init__(
        self, config: ClusterConfig, store: StateStore, history: History, log_folder: str | None, scratch: bool
    ) -> None:
        self.slots: dict[TaskName, Slot] = {}
        self.sites = Sites(config, self._on_notice, log_folder if scratch else None)
        self.fabric = Fabric(config, self.sites)
        self.gpus = GpuLedger(config, self.slots)
        # Of the launch under way, if there is one.
        self.roles = Roles()
        self.grace = 0.0
        self.shell: Shell | None = None
        # While there is one, a task that stops is not paused, only held for a moment.
        self.tripwires = 0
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
                site.host.prepare(Loading(work.preload, job.env, work.environment))
        self.fabric.open()
        self._store.publish(is_direct=not self.fabric.is_proxied, is_exposed=self.fabric.is_exposed)

    def allot(self, name: TaskName, job: Job, wanted: Address) -> Slot:
        own = self.roles.gpus_of(name.job, job).each
        site = self.sites.choose(
            job, wanted, lambda site: not own or len(self.gpus.free(site, self.roles, name)) >= own
        )
        with self._naming(name, ()):
            slot = Slot(name, job, site, *self.fabric.reserve(site, wanted))
        slot.life = Life(TaskStatus(name, slot.address, secrets.randbits(63), host=site.name), site, is_over=True)
        earlier, self.slots[name] = self.slots.get(name), slot
        try:
            self.gpus.grant([slot], self.roles)
        except StartError:
            self.free(slot)
            self.slots.update({name: earlier} if earlier else {})
            raise
        return slot

    def free(self, slot: Slot) -> None:
        if self.slots.get(slot.name) is slot:
            del self.slots[slot.name]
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
        self.gpus.grant(slots, self.roles)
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
        slot.lives += 1
        stem = f"{self._log_folder}/{slot.name.job}-{slot.name.number}.{slot.lives}"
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
            attempt=slot.next_attempt,
            ending="",
            log_files=slot.life.task.log_files + own_logs,
        )
        slot.next_attempt += task.is_program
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
        variables, shell = {}, self.shell if work.is_program else None
        if work.is_program:
            variables = self.roles.variables(slot.name, addresses, life.task.attempt)
            variables |= self.roles.dtensor_variables(slot.name, own)
        return TaskSpec(
            name=slot.name,
            life=life.task.life,
            port=slot.port,
            work=work,
            # On other hosts a program has that host's variables.
            loading=Loading(work.preload, slot.job.env, work.environment, None if self.sites.remote else shell),
            tf_config=self.roles.tf_config(slot.name, own, self._config.passed_on) if work.is_program else None,
            variables=variables,
            grace=self.grace,
            threads=slot.job.threads,
            gpus=slot.gpus,
            shares_gpus=bool(slot.gpus_asked.shared),
            directory=shell.folder if shell else working_folder(),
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

    def warn(self, life: Life, number: int) -> None:
        """Send a signal to what handles it in a program. After SIGTERM, `is_saving` will say whether anything does."""
        if number == signal.SIGTERM:
            life.last_signal = number
        life.site.host.warn(life.task.life, number)

    def look_for_serving(self, life: Life) -> Serving:
        if life.task.is_program and not life.is_over and life.serving is not Serving.SURELY:
            activity = life.site.host.activity(life.task.life)
            is_likely = activity.joins or (activity.has_server and serves_by_convention(life.task.name.job, self.slots))
            life.serving = Serving.SURELY if activity.only_joins else Serving.PROBABLY if is_likely else Serving.NO
        return life.serving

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
                case "paused" if self.tripwires:
                    return
                case "resumed" if life.task.state is not State.PAUSED:
                    return
                case "paused":
                    life.update(state=State.PAUSED, paused_at=time.monotonic())
                    self._record(life.task, notice.kind)
                case "resumed":
                    life.update(state=State.RUNNING)
                    life.resumed_at = time.monotonic()
                    self._record(life.task, notice.kind)
                case "preempted":
                    life.is_preempted = True
                case "saving":
                    life.is_saving = notice.value
                case "unhandled":
                    life.unhandled_signals.append(notice.value)
                case "failing":
                    life.failed_at, life.traceback = time.monotonic(), notice.value
                case "returned":
                    life.finished_at, life.returned = time.monotonic(), notice.value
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
        else:
            life.finished_at = life.finished_at or time.monotonic()
        # A program that ended well before SIGKILL arrived was not killed by it.
        has_finished = life.task.is_program and status == 0 and life.last_signal in (None, signal.SIGKILL)
        change = "finished" if has_finished else "killed" if life.was_asked_to_end else "died"
        if change == "died":
            life.update(log_tail=logs.tail(life.own_logs, _LOG_TAIL_LINES))
        self._record(life.task, change, ending)
        self.fabric.mark_down(life.site, life.task.address, life.task.life)

    def _record(self, task: TaskStatus, change: str, detail: str = "") -> None:
        attempt, has_output = task.attempt if task.is_program else None, task.is_program and change in _ENDINGS
        output = "\n".join(logs.shown_tail(task.log_files[-2:], _OUTPUT_LINES)) if has_output else ""
        self._history.note(
            TaskEvent(
                task=task.name, change=change, detail=detail, log_tail=task.log_tail, attempt=attempt, output=output
            )
        )
