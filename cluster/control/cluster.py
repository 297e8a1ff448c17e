"""Cluster: the one interface to a running cluster, for Python, scenarios and commands alike."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from cluster import forks
from cluster.control import logs
from cluster.control.fault import Fault
from cluster.control.preload import loading_client
from cluster.control.programs.output import Output, print_prefixed
from cluster.control.task import Task
from cluster.errors import ClusterError, Code, ConfigError, RemoteError, unknown
from cluster.events import Event, History, Traffic
from cluster.faults.black_hole import BlackHole
from cluster.faults.delay import Delay
from cluster.faults.fail_graph_pass import FailGraphPass
from cluster.faults.fail_kernel import FailKernel
from cluster.faults.fail_rpc import FailRpc
from cluster.faults.limit_bandwidth import LimitBandwidth
from cluster.faults.partition import Partition
from cluster.faults.pause import Pause
from cluster.installation import require_linux
from cluster.interrupts import uninterrupted
from cluster.topology import definitions
from cluster.topology.config import ClusterConfig
from cluster.topology.fault_kind import FaultKind, LinkFault
from cluster.topology.fields import Duration, Signal
from cluster.topology.names import TaskName, known_group, known_task
from cluster.topology.roles import GRACE_SECONDS, STALL_SECONDS, Roles, without_sidecars
from cluster.topology.state import ClusterState, KillOutcome, State, TaskStatus, Usage

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from cluster.client.attachment import Attachment
    from cluster.client.client import Client
    from cluster.client.session.session import Session
    from cluster.client.transport.view import ClusterView
    from cluster.control.interface import ClusterControl
    from cluster.control.named.owner_proxy import OwnerProxy
    from cluster.control.named.publication import Publication
    from cluster.control.owner.owner import Owner
    from cluster.control.programs.launch_plan import LaunchPlan
    from cluster.control.programs.run import Run
    from cluster.control.programs.standing import Oversight, Standing
    from cluster.control.stacks import Stacks
    from cluster.hosts.work.kind import Work
    from cluster.protos import Proto

T = TypeVar("T")
Kind = TypeVar("Kind", bound=FaultKind)
_LOG_POLL_SECONDS = 0.002
_STOP_POLL_SECONDS = 0.05


class _Tasks(dict[str, Task]):
    """Also answers to TensorFlow's spelling of a task."""

    def __missing__(self, key: object) -> Task:
        if (name := TaskName.parse(key)) not in self:
            raise KeyError(unknown("task", name, self))
        return self[name]


