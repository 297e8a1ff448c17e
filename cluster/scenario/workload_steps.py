"""Steps that put other client processes to work on the cluster, and check what became of them."""

from __future__ import annotations

import contextlib
import socket
from multiprocessing.connection import Connection
from typing import Any, ClassVar

from cluster.errors import ClusterError, ConfigError, unknown
from cluster.events import TaskEvent
from cluster.hosts.host import describe_exit
from cluster.scenario.stage import Stage
from cluster.scenario.step import MismatchError, Name, Step
from cluster.scenario.workload import take_lock
from cluster.spawn import Helper, helper_command
from cluster.topology.state import State

_MAX_THREADS = 256
_RELEASE_SECONDS = 30.0


class WorkloadProcess:
    def __init__(self, stage: Stage, *order: object) -> None:
        self.cluster = stage.cluster
        ours, theirs = socket.socketpair()
        ours.settimeout(None)
        self._helper = Helper(helper_command("cluster.scenario.workload"), theirs)
        self._channel = stage.cleanup.enter_context(Connection(ours.detach()))
        stage.cleanup.callback(self.kill)
        self.ask((self.cluster.name, *order))

    def ask(self, request: object) -> Any:
        with contextlib.suppress(ConnectionError, EOFError):
            self._channel.send(request)
            return self._channel.recv()
        last_words = self._helper.reap()
        raise ClusterError(f"The workload's process {describe_exit(self._helper.process.returncode)}. {last_words}")

    def kill(self) -> None:
        if self._helper.process.returncode is None:
            self._helper.process.kill()
            self._helper.reap()


class StartWorkload(Step, frozen=True):
    """Start a client process whose threads copy, call functions, share variables, wait on queues and cancel."""

    needs_name: ClassVar[bool] = True

    name: Name
    threads: int = 8
    seed: int = 0

    def check(self, stage: Stage) -> None:
        if not 1 <= self.threads <= _MAX_THREADS:
            raise ConfigError(f"threads lies between 1 and {_MAX_THREADS}; got {self.threads}", "threads")
        if self.name in stage.workloads:
            raise ConfigError(f"a workload named {self.name!r} is running already", "name")
        stage.workloads[self.name] = None

    def run(self, stage: Stage) -> None:
        stage.workloads[self.name] = WorkloadProcess(stage, self.name, self.threads, self.seed)


class StopWorkload(Step, frozen=True):
    """End a workload. Fails if it met a wrong value or an error that no fault explains, or if a task has crashed.

    With `kill` it gets SIGKILL instead, and the tasks must let go of its locks.
    """

    name: Name
    kill: bool = False

    def check(self, stage: Stage) -> None:
        if self.name not in stage.workloads:
            raise ConfigError(unknown("workload", self.name, stage.workloads))
        del stage.workloads[self.name]

    def run(self, stage: Stage) -> str | None:
        if not (process := stage.workloads.pop(self.name, None)):
            raise ClusterError(f"the workload {self.name} did not start")
        rounds, violations = (0, []) if self.kill else process.ask("stop")
        process.kill()
        for event in process.cluster.events:
            if isinstance(event, TaskEvent) and event.change == "died":
                raise MismatchError(f"the life of {event.task}", "that it runs until it is told", f"it {event.detail}")
        if violations:
            raise MismatchError(f"the work of {self.name}", "no violation", violations[0])
        state = stage.cluster.state
        if self.kill and not state.faults:
            with stage.cluster.connect(timeout=_RELEASE_SECONDS) as client:
                for task in state.tasks.values():
                    if task.state is State.RUNNING and not task.is_program:
                        take_lock(client, self.name, task.name)
        return None if self.kill else f"{rounds} rounds"


WORKLOAD_STEPS: tuple[type[Step], ...] = (StartWorkload, StopWorkload)
