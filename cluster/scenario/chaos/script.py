"""Makes up the steps of a chaos run. They depend on the seed alone, never on what the cluster does."""

import platform
import random
from collections.abc import Callable, Iterator
from typing import Any

from cluster.scenario.stage import Roster
from cluster.topology.config import ClusterConfig, Network

# A step as a scenario file has it: one verb, with its fields.
type Action = dict[str, dict[str, Any]]
CLIENT = "client:0"
_VARIABLES_IN_PLAY = 6
_FAULTS_AT_ONCE = 3
_SPARE_TASKS = 2
_SPARE_JOB = "passing_through"
# Long enough for the workloads to count a fault as past, and to do some rounds.
_SETTLING, _WORKING = "400ms", "150ms"


def endless_script(config: ClusterConfig, seed: int, workloads: int = 0) -> Iterator[Action]:
    """`workloads` is how many other client processes may be at work at once."""
    author, written = _Author(config, random.Random(seed), workloads), 0
    while True:
        author.write_one()
        yield from author.actions[written:]
        written = len(author.actions)


class _Author:
    def __init__(self, config: ClusterConfig, chance: random.Random, workloads: int) -> None:
        self.actions: list[Action] = []
        self._chance = chance
        self._roster = Roster(config.addresses)
        self._most_tasks = len(config.addresses) + _SPARE_TASKS
        self._dead: list[str] = []
        self._variables: dict[str, str] = {}
        self._faults: list[str] = []
        self._workloads: list[str] = []
        self._most_workloads = workloads
        self._functions: set[str] = set()
        self._fault_verbs = ["fail_graph_pass" if platform.machine() == "x86_64" else "fail_kernel"]
        self._fault_verbs += ["pause"] * 3 * (not config.in_process)
        self._fault_verbs += ["partition", "partition", "delay", "fail_rpc", "reset_connections"] * (
            config.network is not Network.TRUSTED
        )

    def write_one(self) -> None:
        moves: list[tuple[Callable[[], None], int]] = [
            (self._create, 7),
            (self._write, 25),
            (self._check, 25),
            (self._copy, 8),
            (self._call, 10),
            (self._change_membership, 5),
            (self._revive, 8 * len(self._dead)),
            (self._inject, 8 * (len(self._faults) < _FAULTS_AT_ONCE)),
            (self._undo, 8 * len(self._faults)),
            (self._start_workload, 3 * (self._most_workloads - len(self._workloads))),
            (self._stop_workload, int(len(self._workloads) > self._most_workloads // 2)),
            (self._churn, len(self._workloads)),
        ]
        (move,) = self._chance.choices([move for move, _ in moves], [weight for _, weight in moves])
        move() if self._variables else self._create()

    def _add(self, verb: str, **fields: Any) -> None:
        self.actions.append({verb: fields})

    def _fresh(self, prefix: str) -> str:
        return f"{prefix}{len(self.actions) + 1}"

    def _task(self) -> str:
        return str(self._chance.choice(self._roster.current))

    def _variable(self) -> str:
        return self._chance.choice(list(self._variables)[-_VARIABLES_IN_PLAY:])

    def _number(self) -> int:
        # Large, so that two different histories all but never end in the same value.
        return self._chance.randrange(1, 10**9)

    def _create(self) -> None:
        name, task = self._fresh("v"), self._task()
        if task not in self._dead:
            self._variables[name] = task
        self._add("variable", name=name, value=self._number(), dtype="int64", task=task)

    def _write(self) -> None:
        self._add(self._chance.choice(["assign", "assign_add"]), name=self._variable(), value=self._number())

    def _check(self) -> None:
        self._add("expect", name=self._variable())

    def _copy(self) -> None:
        self._add("copy", name=(name := self._fresh("t")), source=self._variable(), task=self._task())
        self._add("expect", name=name)

    def _call(self) -> None:
        task = self._task()
        name = f"add_twice_via_{task.replace(':', '_')}"
        if name not in self._functions:
            self._functions.add(name)
            double = {"op": {"name": "twice", "type": "AddV2", "inputs": ["amount", "amount"], "task": task}}
            steps = [double, {"assign_add": {"name": "target", "source": "twice"}}]
            self._add("function", name=name, inputs=["target", "amount"], steps=steps)
        caller = {"task": self._task()} if self._chance.random() < 0.4 else {}
        self._add(
            "call", function=name, inputs=[self._variable(), {"value": self._number(), "dtype": "int64"}], **caller
        )

    def _change_membership(self) -> None:
        task, count = self._task(), len(self._roster.current)
        verb = self._chance.choice(
            ["kill", "restart", "replace", "add" if count < self._most_tasks else "remove", "remove"]
        )
        if verb == "add":
            self._roster.add(job := task.partition(":")[0])
            self._add("add", job=job)
        elif verb != "remove" or count > 2:
            self._dead = [other for other in self._dead if other != task] + [task] * (verb == "kill")
            self._roster.current = [other for other in self._roster.current if (verb, other) != ("remove", task)]
            self._add(verb, task=task)
            self._forget_variables_on(task)

    def _revive(self) -> None:
        self._add(self._chance.choice(["restart", "replace"]), task=self._dead.pop(0))

    def _inject(self) -> None:
        verb, name = self._chance.choice(self._fault_verbs), self._fresh("fault")
        source, target = self._chance.sample([CLIENT, *map(str, self._roster.current)], 2)
        link = {"source": source, "target": target}
        if verb == "reset_connections":
            self._add(verb, **link)
            return
        fields: dict[str, Any] = {"task": self._task()}
        if verb == "partition":
            fields = {**link, "one_way": self._chance.random() < 0.3}
        elif verb == "delay":
            fields = {**link, "seconds": "3ms"}
        elif verb == "fail_rpc":
            method = self._chance.choice(["Enqueue", "RecvTensor", "RunComponentFunction", "UpdateContext"])
            fields |= {"method": method, "times": self._chance.randint(1, 3)}
        self._faults.append(name)
        self._add(verb, name=name, **fields)

    def _undo(self) -> None:
        self._add("undo", name=self._faults.pop(self._chance.randrange(len(self._faults))))

    def _start_workload(self) -> None:
        self._workloads.append(name := self._fresh("workload"))
        self._add("start_workload", name=name, threads=self._chance.choice([4, 8, 16]), seed=self._number())

    def _stop_workload(self) -> None:
        self._calm_down()
        name = self._workloads.pop(self._chance.randrange(len(self._workloads)))
        self._add("stop_workload", name=name, kill=self._chance.random() < 0.6)

    def _calm_down(self) -> None:
        while self._faults:
            self._undo()
        while self._dead:
            self._revive()

    def _churn(self) -> None:
        """Change the cluster under the workloads while no fault is in force, so that nothing excuses an error."""
        self._calm_down()
        self._add("sleep", seconds=_SETTLING)
        self._roster.add(_SPARE_JOB)
        self._add("add", job=_SPARE_JOB)
        self._add("sleep", seconds=_WORKING)
        self._add("remove", task=str(self._roster.current.pop()))
        self._add("restart", task=(task := self._task()))
        self._forget_variables_on(task)
        self._add("sleep", seconds=_WORKING)

    def _forget_variables_on(self, task: str) -> None:
        """What was lost is checked once, and then makes room for variables that are still there."""
        for name in [name for name, home in self._variables.items() if home == task]:
            self._add("expect", name=name)
            del self._variables[name]
