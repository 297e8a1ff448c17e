import itertools
import os
import random
import signal

import pytest
import yaml
from support import ROOT, cli, write

from cluster import Tensor, Variable
from cluster.events import History, StepFinished
from cluster.scenario.chaos.explore import shrink, try_script
from cluster.scenario.chaos.script import endless_script
from cluster.scenario.runner import run_scenario
from cluster.scenario.scenario import Scenario
from cluster.scenario.workload import _Workload
from cluster.topology.config import ClusterConfig

CONFIG = ClusterConfig.from_job_options(["worker=2", "ps=1"])


@pytest.mark.parametrize(
    ("seed", "workloads"),
    [(3, 0), (19, 0), *(pytest.param(seed, 3, marks=pytest.mark.slow) for seed in (*range(7), 29))],
)
def test_seed_passes(seed, workloads):
    trial = try_script(CONFIG, endless_script(CONFIG, seed, workloads), 200, "", history := History())
    assert trial.ok, (
        f"{[event.failure for event in history.events if getattr(event, 'failure', None)]}\n{trial.to_yaml()}"
    )
    assert len(trial.steps) == 200


def test_steps_depend_on_the_seed_alone():
    first, again, other = (list(itertools.islice(endless_script(CONFIG, seed, 3), 300)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.slow
def test_saved_run_is_an_ordinary_scenario(tmp_path):
    cli("chaos", "--seed", 5, "--steps", 60, "--save", tmp_path / "run.yaml", "--report", tmp_path / "run.html")
    assert "60 steps" in cli("check", tmp_path / "run.yaml").stdout
    assert "chaos seed 5" in (tmp_path / "run.html").read_text()


@pytest.mark.slow
def test_planted_lost_write_is_caught_shrunk_and_saved(tmp_path, monkeypatch):
    path, assign = tmp_path / "lost.yaml", Variable.assign
    with monkeypatch.context() as patch:
        patch.setattr(Variable, "assign", lambda self, value: None if value % 2 else assign(self, value))
        trial = try_script(CONFIG, endless_script(CONFIG, 1), 200, "", History())
        assert not trial.ok
        smallest = shrink(trial, lambda _: None)
        assert [next(iter(step)) for step in smallest.steps] in (
            ["variable", "assign", "expect"],
            ["variable", "assign", "copy", "expect"],
        )
        path.write_text(smallest.to_yaml())
        assert not run_scenario(Scenario.load(str(path)), History())
    assert run_scenario(Scenario.load(str(path)), History())


def test_a_run_saved_in_format_1_still_passes_and_its_seed_gives_the_same_steps():
    path = ROOT / "tests/scenario/saved_chaos_v1.yaml"
    assert run_scenario(Scenario.load(str(path)), History())
    saved = [step["variable"] for step in yaml.safe_load(path.read_text())["steps"] if "variable" in step]
    made = [action["variable"] for action in itertools.islice(endless_script(CONFIG, 11), 300) if "variable" in action]
    assert len(saved) > 5 and made[: len(saved)] == saved


def test_a_workload_reports_a_crashed_task(start, tmp_path):
    cluster = start({"worker": 2}, name="crashing")
    path = write(
        tmp_path / "s.yaml",
        "steps: [start_workload: w, {wait_for_log: {task: worker:1, text: x-x}, raises: UNAVAILABLE}]",
    )

    def crash(event):
        if isinstance(event, StepFinished) and event.number == 1:
            os.kill(cluster.tasks["worker:1"].pid, signal.SIGSEGV)

    assert not run_scenario(Scenario.load(str(path), cluster), history := History(crash), cluster=cluster)
    assert [event.failure.got for event in history.events if getattr(event, "failure", None)] == [
        "it was killed by SIGSEGV"
    ]


def test_a_workload_sees_a_wrong_value(start, monkeypatch):
    workload, to = _Workload(start({"worker": 2}), "w"), Tensor.to
    monkeypatch.setattr(Tensor, "to", lambda self, task: to(workload._client.op("Neg", self), task))
    workload.work(random.Random(1))
    assert "a copy gave [" in workload.violations[0]
