"""Tasks on this machine, each in a process of its own."""

from __future__ import annotations

import contextlib
import itertools
import os
import resource
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Pipe
from typing import TYPE_CHECKING, Any

from cluster import rpc
from cluster.errors import ClusterError, StartError
from cluster.faults.function_failure import FunctionFailure
from cluster.hosts import environment
from cluster.hosts.fork.forker import Forker, hold_forkers
from cluster.hosts.gpus import usable_gpus
from cluster.hosts.host import START_SECONDS, Activity, Loading, Notice, Notify, TaskSpec, describe_exit
from cluster.hosts.relay_process import RelayProcess
from cluster.hosts.site.sitecustomize import SERVES, THREAD_SERVES
from cluster.hosts.work.graph_pass_test import GraphPassTest
from cluster.hosts.work.kind import SCRATCH_FOLDER, Work
from cluster.network.channels import await_answer
from cluster.network.guard import port_filter
from cluster.network.keeper import PortKeeper
from cluster.network.plan import RelayKind

if TYPE_CHECKING:
    from cluster.hosts.stacks import Snapshot

_REAP_SECONDS = 30.0
_ARM_SECONDS = 10.0
_FIRST_PROOF_SECONDS, _LAST_PROOF_SECONDS = 0.02, 0.5
_DESCRIPTORS_PER_TASK = 8
# What a forked process is to do, under which variables, in which folder, and with which umask if not its host's.
_Order = tuple[Work, Mapping[str, str], str, int | None]


class _Child:
    """One forked process, and the connection over which it is told what to do."""

    def __init__(self, forker: Forker, life: int, descriptors: list[int], order: _Order, notify: Notify) -> None:
        self.forker = forker
        self.life = life
        self.pid: int | None = None
        self.gone = threading.Event()
        self.ending = ""
        self._notify = notify
        self._breach = ""
        self._unanswered = 1
        self._lock = threading.Lock()
        self._control, theirs = Pipe()
        with theirs:
            # A thread, since an order can be larger than the pipe and the fork server may still be loading.
            self._talker = threading.Thread(target=self._talk, args=(order,), name="tfcluster-task", daemon=True)
            self._talker.start()
            forker.fork(life, [theirs.fileno(), *descriptors], self._on_notice)

    def _talk(self, order: _Order) -> None:
        with contextlib.suppress(OSError, EOFError):
            self._control.send(order)
            while order[0].is_program:
                self._notify(Notice(self.life, *self._control.recv()))

    def _on_notice(self, notice: Notice) -> None:
        if notice.kind == "spawned":
            self.pid = notice.value
        if notice.kind == "exited" and self._breach:
            notice = Notice(self.life, "lost", self._breach)
        if notice.kind in ("exited", "lost"):
            # What a program said last comes before its end.
            self._talker.join(1 if notice.kind == "lost" else _REAP_SECONDS)
            self.ending = describe_exit(notice.value) if notice.kind == "exited" else notice.value
            self._notify(notice)
            self.gone.set()
        else:
            self._notify(notice)

    def ask(self, request: object | None, timeout: float) -> str | None:
        """Send `request`, if any, and wait for all answers. Returns what went wrong, if anything did."""
        with self._lock:
            try:
                if request is not None:
                    self._control.send(request)
                    self._unanswered += 1
                while self._unanswered:
                    if not self._control.poll(timeout):
                        return f"it gave no answer in {timeout:g} s"
                    self._unanswered -= 1
                    if problem := self._control.recv():
                        return str(problem)
            except OSError, EOFError:
                self.gone.wait(_REAP_SECONDS)
                return f"it {self.ending}"
        return None

    def prove_once_it_serves(self, keeper: PortKeeper) -> None:
        """A program starts its server when it sees fit, and is killed if that one is open to strangers."""
        wait = _FIRST_PROOF_SECONDS
        # The port may be freed at any moment after the program has ended.
        with contextlib.suppress(OSError):
            while not self.gone.wait(wait):
                if keeper.has_server():
                    try:
                        keeper.prove()
                    except StartError as error:
                        # Or it has only ended since.
                        if keeper.has_server():
                            self.kill_because(str(error))
                    return
                wait = min(2 * wait, _LAST_PROOF_SECONDS)

    def kill_because(self, reason: str) -> None:
        self._breach = f"was killed: {reason}"
        self.forker.signal(self.life, signal.SIGKILL)

    def close(self) -> None:
        self._control.close()


