"""Waiting for a program's moments, looking at its results, timed faults, `repeat` and `vars`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, write

from cluster import ConfigError
from cluster.events import FaultEvent, History, StepFinished
from cluster.scenario.comparison import difference, is_close
from cluster.scenario.runner import run_scenario
from cluster.scenario.scenario import Scenario

HEAD = "cluster: {jobs: {a: 1}}\nsteps:\n"


def launch(script, more=""):
    return f"  - launch: {{command: sh, args: [-c, '{script}', '{{scratch}}']{more}}}\n"


def outcome(tmp_path, text):
    history = History()
    run_scenario(Scenario.load(str(write(tmp_path / "s.yaml", text))), history)
    return [event for event in history.events if isinstance(event, StepFinished)], history.events


def test_a_pattern_tells_step_1_from_step_10_and_a_miss_shows_the_log(tmp_path):
    steps = launch("echo step 10; echo step 1") + "".join(
        f"  - wait_for_log: {{task: a:0, pattern: '^step {number}$'}}\n" for number in (1, 2)
    )
    found, missed = outcome(tmp_path, HEAD + steps)[0][1:]
    assert found.result == "step 1" and missed.failure.reason.endswith("Its last lines are:\n    step 10\n    step 1")


def test_a_held_program_is_killed_between_two_of_its_commands(tmp_path):
    steps = launch("for n in 1 2 3 4 5 6; do echo $n; done; exit $TFCLUSTER_ATTEMPT", ", hold: true")
    steps += (
        "  - wait_for_log: {task: a:0, text: '3', hold: true}\n  - kill: a:0\n  - {wait: , raises: PROGRAM_FAILED}\n"
    )
    steps += "  - expect_run: {restarts: 0, blamed: a:0}\n  - expect_output: {task: a, pattern: '4'}\n"
    *passed, last = outcome(tmp_path, HEAD + steps)[0]
    assert len(passed) == 5 and last.failure.got.endswith("1\n    2\n    3")


def test_waiting_for_a_file(tmp_path):
    steps = (
        launch("sleep 0.1; echo 1 > $0/ckpt-1")
        + "  - wait_for_file: '{scratch}/ckpt-*'\n  - wait_for_file: '{scratch}/other'\n"
    )
    found, missed = outcome(tmp_path, HEAD + steps)[0][1:]
    assert found.result == "ckpt-1" and "is missing or empty, and the program has ended" in missed.failure.reason


def test_a_program_that_saves_and_exits_with_0_when_preempted_is_restarted(tmp_path):
    script = 'test -e $0/saved && exit; trap "touch $0/saved; exit 0" TERM; echo ready; sleep 100 & wait'
    steps = launch(script, ", max_restarts: 1") + "  - wait_for_log: {task: a:0, text: ready}\n  - preempt: a\n"
    steps += "  - expect_run: {restarts: 1}\n  - expect_run: {restarts: 2}\n"
    assert outcome(tmp_path, HEAD + steps)[0][-1].failure.got == "1; a:0 was preempted"


@pytest.mark.parametrize("step", ["{pause: a:0, for: 300ms}", "pause: {task: a:0, for: 300ms}"])
def test_a_fault_that_lasts_is_undone_by_itself(tmp_path, step):
    steps, events = outcome(tmp_path, f"{HEAD}  - {step}\n  - op: {{type: Timestamp, task: a:0}}\n")
    began, ended = (event.time for event in events if isinstance(event, FaultEvent))
    assert not steps[-1].failure and ended - began >= 0.3


def summaries(tmp_path, text, **variables):
    return [
        entry.summary for entry in Scenario.load(str(write(tmp_path / "s.yaml", text)), variables=variables).entries
    ]


def test_vars_and_repeats(tmp_path):
    text = """
    vars: {n: 2, nap: 1s}
    cluster: {jobs: {a: "${n}"}}
    steps:
      - repeat: {times: "${n}", as: i, steps: [{restart: "a:${i}"}, {repeat: 2, steps: [{sleep: "${i}"}]}]}
      - {sleep: "${nap}", repeat: 2}
    """
    rounds = [[f"restart a:{i}", f"sleep {i}", f"sleep {i}"] for i in range(3)]
    assert summaries(tmp_path, text) == [*rounds[0], *rounds[1], "sleep 1s", "sleep 1s"]
    assert summaries(tmp_path, text, n="3", nap="2")[6:] == [*rounds[2], "sleep 2", "sleep 2"]
    assert "a=3; 11 steps" in cli("check", "--set", "n=3", tmp_path / "s.yaml").stdout


def test_without_vars_a_dollar_is_text(tmp_path):
    assert "${HOME}" in summaries(tmp_path, HEAD + launch("echo ${HOME}"))[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vars: {n: 1}\n" + HEAD + "  - sleep: ${m}", "unknown variable 'm'"),
        (HEAD + "  - repeat: {times: 2, steps: [\n{kill: b:0}]}", r"s.yaml:4: steps\[0\].repeat.steps\[0\].kill"),
        (HEAD + "  - repeat: {times: 0, steps: [wait]}", "runs from 1 to"),
        (HEAD + "  - {kill: a:0, for: 1s}", "only a fault that can be undone"),
        (HEAD + "  - wait_for_log: {task: a:0, pattern: '('}", "not a regular expression"),
        (HEAD + "  - keep: x", "no launch comes before it"),
        (HEAD + launch("true") + "  - expect_same: x", "unknown kept name"),
    ],
)
def test_slips_are_named(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        summaries(tmp_path, text)


def test_repeats_have_a_limit(tmp_path):
    with pytest.raises(ConfigError, match="more than the limit of 200,000 steps"):
        summaries(tmp_path, HEAD + "  - repeat: {times: 1000, steps: [{repeat: 1000, steps: [wait]}]}")


@given(st.text(), st.floats(-1e6, 1e6), st.floats(0, 1))
def test_numbers_in_a_line_may_differ_by_the_tolerance(text, number, gap):
    first, second = f"{text} {number}", f"{text} {number + gap}"
    assert is_close(first, second, gap + 1e-6) and (gap < 1e-3 or not is_close(first, second, gap / 2))
    assert difference({"a": first}, {"a": first}, 0) is None and difference({"a": first}, {}, 1)[0] == "a"
