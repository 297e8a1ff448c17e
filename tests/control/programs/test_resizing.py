"""`add`, `remove` and `replace` restart the group at its new size, and use up no restart."""

import json
import os
import threading
import time

import pytest
from support import eventually, write

from cluster import ConfigError


@pytest.mark.slow
def test_a_mirrored_group_follows_each_change(start, tmp_path):
    def train():
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        total = tf.function(lambda x: strategy.reduce("SUM", strategy.run(tf.identity, [x]), axis=None))
        print(f"attempt {os.environ['TFCLUSTER_ATTEMPT']} has {int(total(tf.constant(1)))}")
        while not total(tf.constant(int((tmp_path / "done").exists()))):
            time.sleep(0.02)
        return strategy.cluster_resolver.task_id, os.environ["TFCLUSTER_RANK"]

    running, lines = start({"worker": 2}), []
    run = running.launch(train, output=lambda *line: lines.append(line))
    running.wait_for_log("worker:1", "attempt 0 has 2")
    running.add("worker")
    running.wait_for_log("worker:2", "attempt 1 has 3")
    running.remove("worker:0")
    running.wait_for_log("worker:2", "attempt 2 has 2")
    running.replace("worker:1")
    running.wait_for_log("worker:1", "attempt 3 has 2")
    (tmp_path / "done").touch()
    assert (run.wait(), run.setbacks) == ({"worker:1": (0, "0"), "worker:2": (1, "1")}, [])
    assert ("worker:2", "attempt 1 has 3", True) in lines


@pytest.mark.slow
def test_served_workers_close_up_too(start, tmp_path):
    def coordinate():
        import tensorflow as tf

        strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        workers = len(json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"])
        print("computed", coordinator.schedule(tf.function(lambda: tf.constant(workers))).fetch())
        eventually(lambda: workers == 1, 100)

    running = start({"chief": 1, "worker": 2, "ps": 1})
    run = running.launch(coordinate, serve=["worker", "ps"], output=None)
    running.wait_for_log("chief:0", "computed 2")
    running.remove("worker:0")
    run.wait()
    assert "computed 1" in running.logs("chief:0")


def test_a_resize_lets_the_group_save_and_leaves_sidecars_alone(start, tmp_path):
    program = ["sh", "-c", "trap 'sleep 0.2; echo saved; exit 1' TERM; echo size $TFCLUSTER_SIZE; sleep 300"]
    jobs = {"worker": {"tasks": 2, "command": program}, "board": {"tasks": 1, "command": "sleep 300", "sidecar": True}}
    running, lines = start(write(tmp_path / "job.json", json.dumps({"cluster": {"jobs": jobs}}))), []
    run = running.launch(output=lambda task, line, is_stdout: is_stdout and lines.append(f"{task} {line}"))
    assert eventually(lambda: len(lines) == 2)
    board, worker = running.tasks["board:0"], running.tasks["worker:0"]
    running.add("board")
    with pytest.raises(ConfigError, match="nothing for a job 'other' to run"):
        running.add("other")
    assert worker.state == "running"
    running.remove("worker:1")
    assert eventually(lambda: sorted(lines[2:]) == ["worker:0 saved", "worker:0 size 1", "worker:1 saved"])
    assert board.state == "running" and not run.is_finished


SAVES = ["-c", "trap 'echo saving; sleep 1; echo saved; exit' TERM; echo attempt $TFCLUSTER_ATTEMPT; sleep 300"]


@pytest.mark.parametrize("verb", ["replace", "restart"])
def test_the_task_that_makes_way_gets_its_grace_too(start, verb):
    running = start({"worker": 1})
    running.launch("sh", SAVES, fork=False, output=None)
    running.wait_for_log("worker:0", "attempt 0")
    getattr(running, verb)("worker:0")
    running.wait_for_log("worker:0", "attempt 1")
    assert "saved" in running.logs("worker:0")


def test_the_last_task_that_works_cannot_be_removed(start):
    running = start({"chief": 1, "ps": 1})
    run = running.launch("sleep", [300], fork=False, serve="ps", output=None)
    with pytest.raises(ConfigError, match="no other task does the program's work"):
        running.remove("chief:0")
    assert running.tasks["chief:0"].state == "running" and not run.is_finished


def test_a_stop_during_a_resize_starts_no_new_attempt(start):
    running = start({"worker": 1})
    run = running.launch("sh", SAVES, fork=False, output=None)
    running.wait_for_log("worker:0", "attempt 0")
    stopper = threading.Thread(target=lambda: (running.wait_for_log("worker:0", "saving"), run.stop()))
    stopper.start()
    running.add("worker")
    stopper.join()
    assert [event.change for event in running.events if getattr(event, "task", "") == "worker:1"] == []
