"""What steps act on: while a scenario is checked, and while it runs."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import re
import secrets
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from cluster.control.cluster import Cluster
from cluster.control.fault import Fault
from cluster.errors import CallError, ClusterError, ConfigError, unknown, within
from cluster.events import History
from cluster.topology.config import ClusterConfig
from cluster.topology.names import TaskName
from cluster.topology.numbering import Numbering, client_name

if TYPE_CHECKING:
    from cluster.client.client import Client
    from cluster.client.session.session import Session
    from cluster.control.programs.output import Output
    from cluster.control.programs.run import Run
    from cluster.control.programs.tripwire import Tripwire
    from cluster.scenario.workload_process import WorkloadProcess


class Roster:
    """The tasks and clients that a scenario will have at each step, numbered as a cluster numbers them.

    `known` keeps those that are gone too.
    """

    def __init__(self, tasks: Iterable[TaskName], removed: Iterable[TaskName] = ()) -> None:
        self.current = list(tasks)
        self.known = dict.fromkeys([*self.current, *removed])
        self.clients: list[TaskName] = []
        self._numbering = Numbering(self.known)

    def add(self, job: str) -> None:
        self.current.append(self._numbering.next_task(job, self.clients))
        self.known[self.current[-1]] = None

    def enlist(self, tasks: Sequence[TaskName]) -> None:
        self._numbering.take(tasks)
        self.current += [task for task in tasks if task not in self.current]
        self.known |= dict.fromkeys(tasks)

    def admit(self, name: TaskName | None) -> TaskName:
        self.clients.append(client_name(name, self.current, self.clients))
        self.known[self.clients[-1]] = None
        return self.clients[-1]

    def dismiss(self, name: TaskName) -> None:
        if name in self.clients:
            self.clients.remove(name)

    def switched_to(self, tasks: Iterable[TaskName]) -> Roster:
        roster = Roster(tasks)
        roster.known |= self.known
        return roster


class Stage:
    cluster: Cluster
    roster: Roster

    def __init__(self, config: ClusterConfig, folder: str, asynchronous: bool = False) -> None:
        self.config = config
        self.folder = folder
        self.asynchronous = asynchronous
        self.history = History()
        self.timeout: float | None = None
        self.position: tuple[str | int, ...] = ()
        self.values: dict[str, Any] = {}
        self.faults: dict[str, list[Fault]] = {}
        self.clients: dict[str, Client] = {}
        self.current_client: Client | None = None
        # While checking: the name that each client asked for, which it keeps in another cluster.
        self.wanted_names: dict[TaskName, TaskName | None] = {}
        self.workloads: dict[str, WorkloadProcess | None] = {}
        self.needs_name = False
        self.cleanup = contextlib.ExitStack()
        # Launches that nobody has waited for.
        self.unawaited_runs: list[Run] = []
        self.last_run: Run | None = None
        self.sidecars: Collection[str] = ()
        # For each task, its log files from before the last launch.
        self.earlier_logs: dict[TaskName, int] = {}
        self.has_launched = False
        self.is_attached = False
        self.output: Output | None = None
        # What holds the programs still for the next step.
        self.tripwire: Tripwire | None = None
        self.fault_seconds: float | None = None
        self.kept: dict[str, Any] = {}

    @property
    def client(self) -> Client:
        return self.current_client or self.connect()

    def new_cluster(self, config: ClusterConfig, log_dir: str | None = None) -> Cluster:
        name = f"scenario-{secrets.token_hex(4)}" if self.needs_name else None
        return Cluster(config, name=name, history=self.history, log_dir=log_dir)

    def connect(self, **options: Any) -> Client:
        self.current_client = self._new_client(**options)
        self.clients[self.current_client.name] = self.current_client
        return self.current_client

    def _new_client(self, **options: Any) -> Client:
        client = self.cluster.connect(asynchronous=self.asynchronous, **options)
        self.cleanup.callback(lambda: self.session_of(client).close(leave=self.cluster._lifetime.outlives_clients))
        return client

    @staticmethod
    def session_of(client: Client) -> Session:
        # Not at the top, since a scenario with no client starts sooner without it.
        from cluster.client.client import session_of

        return session_of(client)

    @functools.cached_property
    def scratch_folder(self) -> str:
        return self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tfcluster-", ignore_cleanup_errors=True))

    def renew_scratch_folder(self) -> None:
        vars(self).pop("scratch_folder", None)

    def with_scratch(self, text: str) -> str:
        return text.replace("{scratch}", self.scratch_folder) if "{scratch}" in text else text

    def new_tripwire(self, folder: str | None = None, speaker: TaskName | None = None) -> Tripwire:
        from cluster.control.programs.tripwire import Tripwire

        assert self.cluster._lifetime.owner
        return Tripwire(self.cluster._lifetime.owner, folder, speaker)

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        """Unless the scenario has ended by then."""

        def act() -> None:
            with contextlib.suppress(ClusterError):
                action()

        timer = threading.Timer(seconds, act)
        timer.daemon = True
        self.cleanup.callback(timer.cancel)
        timer.start()

    def path(self, relative: str) -> str:
        return os.path.join(self.folder, relative)

    @staticmethod
    def node_name(name: str) -> str:
        """A value's name is also its node's, so that `fail_graph_pass` can single it out."""
        return re.sub(r"[^A-Za-z0-9_./-]|^[_/-]", ".", name)

    def get(self, name: str, kind: type | tuple[type, ...] = object, description: str = "") -> Any:
        if name not in self.values:
            raise ConfigError(unknown("name", name, self.values))
        if not isinstance(self.values[name], kind):
            raise ConfigError(f"{name!r} is not {description}")
        return self.values[name]

    def put(self, names: Sequence[str], result: Any) -> None:
        """With no names, the result is dropped."""
        results = result if isinstance(result, tuple | list) else () if result is None else (result,)
        if names and len(names) != len(results):
            raise CallError(f"there are {len(results)} results for {len(names)} names")
        self.values.update(zip(names, results, strict=False))

    def scope(self, values: dict[str, Any]) -> Stage:
        """For the body of a function, whose names are its own."""
        inner = copy.copy(self)
        inner.values = values
        return inner


class CheckingStage(Stage):
    def __init__(self, config: ClusterConfig, folder: str, roster: Roster) -> None:
        super().__init__(config, folder)
        self.roster = roster
        self.scratch_folder = ""
        self._unclaimed: TaskName | None = roster.admit(None)

    def _new_client(self, name: object = None, **_: Any) -> Client:
        from cluster.client.client import rehearse

        first, self._unclaimed = self._unclaimed, None
        wanted = None if name is None else TaskName.parse(name)
        with within("name"):
            own = first or self.roster.admit(wanted)
        self.wanted_names[own] = wanted
        return rehearse(own, lambda: [*self.roster.current, own])
