"""Drills find planted mistakes, and raise no false alarm."""

import json
import sys
from xml.etree import ElementTree

import pytest
from support import CONFIGS, cli, write

import cluster
from cluster import ConfigError
from cluster.scenario.drill.survey import without_last_complaints

pytestmark = pytest.mark.slow

RESUMABLE = CONFIGS / "programs/resumable.py"
SAME = {"same": "weights .*", "same_file": "losses.txt"}
# No TensorFlow, so that many runs are quick. Its two files disagree if it is killed between them.
COUNTER = """
import json, os, sys, time
folder, mistake = sys.argv[1], sys.argv[2]
def load(name):
    return json.load(open(f"{folder}/{name}")) if os.path.exists(f"{folder}/{name}") else [0, 0]
def save(name, value):
    os.makedirs(f"{folder}/new", exist_ok=True)
    with open(path := f"{folder}/{name}" if mistake == "in-place" else f"{folder}/new/{os.getpid()}", "w") as file:
        json.dump(value, file)
    os.replace(path, f"{folder}/{name}")
step, total = load("state")[0], load("total" if mistake == "two-files" else "state")[1]
if step and mistake == "hangs":
    time.sleep(1000)
if mistake == "second-restart" and os.environ["TFCLUSTER_ATTEMPT"] == "2":
    total += 1
for step in range(step + 1, 13):
    total += step
    print("step", step, "at", time.time())
    if step % 3 == 0:
        for name in ["state", "total"][: 1 + (mistake == "two-files")]:
            save(name, [step, total])
print("total", total + (time.time() if mistake == "random" else 0), "in", folder)
"""


@pytest.fixture
def drill_counter(tmp_path):
    script = write(tmp_path / "counter.py", COUNTER)
    return lambda mistake, **options: cluster.drill(
        script, {"worker": 1}, ["{scratch}", mistake], fork=False, seed=1, **options
    )


def test_each_kind_of_moment_lands_on_a_program_that_takes_milliseconds(drill_counter):
    result = drill_counter("none", runs=11)
    assert result and result.compared == ["the output of worker:0"]
    # Nothing holds a program that is starting again, and this one may be through before the second kill.
    assert all("during the recovery" in run.faults[-1] for run in result.missed)
    faults = " ".join(fault for run in result.runs for fault in run.faults)
    for words in (
        "while it writes new/*",
        "just after",
        "very end",
        "during the recovery",
        "before the first",
        "preempt",
    ):
        assert words in faults
    assert all(len(run.recovery_seconds) == len(run.faults) for run in result.runs)


@pytest.mark.parametrize(
    ("mistake", "runs", "verdict", "fault", "detail"),
    [
        ("in-place", 2, "crash on resuming", "while it writes state", "JSONDecodeError"),
        ("two-files", 3, "different result", "kill", "clean run: total 78 in {scratch}"),
        ("hangs", 1, "hang", "after line", "counter.py:12 in <module>: time.sleep(1000)"),
    ],
)
def test_verdicts_and_the_scenario_that_fails_again(drill_counter, tmp_path, mistake, runs, verdict, fault, detail):
    result = drill_counter(
        mistake, runs=runs, timeout=3 if mistake == "hangs" else None, save=tmp_path / "out/found.yaml"
    )
    assert not result and result.shrunk.verdict == verdict
    assert fault in result.shrunk.faults[0] and detail in result.shrunk.detail
    assert "FAIL" in cli("run", tmp_path / "out/found.yaml", status=1).stdout


def test_a_failure_that_needs_two_faults_keeps_both(drill_counter):
    result = drill_counter("second-restart", runs=5)
    assert [run.ok for run in result.runs] == [True] * 4 + [False] and len(result.shrunk.faults) == 2


def test_clean_runs_that_differ_prove_nothing(drill_counter):
    result = drill_counter("random")
    assert not result and not result.runs and "Two clean runs, with no fault, differ" in result.problem
    assert drill_counter("random", runs=1, tolerance=1000)
    with pytest.raises(ConfigError, match="the clean run left no line that matches accuracy"):
        drill_counter("none", same="accuracy")


def test_a_fault_that_does_not_land_is_not_counted(tmp_path):
    """Only the clean runs say much, so no later run reaches a line that they had."""
    source = f"import os\nopen({str(tmp_path / 'runs')!r}, 'a').write('x')\n"
    source += f"for _ in range(9 * (os.path.getsize({str(tmp_path / 'runs')!r}) <= 2)): print('step')\nprint('end')"
    result = cluster.drill(write(tmp_path / "shy.py", source), {"a": 1}, fork=False, runs=1, seed=1)
    assert result.missed and {run.verdict for run in result.missed} == {"fault did not land"}
    assert not any("after line" in run.faults[0] and "line 1 " not in run.faults[0] for run in result.runs)


def test_complaints_at_the_exit_are_no_moments():
    lines = [
        "step 1",
        "done",
        "E0000 00:00:1799079004.295815   28123 base_collective_executor.cc:203] gone",
        ":UNAVAILABLE:",
    ]
    assert without_last_complaints(lines) == without_last_complaints(lines[:2]) == ["step 1", "done"]


def test_the_command_and_its_reports(tmp_path):
    script = write(tmp_path / "counter.py", COUNTER)
    outputs = ["--json", "--junit", "j.xml", "--report", "r.html", "--runs", 2, "--seed", 1]
    done = cli(
        "drill",
        "-j",
        "a=1",
        "--no-fork",
        *outputs,
        sys.executable,
        script,
        "{scratch}",
        "in-place",
        status=1,
        cwd=tmp_path,
    )
    document = json.loads(done.stdout)
    assert [run["verdict"] for run in document["runs"]] == ["recovered", "crash on resuming"]
    assert [scenario["ok"] for scenario in document["scenarios"]] == [True, True, True, False]
    assert [suite.get("failures") for suite in ElementTree.parse(tmp_path / "j.xml").iter("testsuite")] == list("0001")
    assert "run 2: kill a:0 while it writes state" in (tmp_path / "r.html").read_text()
    assert (document["ok"], document["saved"], (tmp_path / "drill-1.yaml").exists()) == (False, "drill-1.yaml", True)


@pytest.mark.parametrize("mistake", ["optimizer", "data", "in-place", "from-scratch"])
def test_the_planted_mistakes_of_the_example(mistake):
    result = cluster.drill(RESUMABLE, {"worker": 2}, ["{scratch}", "--mistake", mistake], runs=3, seed=5, **SAME)
    assert result.shrunk.verdict == ("crash on resuming" if mistake == "in-place" else "different result")


@pytest.mark.timeout(400)
def test_the_right_example_passes_also_under_network_faults():
    result = cluster.drill(RESUMABLE, {"worker": 2}, ["{scratch}"], seed=5, network="proxied", **SAME)
    assert result
    assert {"partition", "delay", "fail_rpc"} <= {run.faults[0].split()[0] for run in result.runs + result.missed}
