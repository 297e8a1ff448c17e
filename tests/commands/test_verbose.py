import logging

import pytest
from support import cli, up, write


@pytest.mark.parametrize(
    ("before", "after", "says"), [([], [], ""), (["-v"], [], "events"), ([], ["-v"], "events"), ([], ["-vv"], "calls")]
)
@pytest.mark.slow
def test_a_command_says_more_with_each_v(tmp_path, before, after, says):
    path = write(tmp_path / "s.yaml", "{cluster: {jobs: {a: 1}}, steps: [{tensor: {name: x, value: 1, task: 'a:0'}}]}")
    logged = cli(*before, "run", *after, path).stderr
    assert bool(logged) == ("a:0 started: pid" in logged) == bool(says)
    assert ("client:0: Uploading on a:0" in logged) == (says == "calls")


def test_after_the_script_a_v_is_the_programs():
    assert cli("launch", "-j", "a=1", "--no-fork", "echo", "-v").stdout == "[a:0] -v\n"


def test_a_new_fault_is_a_command_with_help():
    assert "without an answer" in cli("black-hole", "--help").stdout and "black-hole" in cli("--help").stdout
    with up("-j", "a=2", "--network", "proxied"):
        assert "asking the cluster default: inject" in cli("black-hole", "-v", "a:0", "a:1").stderr
        cli("delay", "a:0", "a:1", "20ms", "--jitter", "5ms")
        shown = cli("ps").stdout
    assert "black_hole a:0 <-> a:1" in shown and "give or take 0.005 s" in shown


def test_python_logs_under_the_packages_name(start, caplog):
    with caplog.at_level(logging.INFO, "cluster"):
        start({"a": 1}).pause("a:0")
    assert "injected pause a:0" in caplog.messages
