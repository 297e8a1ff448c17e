"""Which faults are in force, and the means by which they take effect."""

import signal

from cluster.control.owner.state_store import StateStore
from cluster.control.owner.supervisor import Supervisor
from cluster.errors import ClusterError, ConfigError
from cluster.events import FaultEvent, History
from cluster.faults.function_failure import FunctionFailure
from cluster.topology.fault_kind import FaultKind
from cluster.topology.names import TaskName, known_task
from cluster.topology.state import State

_SIGNAL_SECONDS = 10.0
NEEDS_PROXY = 'network faults need the proxy: start the cluster with network="proxied" (--network proxied)'


class FaultBook:
    def __init__(self, supervisor: Supervisor, store: StateStore, history: History, in_process: bool) -> None:
        self._supervisor = supervisor
        self._store = store
        self._history = history
        self._in_process = in_process
        supervisor.on_unpaused = self._forget_those_of_the_process

    def inject(self, fault_id: int, fault: FaultKind) -> None:
        self._check(fault)
        self._set(fault_id, fault, active=True)
        try:
            self._enforce(fault)
            # Again, for a task that died meanwhile.
            self._check(fault)
        except BaseException:
            self.undo(fault_id)
            raise

    def undo(self, fault_id: int) -> None:
        if fault := self._store.state.faults.get(fault_id):
            self._set(fault_id, fault, active=False)
            self._enforce(fault)

    def _forget_those_of_the_process(self, task: TaskName) -> None:
        for fault_id, fault in self._store.state.faults.items():
            if fault.ends_with_process and task in fault.tasks:
                self._set(fault_id, fault, active=False)

    def _check(self, fault: FaultKind) -> None:
        if not fault.needs_proxy:
            for task in fault.tasks:
                known_task(task, self._supervisor.slots)
        elif not self._supervisor.fabric.is_proxied:
            raise ConfigError(NEEDS_PROXY)
        fault.check_config(self._in_process)
        fault.check(self)

    def _set(self, fault_id: int, fault: FaultKind, active: bool) -> None:
        with self._store.changed:
            faults = self._store.state.faults
            # The end of a paused task lifts its pause from another thread.
            if active == (fault_id in faults):
                return
            others = {key: other for key, other in faults.items() if key != fault_id}
            self._store.publish(faults=others | {fault_id: fault} if active else others)
            self._history.note(FaultEvent(fault_id=fault_id, description=str(fault), tasks=fault.tasks, active=active))

    def _enforce(self, fault: FaultKind) -> None:
        # It is still in force if an equal one is.
        fault.enforce(self, fault in self._store.state.faults.values())

    def rearm(self, task: TaskName) -> None:
        """For a task that has just started or resumed."""
        if self._function_faults(task):
            self.arm(task)

    def _function_faults(self, task: TaskName) -> dict[int, FunctionFailure]:
        faults = self._store.state.faults.items()
        return {key: fault for key, fault in faults if isinstance(fault, FunctionFailure) and fault.task == task}

    # The `Means` of faults

    def ending_of(self, task: TaskName) -> str | None:
        status = self._supervisor.slots[task].life.task
        return status.ending if status.state is State.DEAD else None

    def runs_program(self, task: TaskName) -> bool:
        return bool(self._supervisor.slots[task].program)

    def graph_pass_obstacle(self, task: TaskName) -> str | None:
        return self._supervisor.slots[task].site.host.graph_pass_obstacle()

    def hold(self, task: TaskName, paused: bool) -> None:
        if not (slot := self._supervisor.slots.get(task)):
            return
        life, wanted = slot.life, State.PAUSED if paused else State.RUNNING
        if not life.is_over and life.task.state is not wanted:
            slot.site.host.signal(life.task.life, signal.SIGSTOP if paused else signal.SIGCONT)
            if not self._store.wait_for(lambda: life.is_over or life.task.state is wanted, _SIGNAL_SECONDS):
                raise ClusterError(f"{task} is not {wanted} after {_SIGNAL_SECONDS:g} s")
            if not paused:
                self.rearm(task)

    def arm(self, task: TaskName) -> None:
        slot = self._supervisor.slots.get(task)
        if slot and not (slot.life.is_over or slot.life.task.is_program):
            status = slot.life.task
            slot.site.host.arm(status.life, self._function_faults(task), status.state is State.RUNNING)

    def inform_proxies(self) -> None:
        faults = self._store.state.faults.items()
        self._supervisor.fabric.impose({key: fault for key, fault in faults if fault.needs_proxy})
