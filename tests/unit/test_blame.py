from itertools import permutations

import pytest

from cluster.control.owner.slot import Life
from cluster.control.programs.blame import Setback, describe_failure, find_cause, looks_like_casualty
from cluster.hosts.host import describe_exit
from cluster.topology.state import TaskStatus

LOST_A_PEER = "Traceback (most recent call last):\ntensorflow.python.framework.errors_impl.UnavailableError: gone"


def failed(name, at, status=1, traceback="", **rest):
    task = TaskStatus(name, "", 0, exit_status=status, ending=describe_exit(status))
    return Life(task, None, failed_at=at, traceback=traceback, **rest)


@pytest.mark.parametrize(
    ("life", "is_casualty"),
    [
        (failed("a:0", 1, traceback=LOST_A_PEER), True),
        (failed("a:0", 1, -6, LOST_A_PEER), True),
        (failed("a:0", 1, -9, LOST_A_PEER), False),
        (failed("a:0", 1, traceback=LOST_A_PEER, last_signal=15), False),
        (failed("a:0", 1, traceback="ValueError: bad"), False),
        (failed("a:0", 1, traceback="concurrent.futures._base.CancelledError"), False),
        (failed("a:0", 1, traceback='  File "a.py", line 1\n    check("UNAVAILABLE: ")\nKeyError: 1'), False),
    ],
)
def test_a_casualty_is_one_that_ended_itself_for_a_lost_peer(life, is_casualty):
    assert looks_like_casualty(life) is is_casualty


def test_without_a_traceback_the_log_tells(tmp_path):
    (log := tmp_path / "a.log").write_text("F0000 UNAVAILABLE: peer is gone\n")
    assert looks_like_casualty(failed("a:0", 1, -6, own_logs=(str(log),)))


def test_the_cause_is_the_first_that_failed_by_itself_in_whatever_order_they_are_seen():
    lives = [
        failed("a:0", 1, traceback=LOST_A_PEER),
        failed("a:1", 2, traceback="KeyError: 1"),
        failed("a:2", 3, traceback="OSError"),
    ]
    assert {find_cause(order).task.name for order in permutations(lives)} == {"a:1"}
    assert str(Setback.of(lives[1], lives)) == "a:1 raised KeyError: 1; casualties: a:0; failed by themselves too: a:2"


@pytest.mark.parametrize(("later_lines", "error"), [(2, " (KeyError: 1)"), (50, "")])
def test_a_wrappers_stdout_is_searched_but_not_for_an_error_that_was_survived(tmp_path, later_lines, error):
    (out := tmp_path / "a.out").write_text("Traceback (most recent call last):\nKeyError: 1\n" + "more\n" * later_lines)
    (log := tmp_path / "a.log").touch()
    assert describe_failure(failed("a:0", 1, 3, own_logs=(str(out), str(log)))) == "exited with status 3" + error