class Cluster:
    """Real TensorFlow servers. It starts on `with` or on first use, and `stop` leaves no process behind.

    `jobs` gives each job a count, a list of addresses, a mapping from index to address, or a mapping with `tasks`
    and the other keys of a config's job. With a `name`, other processes can attach to the cluster.
    Logs are kept in `log_dir` if one is given, and otherwise go with the cluster.

    Bad input raises ConfigError, and a task that cannot start raises StartError.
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
        self.config = config.with_options(
            in_process=in_process, network=network, hosts=hosts, slurm=slurm, gateway_port=gateway_port
        )
        self.config.check_runnable()
        self.name = name
        self._log_dir = None if log_dir is None else os.fspath(log_dir)
        self._history = history or History()
        self._started: ClusterControl | None = None
        # It is one of these two, as this process or another owns the cluster.
        self._owner: Owner | None = None
        self._proxy: OwnerProxy | None = None
        self._publication: Publication | None = None
        self._attachment: Attachment | None = None
        self._sessions: set[Session] = set()
        self._log_readers: dict[TaskName, logs.LogReader] = {}
        self._handles: dict[int, Task] = {}
        self._run: Run | None = None
        self._lock = threading.RLock()
        self._starting_thread: int | None = None
        self._pid = os.getpid()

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
        cluster._started = cluster._proxy = proxy
        atexit.register(cluster.stop)
        return cluster

    def start(self, *, for_clients: bool = True) -> Self:
        """Returns once every task answers. If one cannot start, all that was begun is stopped.

        Unless `for_clients` is false, this process loads what a client needs while it waits for the tasks.
        """
        if self._started:
            return self
        if not for_clients or forks.Runtime.is_inherited:
            return self._start({}, Roles())
        with loading_client():
            return self._start({}, Roles())

    def _start(self, programs: Mapping[str, Work], roles: Roles) -> Self:
        with self._lock:
            if self._started:
                return self
            from cluster.control.owner.owner import Owner

            self._pid, self._starting_thread = os.getpid(), threading.get_ident()
            try:
                if self.name is not None:
                    from cluster.control.named.publication import Holder, Publication

                    self._publication = Publication(self.name)
                    self.name = self._publication.name
                self._started = self._owner = Owner(self.config, self._history, self._log_dir)
                atexit.register(self.stop)
                self._owner.start(programs, roles)
                if self._publication:
                    self._publication.serve(self._owner, Holder(self.stop, self._serve_guest))
            except BaseException:
                try:
                    uninterrupted(self._close_all)
                finally:
                    self._started = self._owner = None
                raise
            finally:
                self._starting_thread = None
        return self

    def stop(self) -> None:
        """Close the clients, kill and reap every task, and free the ports. Stopping twice is harmless."""
        # A forked copy of this process must not stop its parent's cluster.
        if os.getpid() != self._pid:
            return
        if self._starting_thread == threading.get_ident():
            # From a signal handler. Another thread would wait for the locks that this one holds.
            self._stop()
            return
        try:
            # On this thread, so that Ctrl-C cuts the grace short.
            if self._run:
                self._run.stop()
        finally:
            uninterrupted(self._stop)

    def _stop(self) -> None:
        with self._lock:
            self._close_all()

    def _close_all(self) -> None:
        with contextlib.ExitStack() as cleanup:
            atexit.unregister(self.stop)
            if publication := self._publication:
                self._publication = None
                cleanup.callback(publication.close)
            if self._started:
                cleanup.callback(self._started.close)
            if self._run:
                cleanup.callback(self._run.stop)
            if self._attachment:
                cleanup.callback(self._attachment.close)
            for session in self._open_sessions():
                session.settle()
                session.close(leave=self.outlives_clients)

    def down(self) -> None:
        """Stop the cluster, even if another process runs it."""
        self._check_not_inherited()
        if self._proxy:
            self._control.shut_down()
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
        if not self._started:
            self.start()
        self._check_not_inherited()
        assert self._started
        return self._started

    def _check_not_inherited(self) -> None:
        if self._owner and os.getpid() != self._pid:
            raise forks.refusal("This cluster belongs to the process from which this one was forked")

    @property
    def outlives_clients(self) -> bool:
        """Whether the servers are still there after `stop`, and so must be told to drop a client's state."""
        return not self._owner or self.config.in_process

    @property
    def state(self) -> ClusterState:
        return self._control.state()

    @property
    def tasks(self) -> Mapping[str, Task]:
        return _Tasks((name, self._handle(status)) for name, status in self.state.tasks.items())

    def _handle(self, status: TaskStatus) -> Task:
        return self._handles.setdefault(status.life, Task(lambda: self.state, status))

    @property
    def addresses(self) -> dict[str, list[str]]:
        return {job: list(tasks.values()) for job, tasks in definitions.by_job(self.state.addresses).items()}

    @property
    def faults(self) -> list[Fault]:
        return [Fault(self._undo, fault_id, fault) for fault_id, fault in self.state.faults.items()]

    @property
    def events(self) -> list[Event]:
        return self._control.events()

    @property
    def traffic(self) -> Mapping[tuple[str, str], Traffic]:
        """For each source and target, the bytes and the calls that went that way.

        It needs `network="proxied"`. A link that has carried nothing reads as zeros.
        """
        for session in self._open_sessions():
            session.settle()
        return collections.defaultdict(Traffic, self._control.traffic())

    def stacks(self, *tasks: object) -> Stacks:
        """Where the programs of these tasks or jobs, or of all, are in their Python code. They go on running."""
        return self._control.stacks(known_group(tasks, self.state.tasks) if tasks else tuple(self.state.tasks))

    def usage(self, seconds: float = 1.0) -> Mapping[TaskName, Usage]:
        """Watch every task for so long: its CPU, its memory, its last line, and whether the others wait for it."""
        return self._control.usage(Duration.parse(seconds))

    def cluster_def(self) -> Proto:
        return definitions.cluster_def(self.state.addresses)

    def server_def(self, task: object) -> Proto:
        return definitions.server_def(self.state.addresses, self._task(task))

    def tf_config(self, task: object) -> dict[str, Any]:
        name = self._task(task)
        return definitions.tf_config(
            without_sidecars(self.config, self.state.addresses, name), name, self.config.passed_on
        )

    def logs(self, task: object, lines: int = 1000) -> str:
        """The end of what the task has written, over all its lives."""
        return logs.tail(self.state.tasks[self._task(task)].log_files, lines)

    def connect(
        self,
        *,
        timeout: float | None = 60,
        asynchronous: bool = False,
        name: object = None,
        tasks: object = None,
        explicit_placement: bool = False,
        device_filters: Mapping[str, Sequence[str]] | None = None,
    ) -> Client:
        """A new client, `client:0` unless that is taken or `name` says otherwise.

        `timeout` is in seconds for each call, or None for no limit. With `tasks`, the client knows only those.
        With `explicit_placement`, an op's inputs must be on its task already. `device_filters` maps a job or task
        to the jobs and tasks that it may see.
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
        self._sessions.add(session := open_session(self._control))
        return session

    def attach_tensorflow(self) -> None:
        """Make the tasks devices of TensorFlow in this process, until the cluster stops or another is attached."""
        forks.Runtime.check()
        from cluster.client.attachment import Attachment

        if not self._attachment or self._attachment is not Attachment.current:
            self._attachment = Attachment(self._control)

    def add(self, job: str) -> Task:
        """Start one more task in the job, under an index that the job has never had.

        During a launch, this restarts the group at its new size, as `remove` and `replace` do.
        """
        return self._handle(self._change(self._control.add, str(job)))

    def remove(self, task: object) -> None:
        self._change(self._control.remove, self._task(task))

    def replace(self, task: object) -> Task:
        """Kill the task, and start a new one of the same name on another port."""
        return self._handle(self._change(self._control.replace, self._task(task)))

    def restart(self, task: object) -> Task:
        """Kill the task if it is alive, and start a new one of the same name on the same port."""
        return self._handle(self._change(self._control.restart, self._task(task)))

    def kill(self, task: object, signal: object = "KILL") -> KillOutcome:
        """Returns "killed" once the task is dead, "survived" if it still runs after two seconds, or "already dead".

        A job's name stands for all its tasks. Only "killed" is true.
        Raises RemoteError if the task ran a program, and that has ended.
        """
        return self._change(self._control.kill, known_group(task, self.state.tasks), Signal.parse(signal))

    def preempt(self, task: object) -> None:
        """Take a task or a job away as a scheduler does: SIGTERM, the grace, SIGKILL. It counts as a failure."""
        self._change(self._control.preempt, known_group(task, self.state.tasks))

    def pause(self, task: object) -> Fault:
        """Freeze the task's process, as a long stall would."""
        return self._inject(Pause, task=task)

    def resume(self, task: object) -> None:
        """Undo every pause of the task."""
        self._change(self._control.resume, self._task(task))

    def fail_graph_pass(
        self, task: object, code: object = "INTERNAL", message: str = "injected failure", node: str | None = None
    ) -> Fault:
        """Make a graph optimization pass in the task fail for functions that place a node, or `node`, there."""
        return self._inject(FailGraphPass, task=task, code=code, message=message, node=node)

    def fail_kernel(
        self, task: object, code: object = "INTERNAL", message: str = "injected failure", node: str | None = None
    ) -> Fault:
        """Like `fail_graph_pass`, but while the task builds the function's kernels. It works on any platform."""
        return self._inject(FailKernel, task=task, code=code, message=message, node=node)

    def partition(self, source: object, target: object, one_way: bool = False) -> Fault:
        """Fail calls between two tasks, jobs or lists of them. With `one_way`, only calls that `source` makes."""
        return self._inject(Partition, source=source, target=target, one_way=one_way)

    def black_hole(self, source: object, target: object, one_way: bool = False) -> Fault:
        """Like `partition`, but calls get no answer instead of an error. They go on after the undo."""
        return self._inject(BlackHole, source=source, target=target, one_way=one_way)

    def delay(
        self, source: object, target: object, seconds: object, one_way: bool = False, jitter: object = 0
    ) -> Fault:
        """Hold each message for `seconds`, give or take `jitter`. With `one_way`, only those from `source`."""
        return self._inject(Delay, source=source, target=target, seconds=seconds, one_way=one_way, jitter=jitter)

    def limit_bandwidth(self, source: object, target: object, bytes_per_second: object, one_way: bool = False) -> Fault:
        """Let only so many bytes a second pass in each direction. With `one_way`, only from `source`."""
        return self._inject(
            LimitBandwidth, source=source, target=target, bytes_per_second=bytes_per_second, one_way=one_way
        )

    def reset_connections(self, source: object, target: object) -> None:
        """Break the link's TCP connections, and the calls on them, once."""
        self._change(self._control.reset, self._parse(LinkFault, source=source, target=target))

    def fail_rpc(
        self,
        task: object,
        method: str | None = None,
        code: object = "UNAVAILABLE",
        times: int | None = None,
        nth: int | None = None,
        probability: float = 1,
        seed: int = 0,
    ) -> Fault:
        """Fail requests that the task serves, before they reach it: the next `times`, the `nth`, or all.

        With a `probability`, each fails only by that chance. One `seed` always picks the same ones.
        """
        return self._inject(
            FailRpc, task=task, method=method, code=code, times=times, nth=nth, probability=probability, seed=seed
        )

    def heal(self) -> None:
        """Undo every network fault."""
        self._undo(*(key for key, fault in self.state.faults.items() if fault.needs_proxy))

    def undo(self) -> None:
        """Undo every lasting fault."""
        self._undo(*self.state.faults)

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

        A job that names its own program runs that instead. The jobs in `serve` keep plain servers, and those in
        `sidecar` are not waited for. `data_service` is a number of tf.data workers. `restart` is "group" or "task".
        `grace` is the time between SIGTERM and SIGKILL, and `stall` that without progress after which the run says
        where its tasks are. `report` and `trace` are files to write when it ends. `output` is called with the task,
        each line, and whether that is from stdout; None is for silence.
        """
        from cluster.control.programs.launch_plan import LaunchPlan
        from cluster.control.recording import Recording

        self._check_not_inherited()
        plan = LaunchPlan.make(
            self.config,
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
            if self._started and self.state.is_direct:
                raise ConfigError("a trace needs the proxy, so start the cluster with network='proxied'")
            self.config = self.config.for_tracing()
        script = program if isinstance(program, str | os.PathLike) else None
        recording = Recording(self._history, report, trace, inputs=[script] if script else [])
        title = os.fspath(script) if script else getattr(program, "__name__", "the jobs' programs")

        try:
            self._start(plan.programs, plan.roles)
            run = self._change(self._begin_run, plan, functools.partial(recording.finish_launch, title))
        except ClusterError as error:
            recording.finish_launch(title, error)
            raise
        run._relay_signals()
        return run

    def _begin_run(
        self,
        plan: LaunchPlan,
        on_end: Callable[[Exception | None], None] = lambda _: None,
        tell_too: Callable[[Standing], None] = lambda _: None,
    ) -> Run:
        from cluster.control.programs.run import Run

        def begin(tell: Callable[[Standing], None]) -> Oversight:
            def tell_both(standing: Standing) -> None:
                tell_too(standing)
                tell(standing)

            if self._proxy:
                from cluster.control.programs.guest import RemoteOverseer

                return RemoteOverseer(self._proxy.open_launch(), plan, self._history, tell)
            from cluster.control.programs.overseer import Overseer

            assert self._owner
            return Overseer(self._owner, plan, self._history, tell_both)

        self._run = Run(begin, self._control, self._history, plan.output, on_end)
        return self._run

    def _serve_guest(self, connection: Connection) -> None:
        from cluster.control.programs.guest import serve_guest

        def begin(plan: LaunchPlan, tell: Callable[[Standing], None]) -> Oversight:
            return self._change(self._begin_run, plan, lambda _: None, tell)._oversight

        serve_guest(connection, self._history, begin)

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for the launched program. Raises ProgramError if it fails."""
        self._check_not_inherited()
        if not self._run:
            raise ClusterError("no program has been launched")
        return self._run.wait(timeout)

    def wait_for_log(self, task: object, text: str | re.Pattern[str], timeout: float | None = 60) -> str:
        """Wait for a line with `text`, after the last line that this returned for the task. Returns the line."""
        name = self._task(task)
        reader = self._log_readers.setdefault(name, logs.LogReader())
        pattern = text if isinstance(text, re.Pattern) else re.compile(re.escape(text))
        began, timeout = time.monotonic(), None if timeout is None else Duration.parse(timeout)
        while True:
            current = self.state.tasks[name]
            is_over = current.state is State.DEAD and not (self._run and not self._run.is_finished)
            for _, line in reader.new_lines(current.log_files, complete=is_over):
                if pattern.search(line):
                    return line
            if is_over or (timeout is not None and time.monotonic() - began > timeout):
                if is_over and self._run and current.is_program:
                    # If the program failed, that is the cause.
                    self._run.wait()
                reason = f"it {current.ending}" if is_over else f"{timeout:g} s have passed"
                wanted = text.pattern if isinstance(text, re.Pattern) else text
                code = Code.UNAVAILABLE if is_over else Code.DEADLINE_EXCEEDED
                last = logs.describe_end(current.log_files[-2:])
                raise RemoteError(f"{name} has not logged {wanted!r}, and {reason}. {last}", code, name)
            time.sleep(_LOG_POLL_SECONDS)

    def _task(self, task: object) -> TaskName:
        return known_task(task, self.state.tasks)

    def _parse(self, kind: type[Kind], **fields: object) -> Kind:
        state = self.state
        # The first client counts even before it connects, so that a fault can wait for it.
        return kind.parse(fields, state.tasks, [*state.clients, TaskName("client:0")])

    def _open_sessions(self) -> list[Session]:
        self._sessions.difference_update([session for session in list(self._sessions) if session.is_closed])
        return [] if forks.Runtime.is_inherited else list(self._sessions)

    def _change(self, verb: Callable[..., T], *arguments: Any) -> T:
        """Work written before a change runs before it, and clients have caught up when it returns."""
        for session in self._open_sessions():
            session.settle()
        result = uninterrupted(verb, *arguments)
        for session in self._open_sessions():
            session.follow()
        if self._attachment and not forks.Runtime.is_inherited:
            self._attachment.follow()
        return result

    def _inject(self, kind: type[FaultKind], **fields: object) -> Fault:
        fault = self._parse(kind, **fields)
        # Random, since kernel labels made from it live on in processes that serve many clusters.
        handle = Fault(self._undo, secrets.randbits(48), fault)
        try:
            self._change(self._control.inject, handle.id, fault)
        except KeyboardInterrupt:
            # The caller never gets the handle.
            handle.undo()
            raise
        return handle

    def _undo(self, *fault_ids: int) -> None:
        if fault_ids and not self.state.stopped:
            self._change(self._control.undo, fault_ids)

    def __repr__(self) -> str:
        if not self._started or (state := self._started.state()).stopped:
            return f"<Cluster {'stopped' if self._started else 'not started'}>"
        jobs = definitions.by_job(state.addresses)
        return f"<Cluster {' '.join(f'{job}={len(tasks)}' for job, tasks in jobs.items())}>"
