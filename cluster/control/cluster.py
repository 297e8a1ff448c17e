"""Cluster: the one interface to a running cluster, for Python, scenarios and commands alike."""

from __future__ import annotations

import collections
import os
import re
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from cluster import forks
from cluster.control import logs
from cluster.control.fault import Fault
from cluster.control.fault_verbs import FaultVerbs
from cluster.control.lifetime import Lifetime
from cluster.control.notebook import OutputHistory
from cluster.control.programs.output import Output, print_prefixed
from cluster.control.task import Task
from cluster.errors import ClusterError, Code, ConfigError, RemoteError, unknown
from cluster.events import Event, History, Traffic
from cluster.installation import require_linux
from cluster.report.summary import html_table
from cluster.topology import definitions
from cluster.topology.config import ClusterConfig
from cluster.topology.fields import Duration, Signal
from cluster.topology.names import TaskLike, TaskName, TasksLike, known_group, known_task
from cluster.topology.roles import DATA_JOBS, GRACE_SECONDS, STALL_SECONDS, without_sidecars
from cluster.topology.state import ClusterState, KillOutcome, State, TaskStatus, Usage

if TYPE_CHECKING:
    from cluster.client.client import Client
    from cluster.client.session.session import Session
    from cluster.client.transport.view import ClusterView
    from cluster.control.interface import ClusterControl
    from cluster.control.programs.run import Run
    from cluster.control.stacks import Stacks
    from cluster.protos import Proto

_LOG_POLL_SECONDS = 0.002
_STOP_POLL_SECONDS = 0.05


class _Tasks(dict[str, Task]):
    """Also answers to TensorFlow's spelling of a task."""

    def __missing__(self, key: object) -> Task:
        if (name := TaskName.parse(key)) not in self:
            raise KeyError(unknown("task", name, self))
        return self[name]


