"""What each step of a chaos run is allowed to do.

An acknowledged write is there. A value whose task has died raises. A write of unknown outcome may take effect at
any later time, or never. Work that no fault touches succeeds.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cluster.errors import RemoteError
from cluster.faults.delay import Delay
from cluster.faults.pause import Pause
from cluster.scenario.chaos.script import CLIENT, Action
from cluster.topology.names import TaskName
from cluster.topology.state import ClusterState, State

_UNKNOWN_WRITES_KEPT = 5
_STALLED_TIMEOUT, _PATIENT_TIMEOUT = "50ms", "30s"
_UNDER_FAULT = ["UNAVAILABLE", "DEADLINE_EXCEEDED", "INTERNAL"]
_LOST = ["UNAVAILABLE", "FAILED_PRECONDITION"]


class _Write(NamedTuple):
    is_addition: bool
    amount: int

    def on(self, value: int) -> int:
        return self.amount + value * self.is_addition


# A value, and the unknown writes that have not happened on the way to it.
_World = tuple[int, tuple[_Write, ...]]


@dataclass
class _Held:
    task: TaskName
    life: int
    worlds: set[_World]

    def advance(self) -> set[int]:
        """Let unknown writes happen, in any order. Returns the values that are possible now."""
        waiting = list(self.worlds)
        while waiting:
            value, unknown = waiting.pop()
            later = {(write.on(value), unknown[:i] + unknown[i + 1 :]) for i, write in enumerate(unknown)} - self.worlds
            self.worlds |= later
            waiting += later
        return {value for value, _ in self.worlds}

    def write(self, write: _Write, acknowledged: bool) -> None:
        self.advance()
        self.worlds = {
            (write.on(value), unknown) if acknowledged else (value, (*unknown, write)[-_UNKNOWN_WRITES_KEPT:])
            for value, unknown in self.worlds
        }


class Model:
    def __init__(self) -> None:
        self.workloads: list[str] = []
        self._held: dict[str, _Held] = {}
        self._functions: dict[str, TaskName] = {}
        self._faults: set[str] = set()
        # Tasks that a fault elsewhere may still hold up: newcomers not yet taken in, and those with a write under way.
        self._held_up: set[TaskName] = set()

    def expectation(self, action: Action, state: ClusterState) -> dict[str, Any] | None:
        """The step with what it may do written in, or None if it refers to something that was never made."""
        ((verb, fields),) = action.items()
        if not state.faults:
            self._held_up.clear()
        places = [fields[key] for key in ("task", "source", "target") if ":" in str(fields.get(key))]
        if any(place not in (*state.tasks, CLIENT) for place in places):
            return None
        if verb == "pause" and state.tasks[fields["task"]].state is State.DEAD:
            return None
        if verb == "undo" and "name" in fields and fields["name"] not in self._faults:
            return None
        if verb == "stop_workload" and fields["name"] not in self.workloads:
            return None
        if verb not in ("variable", "assign", "assign_add", "expect", "copy", "call"):
            return dict(action)
        held = self._held.get(_subject(verb, fields))
        if (held is None and verb != "variable") or (verb == "call" and fields["function"] not in self._functions):
            return None
        involved = {
            *places,
            *([held.task] if held else []),
            *([self._functions[fields["function"]]] if verb == "call" else []),
        }
        step: dict[str, Any] = {
            verb: {**fields, "one_of": sorted(held.advance())} if held and verb == "expect" else fields
        }
        return step | self._modifiers(involved, held, state)

    def _modifiers(self, involved: set[TaskName], held: _Held | None, state: ClusterState) -> dict[str, Any]:
        faults = [
            fault for fault in state.faults.values() if not isinstance(fault, Delay) and involved & set(fault.tasks)
        ]
        paused = [fault for fault in state.faults.values() if isinstance(fault, Pause)]
        may_stall = any(fault in faults for fault in paused) or bool(paused and involved & self._held_up)
        troubles = _UNDER_FAULT if faults or involved & self._held_up else []
        if not involved <= state.tasks.keys():
            allowed = ["INVALID_ARGUMENT", *_LOST, *troubles]
        elif held and state.tasks[held.task].life != held.life:
            allowed = _LOST + troubles
        elif any(state.tasks[task].state is State.DEAD for task in involved):
            allowed = ["UNAVAILABLE", *troubles]
        else:
            allowed = ["OK", *troubles] if troubles else []
        timeout = _STALLED_TIMEOUT if may_stall else _PATIENT_TIMEOUT
        return {"timeout": timeout} | ({"raises": list(dict.fromkeys(allowed))} if allowed else {})

    def learn(self, action: Action, result: str | None, error: Exception | None, state: ClusterState) -> None:
        ((verb, fields),) = action.items()
        held = self._held.get(_subject(verb, fields))
        if held and verb in ("assign", "assign_add", "call"):
            amount = 2 * fields["inputs"][1]["value"] if verb == "call" else fields["value"]
            if error is None or (isinstance(error, RemoteError) and error.outcome_unknown):
                held.write(_Write(verb != "assign", amount), acknowledged=error is None)
            if error:
                self._held_up.add(held.task)
        elif error:
            return
        elif verb in ("variable", "copy"):
            values = held.advance() if held and verb == "copy" else {fields["value"]}
            task = fields["task"]
            self._held[fields["name"]] = _Held(task, state.tasks[task].life, {(value, ()) for value in values})
        elif held and verb == "expect":
            held.advance()
            held.worlds = {world for world in held.worlds if str(world[0]) == result}
        elif verb == "function":
            self._functions[fields["name"]] = fields["steps"][0]["op"]["task"]
        elif verb in ("add", "restart", "replace"):
            self._held_up.add(TaskName(str(result).partition(" ")[0]))
        elif verb == "start_workload":
            self.workloads.append(fields["name"])
        elif verb == "stop_workload":
            self.workloads.remove(fields["name"])
        elif "name" in fields:
            self._faults.add(fields["name"])


def _subject(verb: str, fields: dict[str, Any]) -> str:
    """The name of the value that a step acts on."""
    return str(fields["inputs"][0] if verb == "call" else fields.get("source" if verb == "copy" else "name"))
