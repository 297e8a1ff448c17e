"""Runs a chaos script, and shrinks it if the model is violated."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from cluster.events import History
from cluster.scenario.chaos.model import Model
from cluster.scenario.chaos.script import Action
from cluster.scenario.runner import performing
from cluster.scenario.saving import to_yaml
from cluster.scenario.scenario import Entry, Scenario
from cluster.topology.config import ClusterConfig, Network

SHRINK_SECONDS = 120.0


@dataclass(frozen=True)
class Trial:
    """`steps` are those that ran, each with what the model allowed it. The last one is the violation, if any."""

    config: ClusterConfig
    actions: list[Action]
    steps: list[dict[str, Any]]
    ok: bool

    def to_yaml(self) -> str:
        return to_yaml(self.config.to_plain(), self.steps)


def try_script(config: ClusterConfig, actions: Iterable[Action], limit: int, title: str, history: History) -> Trial:
    """Run up to `limit` steps. An action on something that a fault kept from being made is passed over."""
    if config.network is Network.DIRECT:
        config = config.with_options(network=Network.PROXIED)
    model, ran, steps, ok = Model(), [], list[dict[str, Any]](), True
    with performing(Scenario(title, config, []), history, planned_steps=limit) as performer:
        cluster = performer.stage.cluster
        for action in _ending_workloads(actions, model, lambda: limit - len(steps)):
            if step := model.expectation(action, cluster.state):
                ran.append(action)
                steps.append(step)
                # In the saved file, two lines come before the first step.
                if not (ok := performer.perform(Entry.parse(step, line=len(steps) + 2))):
                    break
                model.learn(action, performer.result, performer.error, cluster.state)
    return Trial(config, ran, steps, ok)


def _ending_workloads(actions: Iterable[Action], model: Model, room: Callable[[], int]) -> Iterator[Action]:
    """The actions that there is `room` for. The last steps undo all faults, and hear what each workload found."""
    for action in actions:
        to_end = len(model.workloads) + ("start_workload" in action)
        if room() > to_end + bool(to_end):
            yield action
        elif model.workloads or not room():
            break
    if model.workloads and room() > len(model.workloads):
        yield {"undo": {}}
    yield from [{"stop_workload": {"name": name}} for name in model.workloads]


def shrink(trial: Trial, progress: Callable[[int], None], seconds: float = SHRINK_SECONDS) -> Trial:
    """Drop ever smaller runs of steps for as long as a violation remains, each try on a new cluster."""
    give_up = time.monotonic() + seconds
    size = len(trial.actions)
    while size > 1:
        size = (size + 1) // 2
        end = len(trial.actions) - 1
        while end > 0 and time.monotonic() < give_up:
            start = max(end - size, 0)
            rest = trial.actions[:start] + trial.actions[end:]
            shorter = try_script(trial.config, rest, 2 * len(rest) + 1, "", History())
            if not shorter.ok:
                trial = shorter
                progress(len(trial.actions))
            end = min(start, len(trial.actions) - 1)
    return trial
