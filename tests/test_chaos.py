import itertools

import pytest
from support import cli

from cluster import Variable
from cluster.events import History
from cluster.scenario.chaos.explore import shrink, try_script
from cluster.scenario.chaos.script import endless_script
from cluster.scenario.runner import run_scenario
from cluster.scenario.scenario import Scenario
from cluster.topology.config import ClusterConfig

CONFIG = ClusterConfig.from_job_options(["worker=2", "ps=1"])


@pytest.mark.parametrize("seed", [3, 19, 29])
def test_seed_passes(seed):
    trial = try_script(CONFIG, endless_script(CONFIG, seed), 200, "", History())
    assert trial.ok, trial.to_yaml()
    assert len(trial.steps) == 200


def test_steps_depend_on_the_seed_alone():
    first, again, other = (list(itertools.islice(endless_script(CONFIG, seed), 300)) for seed in (1, 1, 2))
    assert first == again != other


def test_saved_run_is_an_ordinary_scenario(tmp_path):
    cli("chaos", "--seed", 5, "--steps", 60, "--save", tmp_path / "run.yaml", "--report", tmp_path / "run.html")
    assert "60 steps" in cli("check", tmp_path / "run.yaml").stdout
    assert "chaos seed 5" in (tmp_path / "run.html").read_text()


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