class LocalHost:
    def __init__(self, notify: Notify, scratch_folder: str | None = None) -> None:
        self._notify = notify
        # The fork servers remove these if the owner dies.
        self._minded_folders = [scratch_folder] if scratch_folder else []
        self._tasks_folder: str | None = None
        self._forkers = hold_forkers()
        self._relays: dict[RelayKind, RelayProcess] = {}
        self._is_exposed = False
        self._used: set[Forker] = set()
        self._keepers: dict[int, PortKeeper] = {}
        self._children: dict[int, tuple[_Child, int]] = {}

    def prepare(self, loading: Loading) -> None:
        self._forker(loading)

    def _forker(self, loading: Loading) -> Forker:
        forker = self._forkers.get(loading)
        for folder in self._minded_folders:
            forker.mind_folder(folder, True)
        self._used = {forker, *(other for other in self._used if not other.ending)}
        return forker

    def reserve(self, port: int, exposed: bool) -> int:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft < min(hard, wanted := 512 + _DESCRIPTORS_PER_TASK * len(self._keepers)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * wanted), hard))
        keeper, self._is_exposed = PortKeeper(port), exposed
        self._keepers[keeper.port] = keeper
        keeper.open(exposed=exposed)
        return keeper.port

    def release(self, port: int) -> None:
        self._forget_children_on(port)
        self._keepers.pop(port).close()

    def _forget_children_on(self, port: int) -> None:
        for life, (child, child_port) in list(self._children.items()):
            if child_port == port:
                del self._children[life]
                child.close()

    def start(self, spec: TaskSpec) -> None:
        self._forget_children_on(spec.port)
        env = environment.for_task(spec, self._is_exposed)
        if spec.work.needs_scratch_folder:
            env[SCRATCH_FOLDER] = self._folder_for_tasks()
        forker, keeper = self._forker(spec.loading), self._keepers[spec.port]
        keeper.open(exposed=self._is_exposed)
        with open(spec.stdout, "ab") as stdout, open(spec.stderr, "ab") as stderr:
            descriptors = [stdout.fileno(), stderr.fileno(), keeper.socket.fileno()]
            # CUDA may load its driver through nvidia-modprobe, which is setuid.
            is_handed_connections = not (self._is_exposed or spec.gpus or spec.work.may_need_setuid)
            if keeper.guard and is_handed_connections:
                descriptors.append(keeper.guard.channel.fileno())
            order = (spec.work, env, spec.directory, spec.loading.shell.umask if spec.loading.shell else None)
            child = _Child(forker, spec.life, descriptors, order, self._notify)
        self._children[spec.life] = (child, spec.port)
        if is_handed_connections:
            keeper.on_guard_death = lambda: child.kill_because("its guard had died, and no other can serve it")
        if spec.work.is_program and not self._is_exposed:
            threading.Thread(target=child.prove_once_it_serves, args=(keeper,), daemon=True).start()

    def _folder_for_tasks(self) -> str:
        if not self._tasks_folder:
            self._tasks_folder = tempfile.mkdtemp(prefix="tfcluster-scratch-")
            self._minded_folders.append(self._tasks_folder)
        return self._tasks_folder

    def await_ready(self, life: int) -> None:
        import grpc  # noqa: F401 - loaded while the task starts rather than after it

        child, port = self._children[life]
        if problem := child.ask(None, START_SECONDS):
            raise StartError(problem)
        self._await_guarded(port)

    def _await_guarded(self, port: int) -> None:
        self._keepers[port].prove()
        await_answer(port, START_SECONDS)

    def signal(self, life: int, number: int) -> None:
        if life in self._children:
            self._children[life][0].forker.signal(life, number)

    def warn(self, life: int, number: int) -> None:
        if life in self._children:
            self._children[life][0].forker.warn(life, number)

    def activity(self, life: int) -> Activity:
        from cluster.hosts import processes

        if not (pid := self._pid(life)):
            return Activity()
        marks = {process: processes.marks(process) for process in processes.with_descendants(pid)}
        keeper = self._keepers.get(self._children.get(life, (None, 0))[1])
        return Activity(
            only_joins=any(process.pid == pid and SERVES in shown for process, shown in marks.items()),
            joins=any(shown & {SERVES, THREAD_SERVES} for shown in marks.values()),
            has_server=bool(keeper and keeper.has_server()),
            cpu_seconds=processes.cpu_seconds(marks),
            bytes_moved=processes.bytes_moved(marks),
            wakeups=processes.wakeups(marks),
        )

    def _pid(self, life: int) -> int | None:
        child, _ = self._children.get(life, (None, 0))
        return child.pid if child and not child.gone.is_set() else None

    def memory(self, life: int) -> int | None:
        from cluster.hosts import processes

        return (pid := self._pid(life)) and processes.memory(processes.with_descendants(pid))

    def snapshot(self, life: int) -> Snapshot | None:
        from cluster.hosts import stacks

        return stacks.take(pid) if (pid := self._pid(life)) else None

    def type_into_debugger(self, life: int, token: str, line: str) -> bool:
        from cluster.hosts import processes

        pid = self._pid(life)
        return bool(pid and processes.type_into_debugger(processes.with_descendants(pid), token, line))

    def gpus(self) -> list[str]:
        return usable_gpus()

    def unreachable(self, addresses: Sequence[str]) -> dict[str, str]:
        from cluster.network.reachability import unreachable

        return unreachable(addresses)

    def takes_early_calls(self) -> bool:
        return not port_filter.obstacle()

    def arm(self, life: int, faults: Mapping[int, FunctionFailure], wait: bool) -> None:
        child = self._children[life][0]
        problem = child.ask((life, faults), _ARM_SECONDS if wait else 0)
        if problem and wait and not child.gone.is_set():
            raise ClusterError(f"the task did not take the fault: {problem}")

    def graph_pass_obstacle(self) -> str | None:
        if not _graph_pass_verdict:
            forker = self._forker(Loading("library"))
            with open(os.devnull, "wb") as nowhere:
                order = (GraphPassTest(), environment.for_loading(Loading("library")), "/", None)
                child = _Child(forker, secrets.randbits(63), [nowhere.fileno()] * 2, order, lambda _: None)
            try:
                _graph_pass_verdict.append(child.ask(None, START_SECONDS))
            finally:
                _kill_all([child])
        return _graph_pass_verdict[0]

    def ask_relay(self, kind: RelayKind, request: rpc.Request) -> Any:
        if kind not in self._relays:
            self._relays[kind] = RelayProcess(kind)
        return self._relays[kind].ask(request)

    def close(self) -> None:
        for relay in self._relays.values():
            relay.close()
        children = [child for child, _ in self._children.values()]
        for forker, folder in itertools.product(self._used, self._minded_folders):
            forker.mind_folder(folder, False)
        self._forkers.release()
        _kill_all(children)
        for port in list(self._keepers):
            self.release(port)
        if self._tasks_folder:
            shutil.rmtree(self._tasks_folder, ignore_errors=True)


_graph_pass_verdict: list[str | None] = []


def _kill_all(children: list[_Child]) -> None:
    for child in children:
        child.forker.signal(child.life, signal.SIGKILL)
    for child in children:
        child.gone.wait(_REAP_SECONDS)
        child.close()
