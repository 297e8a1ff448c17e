import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import cli, write

from cluster import ConfigError
from cluster.scenario.scenario import Scenario
from cluster.topology.config import ClusterConfig
from cluster.topology.names import TaskName
from cluster.topology.roles import Roles

JOBS = ["worker", "evaluator", "ps", "chief", "board", "actor"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["1", "true", "a"]), inner, max_size=2),
)


@given(st.dictionaries(st.sampled_from(JOBS), st.sets(st.integers(0, 4), min_size=1), min_size=1))
def test_every_task_finds_itself_and_ranks_have_no_gaps(jobs):
    addresses = {TaskName.of(job, index): f"{job}-{index}:1" for job, indices in jobs.items() for index in indices}
    roles, ranks = Roles(sidecars=frozenset(["board"])), {}
    for task, address in addresses.items():
        config = roles.tf_config(task, addresses, {})
        assert config["cluster"][task.job][config["task"]["index"]] == address
        others = config["cluster"].keys() - {task.job}
        assert not others & {"board", "evaluator"}
        if task.job in ("chief", "worker", "ps") and "worker" in jobs:
            assert others == jobs.keys() & {"chief", "worker", "ps"} - {task.job}
        ranks[task] = int(roles.variables(task, addresses, 0)["TFCLUSTER_RANK"])
    working = {task: rank for task, rank in ranks.items() if task.job != "board"}
    assert sorted(working.values()) == list(range(len(working)))
    assert "chief" not in jobs or min(working, key=working.get).job == "chief"


def test_a_served_job_is_listed_whatever_its_name():
    addresses = {TaskName("worker:0"): "a:1", TaskName("actor:0"): "b:1"}
    assert list(Roles(served=frozenset(["actor"])).tf_config(TaskName("worker:0"), addresses, {})["cluster"]) == [
        "worker",
        "actor",
    ]


@given(json_values)
def test_the_rest_of_a_tf_config_keeps_its_types(value):
    config = ClusterConfig.from_tf_config(json.dumps({"cluster": {"a": ["localhost:1"]}, "extra": value}))
    assert json.dumps(config.passed_on) == json.dumps({"extra": value})


@pytest.mark.parametrize(
    ("text", "slip"),
    [
        ('{"cluster": {"worker": [1, 2]}, "task": {"type": "wroker", "index": 0}}', "did you mean 'worker'"),
        ('{"cluster": {"worker": [1, 2]}, "task": {"type": "worker", "index": 2}}', "choose an index from 0, 1"),
        ('{"cluster": {"worker": [1]}, "task": {"type": "worker"}}', "task: the key 'index' is missing"),
        ('{"cluster": {"worker": [1]}, "task": "worker:0"}', "task: wanted a mapping"),
        ('{"clusters": {"worker": [1]}, "task": {}, "job": {}}', "did you mean 'cluster'"),
        ('{"environment": "cloud", "task": {"type": "worker", "index": 0}}', "'cluster' is missing"),
        ('{"cluster": {"worker": 2}, "task": {}}', "belong under the key 'jobs'"),
        ('{"cluster": {"worker": [1], "ps": 1}}', "cluster.ps: in a TF_CONFIG, a job is a list"),
        ('{"cluster": {"worker": ["localhost"]}, "task": {}}', "worker.0.: 'localhost' is not an address"),
        ('{"cluster": {"worker": ["far.invalid:1", "[::1]:2"]}}', "worker:1 at .::1.:2, which is loopback"),
        ("cluster: {hosts: [alpha]}", "'jobs' is missing"),
        ("cluster: {jobs: {a: {tasks: 1, script: a.py, serve: true}}}", "only one of script"),
        ("cluster: {jobs: {a: {tasks: 1, command: 'echo \"'}}}", "no closing quotation"),
        ("cluster: {jobs: {a: {tasks: 1, memory: 512m}}}", "like 512Mi"),
    ],
)
def test_check_names_the_real_slip(text, slip, tmp_path):
    with pytest.raises(ConfigError, match=slip):
        Scenario.load(str(write(tmp_path / "c.yaml", text)), strict=True)


def test_a_manifest_carries_each_jobs_role(tmp_path):
    jobs = {
        "worker": {"tasks": 2, "script": "train.py", "args": ["$(X)"], "cpu": 4, "memory": "8Gi"},
        "ps": {"tasks": 1, "serve": True, "threads": 3},
        "evaluator": 1,
        "board": {"tasks": 1, "command": ["tensorboard"], "sidecar": True},
    }
    config = write(tmp_path / "c.json", json.dumps({"cluster": {"jobs": jobs}}))
    text = cli("manifest", config, "--image", "tf", "--grace", "2m", "--", "python", "evaluate.py").stdout
    specs = [one["spec"] for one in yaml.safe_load_all(text) if one["kind"] == "Job"]
    pods = [spec["template"]["spec"] for spec in specs]
    worker, ps, evaluator, board = containers = [pod["containers"][0] for pod in pods]
    assert [worker["command"], ps["command"][:2], evaluator["command"], board["command"]] == [
        ["python", "train.py", "$$(X)"],
        ["python", "-c"],
        ["python", "evaluate.py"],
        ["tensorboard"],
    ]
    assert [tuple(one["resources"]["requests"].values()) for one in containers[:3]] == [
        ("4", "8Gi"),
        ("3", "2Gi"),
        ("1", "2Gi"),
    ]
    assert {pod["terminationGracePeriodSeconds"] for pod in pods} == {120}
    tf_config = json.loads(worker["env"][-1]["value"].replace("$(TFCLUSTER_TASK_INDEX)", "1"))
    assert (list(tf_config["cluster"]), tf_config["task"]) == (["worker", "ps"], {"type": "worker", "index": 1})
    assert (specs[0]["backoffLimit"], specs[0]["podFailurePolicy"]["rules"][0]["action"]) == (6, "Ignore")
