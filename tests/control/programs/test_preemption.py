"""What handles SIGTERM gets its time to save, and nothing else delays the end."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import CLI, background, eventually, write

from cluster import ProgramError
from cluster.control.programs.overseer import backoff_seconds

pytestmark = pytest.mark.slow

SAVE = """
import os, signal, sys, time
def save(number, _):
    with open(f"signals-{os.environ['TFCLUSTER_RANK']}", "a") as seen:
        seen.write(f"{number} ")
    if "default" in sys.argv:
        signal.signal(number, signal.SIG_DFL)
    time.sleep(float(sys.argv[1]))
    print("saved")
    sys.exit(0)
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, save)
print("ready")
time.sleep(300)
"""
PYTHON = sys.executable


@contextlib.contextmanager
def launched(folder, *arguments, command=CLI):
    """Two workers that are ready. It yields the launcher, and a way to get the rest of its output and its status."""
    write(folder / "save.py", SAVE)
    words = [*command, *(["launch", "-j", "worker=2", "--no-fork", *arguments] if arguments else [])]
    with background(words, cwd=folder, stderr=subprocess.STDOUT) as owner:
        assert [owner.stdout.readline().split()[-1] for _ in range(2)] == ["ready"] * 2
        yield owner, lambda: (owner.stdout.read(), owner.wait(30))


def signals_seen(folder):
    return [(folder / f"signals-{rank}").read_text() for rank in range(2)]


@pytest.mark.parametrize(
    "program",
    [
        ["save.py", 0.5],
        ["sh", "-c", f"{PYTHON} save.py 0.5 && touch went_on"],
        ["sh", "-c", f"{PYTHON} save.py 0.5 | cat"],
        ["sh", "-c", f"setsid -w {PYTHON} save.py 0.5; touch went_on"],
    ],
    ids=["script", "wrapper", "pipe", "own-session"],
)
def test_a_handler_gets_to_save_though_sigterm_comes_twice(program, tmp_path):
    with launched(tmp_path, *program) as (owner, outcome):
        owner.terminate()
        assert eventually((tmp_path / "signals-0").exists)
        owner.terminate()
        output, status = outcome()
    assert (output.count("] saved"), status, signals_seen(tmp_path)) == (2, 143, ["15 "] * 2)
    assert "SIGKILL" not in output and not (tmp_path / "went_on").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_every_process_is_seen_once_and_spoils_no_save(number, tmp_path):
    with launched(tmp_path, "sh", "-c", f"{PYTHON} save.py 0.7 default; true") as (owner, outcome):
        everyone = [psutil.Process(owner.pid), *psutil.Process(owner.pid).children(recursive=True)]
        for process in everyone:
            process.send_signal(number)
        output, _ = outcome()
    assert (output.count("] saved"), signals_seen(tmp_path)) == (2, [f"{number} "] * 2)


def test_what_a_handler_starts_gets_the_grace_too(tmp_path):
    program = "trap '(sleep 0.5; echo saved) & exit' TERM; echo ready; sleep 300"
    with launched(tmp_path, "sh", "-c", program) as (owner, outcome):
        owner.terminate()
        assert outcome()[0].count("] saved") == 2


def test_sigkill_after_the_grace_is_said(tmp_path):
    with launched(tmp_path, "--grace", "300ms", "save.py", 300) as (owner, outcome):
        owner.terminate()
        assert "SIGKILL for worker:0, worker:1: still running after the grace of 0.3 s" in outcome()[0]


def test_a_second_ctrl_c_ends_all_at_once(tmp_path):
    with launched(tmp_path, "--grace", "1h", "save.py", 300) as (owner, outcome):
        owner.send_signal(signal.SIGINT)
        assert "waiting up to 3600 s for worker:0, worker:1" in owner.stdout.readline()
        owner.send_signal(signal.SIGINT)
        output, status = outcome()
    assert status == 130 and "SIGKILL for worker:0, worker:1: at once" in output


def test_user_signals_pass_a_wrapper_and_spare_it(tmp_path):
    with launched(tmp_path, "sh", "-c", f"{PYTHON} save.py 0; echo went on") as (owner, outcome):
        owner.send_signal(signal.SIGUSR2)
        output, status = outcome()
    assert (output.count("went on"), status, signals_seen(tmp_path)) == (2, 0, [f"{signal.SIGUSR2} "] * 2)


def test_a_user_signal_that_nothing_handles_is_reported_and_kills_nothing(start):
    running = start({"worker": 1})
    run = running.launch("sh", ["-c", "echo ready; sleep 300"], fork=False, output=None)
    running.wait_for_log("worker:0", "ready")
    run.signal("USR1")
    assert eventually(lambda: "no handler for SIGUSR1 in worker:0" in str(running.events[-1]))
    assert running.tasks["worker:0"].state == "running"


def test_sigterm_to_a_python_launcher_lets_its_programs_save_and_then_ends_it(tmp_path):
    source = "import cluster; cluster.launch('save.py', {'worker': 2}, [0.3], fork=False); print('went on')"
    with launched(tmp_path, command=[PYTHON, "-c", source]) as (owner, outcome):
        owner.terminate()
        output, status = outcome()
    assert (output.count("] saved"), status) == (2, -signal.SIGTERM)


@pytest.mark.parametrize("handler", ["before", "after", "none"])
def test_under_a_strategy_only_the_programs_own_handler_counts(start, tmp_path, handler):
    def train():
        import multiprocessing.resource_tracker

        import tensorflow as tf

        multiprocessing.resource_tracker.ensure_running()
        stopping, is_chief = [], os.environ["TFCLUSTER_RANK"] == "0"
        if handler == "before" and is_chief:
            signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        if handler == "after" and is_chief:
            signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
        count = tf.function(lambda: strategy.reduce("SUM", strategy.run(lambda: tf.constant(1)), axis=None))
        count()
        print("ready")
        while not stopping:
            count()
        # The save needs the peer, which has no handler.
        time.sleep(0.3)
        (tmp_path / "saved").write_text(str(int(count())))
        os._exit(0)

    running = start({"worker": 2})
    run = running.launch(train, grace="1h", output=None)
    for task in running.tasks:
        running.wait_for_log(task, "ready")
    run.stop()
    assert [path.read_text() for path in tmp_path.glob("saved")] == ([] if handler == "none" else ["2"])


def test_under_slurm_a_server_outlasts_its_signals_but_not_a_kill(start, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    running = start({"ps": 1})
    for number in (signal.SIGTERM, signal.SIGUSR1):
        os.kill(running.tasks["ps:0"].pid, number)
    assert running.connect().tensor(1, "ps:0").numpy() == 1
    assert running.kill("ps:0", "TERM") and running.tasks["ps:0"].ending == "was killed by SIGTERM"


def test_attempts_that_fail_at_once_back_off(start):
    running = start({"worker": 1})
    with pytest.raises(ProgramError):
        running.launch("sh", ["-c", "echo $TFCLUSTER_ATTEMPT; exit 1"], fork=False, max_restarts=2, output=None).wait()
    starts = [event.time for event in running.events if getattr(event, "change", "") == "started"]
    assert starts[-1] - starts[-2] >= 1
    assert running.logs("worker:0").splitlines()[-3:] == ["0", "1", "2"]
    assert [backoff_seconds(count) for count in (0, 1, 2, 3, 4, 7, 10**6)] == [0, 0, 1, 2, 4, 30, 30]


def test_a_trap_on_exit_neither_dies_of_a_user_signal_nor_cleans_up_under_the_save(tmp_path):
    wrapper = ["bash", "-c", f"trap 'echo cleaned' EXIT; {PYTHON} save.py 0.4; echo went on"]
    for number, words in {signal.SIGUSR1: ["saved", "on", "cleaned"], signal.SIGTERM: ["saved", "cleaned"]}.items():
        with launched(tmp_path, *wrapper) as (owner, outcome):
            owner.send_signal(number)
            lines = outcome()[0].splitlines()
        assert [line.split()[-1] for line in lines if line.startswith("[worker:0]")] == words
        assert "paused" not in str(lines)


@pytest.mark.parametrize("on_sigterm", ["(time.sleep(0.1), child.terminate())", "None"], ids=["forwards", "does-not"])
def test_a_handler_below_another_gets_sigterm_once(on_sigterm, tmp_path):
    parent = f"""
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: {on_sigterm})
child = subprocess.Popen([sys.executable, "save.py", "0.8", "default"])
child.wait()
"""
    with launched(tmp_path, PYTHON, "-c", parent) as (owner, outcome):
        owner.terminate()
        assert (outcome()[0].count("] saved"), signals_seen(tmp_path)) == (2, ["15 "] * 2)


@pytest.mark.parametrize("program", [["save.py"], [PYTHON, "save.py"]], ids=["script", "command"])
def test_a_save_that_fails_is_said(program, tmp_path):
    with launched(tmp_path, *program, "never") as (owner, outcome):
        owner.terminate()
        [said] = [line for line in outcome()[0].splitlines() if "worker:1" in line and "may not have saved" in line]
    assert "ValueError: could not convert string to float" in said


def test_kill_with_a_user_signal_spares_a_wrapper_too(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "save.py", SAVE)
    running = start({"worker": 1})
    run = running.launch("sh", ["-c", f"{PYTHON} save.py 0; echo went on"], fork=False, output=None)
    running.wait_for_log("worker:0", "ready")
    running.kill("worker", "USR1")
    run.wait()
    assert running.logs("worker:0").endswith("saved\nwent on")


def test_programs_get_their_grace_when_nothing_more_can_be_written(tmp_path):
    program = "trap 'sleep 0.5; touch saved-$TFCLUSTER_RANK; exit' TERM; echo ready; sleep 300 & wait"
    with launched(tmp_path, "sh", "-c", program) as (owner, _):
        owner.stdout.close()
        owner.terminate()
        owner.wait(30)
    assert len(list(tmp_path.glob("saved-*"))) == 2
