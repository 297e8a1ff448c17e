"""A step that did not do what it says never reads as if it had."""

import pytest
from support import cli, raises, up, write

from cluster.events import History
from cluster.scenario.runner import run_scenario
from cluster.scenario.scenario import Scenario


def perform(tmp_path, steps):
    path = write(tmp_path / "scenario.yaml", f"{{cluster: {{jobs: {{worker: 2}}}}, steps: [{steps}]}}")
    history = History()
    return run_scenario(Scenario.load(str(path)), history), history.events


def test_kill_says_what_it_did(start):
    cluster = start({"a": 1})
    assert (outcome := cluster.kill("a:0", "TERM")) and outcome == "killed"
    assert not (outcome := cluster.kill("a:0")) and outcome == "already dead"
    launched = cluster.launch("sh", ["-c", "trap '' TERM; echo deaf; sleep 3"], fork=False, output=None)
    cluster.wait_for_log("a:0", "deaf")
    assert not (outcome := cluster.kill("a:0", "TERM")) and outcome == "survived"
    launched.wait()
    assert [event.change for event in cluster.events[-2:]] == ["survived", "finished"]
    with raises("FAILED_PRECONDITION", match="nothing to kill on a:0: its program exited with status 0"):
        cluster.kill("a:0")


@pytest.mark.slow
def test_step_and_command_say_that_a_task_survived(tmp_path):
    scenario = write(tmp_path / "s.yaml", "steps: [kill: {task: worker:0, signal: WINCH}]")
    with up("-j", "worker=1"):
        said = "worker:0 survived SIGWINCH, and is still running\n"
        assert f"-> {said}" in cli("run", "--cluster", "default", scenario).stdout
        assert cli("kill", "worker:0", "--signal", "WINCH").stdout == said


def test_killing_a_finished_program_fails_the_scenario(tmp_path):
    ok, events = perform(tmp_path, "{launch: {command: 'true'}}, wait, {kill: 'worker:0'}")
    assert not ok and "nothing to kill" in events[-2].failure.reason


@pytest.mark.parametrize(
    "step",
    [
        "add: worker",
        "restart: 'worker:0'",
        "kill: {task: 'worker:0', signal: WINCH}",
        "switch: {jobs: {a: 1}}",
        "sleep: 1",
    ],
)
def test_timeout_holds_for_every_step(tmp_path, step):
    assert perform(tmp_path, f"{{{step}, timeout: 1ms, raises: DEADLINE_EXCEEDED}}")[0]


def test_faults_that_share_a_name_are_undone_together(tmp_path):
    pauses = "{pause: {task: 'worker:0', name: both}}, {pause: {task: 'worker:1', name: both}}"
    assert perform(tmp_path, pauses + ", {undo: both}, {is_alive: 'worker:0'}, {is_alive: 'worker:1'}")[0]


def test_a_second_launch_does_not_hide_that_the_first_failed(tmp_path):
    passed, events = perform(tmp_path, "{launch: {command: 'false'}}, {sleep: 3}, {launch: {command: 'true'}}")
    assert not passed and "exited with status 1" in str(events)
