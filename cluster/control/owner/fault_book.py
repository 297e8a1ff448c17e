"""Which faults are in force, and putting each into effect where it belongs."""

from __future__ import annotations

import signal

from cluster.control.owner.state_store import StateStore
from cluster.control.owner.supervisor import Slot, Supervisor
from cluster.errors import ClusterError, Code, ConfigError, RemoteError
from cluster.events import FaultEvent, History
from cluster.topology.faults import (
    CANNOT_PAUSE,
    AnyFault,
    FunctionFailure,
    GraphPassFailure,
    NetworkFault,
    Pause,
    TaskFault,
)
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
        supervisor.on_unpaused = self.forget_pauses

    def inject(self, fault_id: int, fault: AnyFault) -> None:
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

    def forget_pauses(self, task: TaskName) -> None:
        """A pause ends with the process. Other faults belong to the task's name, and outlive it."""
        for fault_id, fault in self._store.state.faults.items():
            if fault == Pause(task):
                self._set(fault_id, fault, active=False)

    def _check(self, fault: AnyFault) -> None:
        if isinstance(fault, NetworkFault) and not self._supervisor.fabric.is_proxied:
            raise ConfigError(NEEDS_PROXY)
        if isinstance(fault, Pause | FunctionFailure):
            known_task(fault.task, self._supervisor.slots)
        if isinstance(fault, Pause):
            if self._in_process:
                raise ConfigError(CANNOT_PAUSE)
            if (task := self._supervisor.slots[fault.task].life.task).state is State.DEAD:
                raise RemoteError(f"{task.name} cannot be paused: it {task.ending}.", Code.UNAVAILABLE, task.name)
        if isinstance(fault, FunctionFailure) and self._supervisor.slots[fault.task].launch:
            raise ConfigError(f"{fault.task} runs a program; only a plain server takes this fault")
        if isinstance(fault, GraphPassFailure) and (
            obstacle := self._supervisor.slots[fault.task].site.host.graph_pass_obstacle()
        ):
            raise ClusterError(
                f"fail_graph_pass does not work with this TensorFlow build (its self-test failed: {obstacle}). "
                "fail_kernel fails the same functions in the same task, a step later."
            )

    def _set(self, fault_id: int, fault: AnyFault, active: bool) -> None:
        with self._store.changed:
            faults = self._store.state.faults
            # The end of a paused task lifts its pause from another thread.
            if active == (fault_id in faults):
                return
            others = {key: other for key, other in faults.items() if key != fault_id}
            self._store.publish(faults=others | {fault_id: fault} if active else others)
            self._history.note(FaultEvent(fault_id=fault_id, description=str(fault), tasks=fault.tasks, active=active))

    def _enforce(self, changed: AnyFault) -> None:
        faults = self._store.state.faults
        if isinstance(changed, NetworkFault):
            self._supervisor.fabric.impose({key: f for key, f in faults.items() if isinstance(f, NetworkFault)})
        elif isinstance(changed, TaskFault) and (slot := self._supervisor.slots.get(changed.task)):
            self.hold(slot, changed in faults.values()) if isinstance(changed, Pause) else self.arm(slot, always=True)

    def hold(self, slot: Slot, paused: bool) -> None:
        life, wanted = slot.life, State.PAUSED if paused else State.RUNNING
        if not life.is_over and life.task.state is not wanted:
            slot.site.host.signal(life.task.life, signal.SIGSTOP if paused else signal.SIGCONT)
            if not self._store.wait_for(lambda: life.is_over or life.task.state is wanted, _SIGNAL_SECONDS):
                raise ClusterError(f"{slot.name} is not {wanted} after {_SIGNAL_SECONDS:g} s")
            if not paused:
                self.arm(slot)

    def arm(self, slot: Slot, always: bool = False) -> None:
        faults = {
            fault_id: fault
            for fault_id, fault in self._store.state.faults.items()
            if isinstance(fault, FunctionFailure) and fault.task == slot.name
        }
        task = slot.life.task
        if (faults or always) and not (slot.life.is_over or task.is_program):
            slot.site.host.arm(task.life, faults, task.state is State.RUNNING)