class Cluster(FaultVerbs):
    """Real TensorFlow servers. It starts on `with` or on first use, and `stop` leaves no process behind.

        with Cluster({"worker": 2, "ps": 1}) as cluster:
            client = cluster.connect()
            assert client.tensor(2.0, "worker:0").to("ps:0").numpy() == 2

    `jobs` gives each job a count, a list of addresses, a mapping from index to address, or a mapping with `tasks`
    and the other keys of a config's job. `in_process`, `network`, `hosts`, `slurm` and `gateway_port` are a config's
    keys too. Logs are kept in `log_dir` if one is given, and otherwise go with the cluster.

    With a `name`, other processes can attach to it. Without one, it stops by itself once nothing refers to it or to
    its clients. Bad input raises ConfigError, and a task that cannot start raises StartError.
    """

    def __init__(
        self,
        jobs: Mapping[str, Any] | ClusterConfig,
        *,
        in_process: bool | None = None,
        network: str | None = None,
        hosts: Sequence[Any] | None = None,
        slurm: bool | None = None,
        gateway_port: int | None = None,
        name: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        history: History | None = None,
    ) -> None:
        require_linux()
        config = jobs if isinstance(jobs, ClusterConfig) else ClusterConfig.from_options(jobs=jobs)
        config = config.with_options(
            in_process=in_process, network=network, hosts=hosts, slurm=slurm, gateway_port=gateway_port
        )
        config.check_runnable()
        self._lifetime = Lifetime(config, name, None if log_dir is None else os.fspath(log_dir), history or History())
        self._log_readers: dict[TaskName, logs.LogReader] = {}
        self._handles: weakref.WeakValueDictionary[int, Task] = weakref.WeakValueDictionary()
        if name is None:
            weakref.finalize(self, self._lifetime.abandon).atexit = False
            _output_history.note(self)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """From a config, a scenario or a TF_CONFIG, in YAML or JSON."""
        return cls(ClusterConfig.from_file(path), **options)

    @classmethod
    def from_tf_config(cls, tf_config: str | Mapping[str, Any] | None = None, **options: Any) -> Self:
        """With the jobs and ports of a TF_CONFIG, by default the one in the environment."""
        if isinstance(tf_config, Mapping):
            return cls(ClusterConfig.from_file_content(tf_config), **options)
        if not (text := tf_config or os.environ.get("TF_CONFIG")):
            raise ConfigError("TF_CONFIG is not set")
        return cls(ClusterConfig.from_tf_config(text), **options)

    @classmethod
    def attach(cls, name: str | None = None) -> Self:
        """A cluster that another process runs. `stop` only lets go of it; `down` ends it."""
        from cluster.control.named.owner_proxy import OwnerProxy

        proxy = OwnerProxy(name)
        cluster = cls(proxy.config(), name=proxy.name)
        cluster._lifetime.attach(proxy)
        return cluster

    def start(self, *, for_clients: bool = True) -> Self:
        """Returns once every task answers. If one cannot start, all that was begun is stopped.

        Unless `for_clients` is false, this process loads what a client needs while it waits for the tasks.
        """
        self._lifetime.start(for_clients)
        return self

    def stop(self) -> None:
        """Close the clients, kill and reap every task, and free the ports. Stopping twice is harmless."""
        self._lifetime.stop()

    def down(self) -> None:
        """Stop the cluster, even if another process runs it."""
        self._lifetime.check_not_inherited()
        if self._lifetime.proxy:
            self._lifetime.proxy.shut_down()
        self.stop()

    def join(self) -> None:
        """Wait until another thread or process stops the cluster."""
        # Waiting on the owner's condition instead, Ctrl-C could leave its lock held.
        while not self.state.stopped:
            time.sleep(_STOP_POLL_SECONDS)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def _control(self) -> ClusterControl:
        return self._lifetime.control

    @property
    def config(self) -> ClusterConfig:
        """What it was made from. Tasks that were added or removed since do not show here."""
        return self._lifetime.config

    @property
    def name(self) -> str | None:
        """By which other processes reach it, if they can."""
        return self._lifetime.name

    @property
    def state(self) -> ClusterState:
        """A frozen view of this moment, with the `tasks`, `clients`, `faults`, and whether it has `stopped`."""
        return self._control.state()

    @property
    def tasks(self) -> Mapping[str, Task]:
        """Each task by its name, such as "worker:0"."""
        return _Tasks((name, self._handle(status)) for name, status in self.state.tasks.items())

    def _handle(self, status: TaskStatus) -> Task:
        return self._handles.setdefault(status.life, Task(self, status))

    @property
    def addresses(self) -> dict[str, list[str]]:
        """For each job, the `host:port` of its tasks."""
        return {job: list(tasks.values()) for job, tasks in definitions.by_job(self.state.addresses).items()}

    @property
    def events(self) -> list[Event]:
        """All that has happened to its tasks, and every fault, the oldest first."""
        return self._control.events()

    @property
    def traffic(self) -> Mapping[tuple[str, str], Traffic]:
        """For each source and target, the bytes and the calls that went that way.

        It needs `network="proxied"`. A link that has carried nothing reads as zeros.
        """
        for session in self._lifetime.open_sessions():
            session.settle()
        return collections.defaultdict(Traffic, self._control.traffic())

    def stacks(self, *tasks: TaskLike) -> Stacks:
        """Where the programs of these tasks or jobs, or of all, are in their Python code. They go on running."""
        return self._control.stacks(known_group(tasks, self.state.tasks) if tasks else tuple(self.state.tasks))

    def usage(self, seconds: float = 1.0) -> Mapping[TaskName, Usage]:
        """Watch every task for so long: its CPU, its memory, its last line, and whether the others wait for it."""
        return self._control.usage(Duration.parse(seconds))

    def cluster_def(self) -> Proto:
        """Its ClusterDef proto, without the clients."""
        return definitions.cluster_def(self.state.addresses)

    def server_def(self, task: TaskLike) -> Proto:
        """The task's ServerDef proto."""
        return definitions.server_def(self.state.addresses, self._task(task))

    def tf_config(self, task: TaskLike) -> dict[str, Any]:
        """The task's TF_CONFIG, as a dictionary."""
        name = self._task(task)
        return definitions.tf_config(
            without_sidecars(self.config, self.state.addresses, name), name, self.config.passed_on
        )

    def logs(self, task: TaskLike, lines: int = 1000) -> str:
        """The end of what the task has written, over all its lives."""
        return logs.tail(self.state.tasks[self._task(task)].log_files, lines)

    def connect(
        self,
        *,
        timeout: float | None = 60,
        asynchronous: bool = False,
        name: str | None = None,
        tasks: TasksLike | None = None,
        explicit_placement: bool = False,
        device_filters: Mapping[str, Sequence[str]] | None = None,
    ) -> Client:
        """A new client, `client:0` unless that is taken or `name` says otherwise.

        `timeout` is in seconds for each call, or None for no limit. With `tasks`, the client knows only those.
        With `explicit_placement`, an op's inputs must be on its task already. `device_filters` maps a job or task
        to the jobs and tasks that it may see.

            client = cluster.connect(timeout=5)
            assert (client.tensor(2, "worker:0") + 3).numpy() == 5
        """
        forks.Runtime.check()
        from cluster.client.client import connect

        return connect(
            self,
            timeout=timeout,
            asynchronous=asynchronous,
            name=name,
            tasks=tasks,
            explicit_placement=explicit_placement,
            device_filters=device_filters or {},
        )

    def _admit(self, open_session: Callable[[ClusterView], Session]) -> Session:
        self._lifetime.sessions.add(session := open_session(self._control))
        return session

    def attach_tensorflow(self) -> None:
        """Make the tasks devices of TensorFlow in this process, until the cluster stops or another is attached.

        After that, `tf.device("/job:worker/task:0")` works.
        """
        forks.Runtime.check()
        from cluster.client.attached.attachment import Attachment

        if not self._lifetime.attachment or self._lifetime.attachment is not Attachment.current:
            self._lifetime.attachment = Attachment(self._control, self)

    def add(self, job: str) -> Task:
        """Start one more task in the job, under an index that the job has never had.

        During a launch, this restarts the group at its new size, as `remove` and `replace` do.
        """
        return self._handle(self._lifetime.change(self._control.add, str(job)))

    def remove(self, task: TaskLike) -> None:
        """Kill the task, take it out of the cluster, and free its port."""
        self._lifetime.change(self._control.remove, self._task(task))

    def replace(self, task: TaskLike) -> Task:
        """Kill the task, and start a new one of the same name on another port."""
        return self._handle(self._lifetime.change(self._control.replace, self._task(task)))

    def restart(self, task: TaskLike) -> Task:
        """Kill the task if it is alive, and start a new one of the same name on the same port."""
        return self._handle(self._lifetime.change(self._control.restart, self._task(task)))

    def kill(self, task: TasksLike, signal: str | int = "KILL") -> KillOutcome:
        """Returns "killed" once the task is dead, "survived" if it still runs after two seconds, or "already dead".

        A job's name stands for all its tasks. Only "killed" is true.
        Raises RemoteError if the task ran a program, and that has ended.
        """
        return self._lifetime.change(self._control.kill, known_group(task, self.state.tasks), Signal.parse(signal))

    def preempt(self, task: TasksLike) -> None:
        """Take a task or a job away as a scheduler does: SIGTERM, the grace, SIGKILL. It counts as a failure."""
        self._lifetime.change(self._control.preempt, known_group(task, self.state.tasks))

    def launch(
        self,
        program: str | os.PathLike[str] | Callable[..., Any] | None = None,
        args: Sequence[Any] = (),
        *,
        kwargs: Mapping[str, Any] | None = None,
        module: bool = False,
        fork: bool = True,
        keras_fixes: bool = True,
        serve: Sequence[str] | str = (),
        sidecar: Sequence[str] | str = (),
        data_service: int = 0,
        gpus: int | None = None,
        env: Mapping[str, Any] | None = None,
        max_restarts: int = 0,
        restart: str = "group",
        grace: float | str = GRACE_SECONDS,
        stall: float | str = STALL_SECONDS,
        report: str | os.PathLike[str] | None = None,
        trace: str | os.PathLike[str] | None = None,
        timeout: float | str | None = None,
        output: Output | None = print_prefixed,
    ) -> Run:
        """Run a script or a function on the tasks, in place of their servers. Returns while it runs.

            run = cluster.launch(lambda: os.environ["TFCLUSTER_TASK"], serve="ps")
            assert run.wait() == {"worker:0": "worker:0", "worker:1": "worker:1"}

        On an attached cluster, the program gets this process's folder and variables, and the tasks get their servers
        back when it ends.

        A job that names its own program runs that instead. The jobs in `serve` keep plain servers, and those in
        `sidecar` are not waited for. `data_service` is a number of tf.data workers. `restart` is "group" or "task".
        `grace` is the time between SIGTERM and SIGKILL, and `stall` that without progress after which the run says
        where its tasks are. `report` and `trace` are files to write when it ends. `output` is called with the task,
        each line, and whether that is from stdout; None is for silence.
        """
        from cluster.control.programs.launch_plan import LaunchPlan
        from cluster.control.recording import Recording

        lifetime = self._lifetime
        lifetime.check_not_inherited()
        plan = LaunchPlan.make(
            self._config_with_added_jobs(),
            program,
            args,
            kwargs=kwargs,
            module=module,
            fork=fork,
            keras_fixes=keras_fixes,
            serve=serve,
            sidecar=sidecar,
            data_service=data_service,
            gpus=gpus,
            env=env,
            max_restarts=max_restarts,
            restart=restart,
            grace=grace,
            stall=stall,
            timeout=timeout,
            output=output,
        )
        if trace:
            if lifetime.started and self.state.is_direct:
                raise ConfigError("a trace needs the proxy, so start the cluster with network='proxied'")
            lifetime.config = self.config.for_tracing()
        script = program if isinstance(program, str | os.PathLike) else None
        recording = Recording(lifetime.history, report, trace, inputs=[script] if script else [])
        title = os.fspath(script) if script else getattr(program, "__name__", "the jobs' programs")

        def on_end(error: Exception | None, _kept_while_it_runs: Cluster = self) -> None:
            recording.finish_launch(title, error)

        try:
            lifetime.start_for(plan.programs, plan.roles)
            run = lifetime.change(lifetime.begin_run, plan, on_end)
        except ClusterError as error:
            on_end(error)
            raise
        run._relay_signals()
        return run

    def _config_with_added_jobs(self) -> ClusterConfig:
        jobs = self.addresses if self._lifetime.started else {}
        added = {job: len(tasks) for job, tasks in jobs.items() if job not in (*self.config.jobs, *DATA_JOBS)}
        return self.config.resized(ClusterConfig.from_options(jobs=added)) if added else self.config

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for the launched program. Raises ProgramError if it fails."""
        self._lifetime.check_not_inherited()
        if not (run := self._lifetime.run):
            raise ClusterError("no program has been launched")
        return run.wait(timeout)

    def wait_for_log(self, task: TaskLike, text: str | re.Pattern[str], timeout: float | None = 60) -> str:
        """Wait for a line with `text`, after the last line that this returned for the task. Returns the line."""
        name = self._task(task)
        reader = self._log_readers.setdefault(name, logs.LogReader())
        pattern = text if isinstance(text, re.Pattern) else re.compile(re.escape(text))
        began, timeout = time.monotonic(), None if timeout is None else Duration.parse(timeout)
        while True:
            current, run = self.state.tasks[name], self._lifetime.run
            is_over = current.state is State.DEAD and not (run and not run.is_finished)
            for _, line in reader.new_lines(current.log_files, complete=is_over):
                if pattern.search(line):
                    return line
            if is_over or (timeout is not None and time.monotonic() - began > timeout):
                if is_over and run and current.is_program:
                    # If the program failed, that is the cause.
                    run.wait()
                reason = f"it {current.ending}" if is_over else f"{timeout:g} s have passed"
                wanted = text.pattern if isinstance(text, re.Pattern) else text
                code = Code.UNAVAILABLE if is_over else Code.DEADLINE_EXCEEDED
                last = logs.describe_end(current.log_files[-2:])
                raise RemoteError(f"{name} has not logged {wanted!r}, and {reason}. {last}", code, name)
            time.sleep(_LOG_POLL_SECONDS)

    def _task(self, task: TaskLike) -> TaskName:
        return known_task(task, self.state.tasks)

    def __repr__(self) -> str:
        if not (started := self._lifetime.started) or (state := started.state()).stopped:
            return f"<Cluster {'stopped' if started else 'not started'}>"
        jobs = definitions.by_job(state.addresses)
        return f"<Cluster {' '.join(f'{job}={len(tasks)}' for job, tasks in jobs.items())}>"

    def _repr_html_(self) -> str:
        """For notebooks. Showing a cluster does not start it."""
        title = " ".join(filter(None, ["Cluster", self.name]))
        if not (started := self._lifetime.started):
            return html_table(f"{title}, not started", ["Task"], [[name] for name in self.config.addresses])
        state = started.state()
        rows = [
            [name, task.state, task.address, task.host or "local", task.pid or "", "; ".join(state.faults_on(name))]
            for name, task in state.tasks.items()
        ]
        heads = ["Task", "State", "Address", "Host", "PID", "Faults"]
        return html_table(f"{title}, stopped" if state.stopped else title, heads, rows)


def _unnamed_cluster_of(value: Any) -> Cluster | None:
    """The user's own values are asked for nothing but their type."""
    kind = type(value)
    if kind is _Tasks:
        return _unnamed_cluster_of(next(iter(value.values()), None))
    if kind in (Task, Fault):
        value = value._cluster
    elif kind.__module__ in ("cluster.client.client", "cluster.client.tensor", "cluster.client.variable"):
        value = getattr(getattr(value, "_dispatcher", None), "cluster", None)
    return value if issubclass(type(value), Cluster) and value.name is None else None


_output_history = OutputHistory(_unnamed_cluster_of)
