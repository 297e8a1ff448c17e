"""Steps that put other client processes to work on the cluster, and check what became of them."""

from typing import ClassVar

from cluster.errors import ClusterError, ConfigError, unknown
from cluster.events import TaskEvent
from cluster.scenario.stage import Stage
from cluster.scenario.step import MismatchError, Name, Step
from cluster.scenario.workload import take_lock
from cluster.scenario.workload_process import WorkloadProcess
from cluster.topology.state import State

_MAX_THREADS = 256
_RELEASE_SECONDS = 30.0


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
        stage.workloads[self.name] = WorkloadProcess(stage.cluster, stage.cleanup, self.name, self.threads, self.seed)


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
