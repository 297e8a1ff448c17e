"""Stacks, the stall notice and stragglers."""

import json
import os
import pty
import re
import subprocess
import sys
import time

import pytest
from support import CLI, cli, eventually, write

from cluster import ProgramError
from cluster.control.owner.watching import stragglers

pytestmark = pytest.mark.slow

TRAIN = """
import os, sys, time, tensorflow as tf
strategy, is_odd = tf.distribute.MultiWorkerMirroredStrategy(), os.environ["TFCLUSTER_RANK"] == "2"
count = tf.function(lambda n: strategy.reduce("SUM", strategy.run(lambda: tf.reduce_sum(tf.eye(n) @ tf.eye(n))), None))
def wait_for_input():
    time.sleep(0.15)
    return 0
for step in range(10**6):
    if is_odd and sys.argv[1] == "skips" and step == 2:
        time.sleep(1000)
    if is_odd and sys.argv[1] == "reads":
        tf.numpy_function(wait_for_input, [], tf.int64)
    count(tf.constant(1500 if is_odd and sys.argv[1] == "computes" else 2))
    if step == 1:
        print("going")
"""


def notices(running):
    return [event.text for event in running.events if "no progress" in getattr(event, "text", "")]


def test_a_worker_that_skips_a_collective_is_named_and_the_run_goes_on(start, tmp_path):
    running = start({"worker": 4}, name="stuck")
    run = running.launch(write(tmp_path / "train.py", TRAIN), ["skips"], stall=1, output=None)
    headline = "worker:0,1,3 at train.py:12; worker:2 at train.py:9"
    [notice] = eventually(lambda: [text for text in notices(running) if headline in text], 90)
    assert "worker:2 is elsewhere while worker:0,1,3 wait in TensorFlow, so it may have skipped a collective" in notice
    shown = cli("stack").stdout
    assert shown.startswith(f"{headline}\n") and "train.py:9 in <module>: time.sleep(1000)" in shown
    assert shown.count("inside tensorflow: ") == 1 and "site-packages" not in shown
    assert [group.place for group in running.stacks("worker:2")] == ["train.py:9"]
    running.pause("worker:1")
    assert running.stacks().headline.endswith("; worker:1 paused")
    assert not run.is_finished and notices(running).count(notice) == 1


def test_stacks_come_from_behind_wrappers_from_other_threads_and_under_a_held_gil(start, tmp_path):
    script = """
    import ctypes, threading, time
    def helper():
        time.sleep(1000)
    threading.Thread(target=helper).start()
    time.sleep(0.05)
    print("ready")
    while True: ctypes.PyDLL(None).sleep(1000)
    """
    wrapper = f"import subprocess, sys; subprocess.run([sys.executable, {str(write(tmp_path / 'né.py', script))!r}])"
    running = start({"worker": 1, "ps": 1})
    running.launch("sh", ["-c", '"$0" -c "$1" | cat', sys.executable, wrapper], fork=False, serve="ps", output=None)
    assert eventually(lambda: running.stacks().headline == "worker:0 at né.py:7; ps:0 serving")
    assert "and on another thread:\n    né.py:3 in helper: time.sleep(1000)" in str(running.stacks())


def test_work_is_no_stall_but_its_end_is(start, tmp_path):
    source = "import os, sys, time\nwhile not os.path.exists(sys.argv[1]): sum(range(10**5))\ntime.sleep(1000)"
    running = start({"worker": 1})
    running.launch(write(tmp_path / "work.py", source), [tmp_path / "stop"], fork=False, stall=1, output=None)
    assert not eventually(lambda: notices(running), 3)
    (tmp_path / "stop").touch()
    assert "worker:0 at work.py:3" in eventually(lambda: notices(running))[0]


def test_a_long_computation_on_one_worker_gives_no_notice(start):
    def compute():
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        end = tf.timestamp() + 90 * (os.environ["TFCLUSTER_RANK"] == "0")
        tf.function(lambda: tf.while_loop(lambda _: tf.timestamp() < end, lambda x: [x @ x], [tf.eye(200)]))()
        strategy.reduce("SUM", strategy.run(lambda: tf.constant(1)), None)

    running = start({"worker": 2})
    running.launch(compute).wait()
    assert notices(running) == []


def test_light_steps_are_progress(start):
    def train():
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        count = tf.function(lambda: strategy.reduce("SUM", strategy.run(lambda: tf.constant(1)), None))
        for _ in range(40):
            time.sleep(0.15)
            count()

    running = start({"worker": 2})
    running.launch(train, stall=3).wait()
    assert notices(running) == []


def test_every_task_acting_as_the_client_is_named(start):
    def connect():
        import tensorflow as tf

        me = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        tf.config.experimental_connect_to_cluster(me.cluster_spec(), job_name=me.task_type, task_index=me.task_id)
        tf.constant(1.0) + 1

    running = start({"worker": 2})
    running.launch(connect, stall=1, output=None)
    assert eventually(lambda: "Several tasks call connect_to_cluster" in str(notices(running)), 60)


def test_a_timeout_shows_equal_stacks_once(start, tmp_path):
    script = write(tmp_path / "nap.py", "import time\ntime.sleep(1000)")
    with pytest.raises(ProgramError) as caught:
        start({"worker": 2}).launch(script, fork=False, timeout=2, output=None).wait()
    assert str(caught.value).count("time.sleep(1000)") == 1 and "worker:0,1 at nap.py:2" in str(caught.value)


@pytest.mark.parametrize("how", ["reads", "computes"])
def test_top_points_to_the_slow_worker(start, tmp_path, how):
    running = start({"worker": 3}, name="slow")
    running.launch(write(tmp_path / "train.py", TRAIN), [how], output=None)
    running.wait_for_log("worker:2", "going")
    # It is a sample, and on a busy machine the others may have to wait for a core too.
    assert eventually(lambda: "The others wait for worker:2 (at train.py:" in cli("top").stdout, 60)
    tasks = json.loads(cli("ps", "--json").stdout)["tasks"]
    assert [(task["attempt"], task["last_line"], task["cpu"] >= 0) for task in tasks] == [(0, "going", True)] * 3


def test_a_straggler_waits_far_less_than_its_peers():
    assert stragglers({"a": 0.9, "b": 0.8, "c": 0.1}) == {"c"} == stragglers({"a": 0.9, "c": 0.1})
    assert stragglers({"a": 0.4, "b": 0.2, "c": 0.45}) == stragglers({"a": 0}) == stragglers({}) == set()


def test_top_redraws_on_a_terminal_and_counts_a_programs_children(start):
    child = "held = b'x' * 200_000_000; print('[bold]holds', flush=True)\nwhile True: pass"
    running = start({"worker": 1}, name="live")
    running.launch("sh", ["-c", '"$0" -c "$1"; true', sys.executable, child], fork=False, output=None)
    running.wait_for_log("worker:0", "holds")
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "150"}
    with open(ours, "rb", 0) as terminal, subprocess.Popen([*CLI, "top"], stdout=theirs, env=env) as top:
        os.close(theirs)
        shown = b""
        while b"holds" not in shown:
            shown += terminal.read(4096)
        running.stop()
        assert top.wait(30) == 0
    cpu, memory = re.search(rb"(\d+)% +(\d+) MB.*\[bold\]holds", shown).groups()
    assert int(cpu) > 5 and int(memory) > 200
