"""The first line of a failure names its real cause, and the logs can be read afterwards."""

import os
import signal
import sys
import time

import pytest
from support import cli, write

from cluster import ProgramError


def all_reduce(steps):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    count = tf.function(lambda: strategy.reduce("SUM", strategy.run(lambda: tf.constant(1)), axis=None))
    for step in range(steps[int(os.environ["TFCLUSTER_RANK"])]):
        count()
        print("step", step)
        time.sleep(0.02)


def headline(run):
    with pytest.raises(ProgramError) as caught:
        run.wait()
    return str(caught.value).splitlines()[0].removeprefix("The program failed: ")


@pytest.mark.parametrize("early", [0, 1])
@pytest.mark.slow
def test_a_peer_that_had_finished(start, early):
    run = start({"worker": 2}).launch(all_reduce, [[3 + early, 4 - early]], output=None)
    assert headline(run).startswith(f"worker:{early} had already finished when worker:{1 - early} ")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda c: c.partition("worker:0", "worker:1"), "was cut off from worker:"),
        (lambda c: c.pause("worker:1"), "worker:1 was paused when worker:0 "),
        (lambda c: c.restart("worker:1"), "worker:1 was restarted alone when "),
    ],
    ids=["partition", "pause", "restart"],
)
@pytest.mark.slow
def test_a_fault_that_the_owner_knows_of(start, fault, cause):
    running = start({"worker": 2}, network="proxied")
    run = running.launch(all_reduce, [[10**6] * 2], output=None)
    running.wait_for_log("worker:1", "step 2")
    fault(running)
    assert cause in headline(run)


@pytest.mark.slow
def test_a_peer_that_saved_and_left_on_sigterm(start):
    def leave_on_sigterm():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        all_reduce([10**6] * 2)

    running = start({"worker": 2})
    run = running.launch(leave_on_sigterm, output=None)
    running.wait_for_log("worker:1", "step 2")
    running.kill("worker:1", "TERM")
    assert headline(run).startswith("worker:1 had been stopped by SIGTERM when worker:0 ")


def test_a_timeout_names_a_paused_task(start):
    running = start({"worker": 2})
    run = running.launch("sleep", [300], fork=False, timeout=1.5, output=None)
    running.pause("worker:1")
    assert headline(run) == "The program did not finish in 1.5 s, and worker:1 was paused."


def test_errors_in_tensorflow_keep_their_own_words(start):
    def fail(how):
        import tensorflow as tf

        if how == "graph":
            tf.function(lambda index: tf.gather(tf.zeros(3), index))(tf.constant([7]))
        elif how == "trace":
            tf.function(lambda x: tf.matmul(x, x))(tf.zeros([2, 3]))
        elif how == "eager":
            tf.gather(tf.zeros(3), [8])
        sys.exit("no data in /data")

    running = start({"worker": 1})
    for how, wanted in {
        "graph": "InvalidArgumentError: indices[0] = 7 is not in [0, 3).",
        "eager": "InvalidArgumentError: indices[0] = 8 is not in [0, 3).",
        "trace": "ValueError: Dimensions must be equal, but are 3 and 2",
        "exit": "SystemExit: no data in /data.",
    }.items():
        assert headline(running.launch(fail, [how], output=None)).startswith(f"worker:0 raised {wanted}")


def test_a_commands_exception_is_found_in_its_log_which_stays_readable(tmp_path):
    script = write(tmp_path / "bad.py", "print('loading')\nraise ValueError('the rate is negative\\nhint: read on')")
    command = ["launch", "-j", "a=1", "--name", "over", "--log-dir", "logs", "--no-fork", sys.executable, script]
    said = cli(*command, status=1, cwd=tmp_path).stderr
    assert "error: The program failed: a:0 exited with status 1 (ValueError: the rate is negative).\n" in said
    assert cli("logs").stdout.startswith("[a:0] loading\n[a:0] Traceback")
    assert cli("logs", "--name", "over", "a:0").stdout.endswith("hint: read on\n")
    assert "no cluster is running" in cli("logs", "--name", "never", status=2).stderr
