"""Who runs what, what each is told, and when a run ends."""

import inspect
import json
import os
import sys
import time

import pytest
from support import CONFIGS, cli, eventually, is_gone, write

import cluster
from cluster import Cluster, ConfigError

SHOW = ["-c", "import json, os; print(json.dumps(dict(os.environ)))"]
PARAMETER_SERVER = CONFIGS / "programs/parameter_server.py"


def count_replicas():
    import tensorflow as tf

    if os.environ["TFCLUSTER_TASK"].startswith(("chief", "worker")):
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        return int(strategy.reduce("SUM", strategy.run(tf.function(lambda: tf.constant(1))), axis=None))


def test_each_job_runs_its_own_program_found_from_the_config(tmp_path):
    (folder := tmp_path / "project").mkdir()
    write(folder / "train.py", "import sys; print('train', *sys.argv[1:])")
    write(folder / "report.py", "import sys; print('report', *sys.argv[1:])")
    write(tmp_path / "rest.py", "import sys; print('rest', *sys.argv[1:])")
    config = write(
        folder / "job.yaml",
        """
        cluster:
          jobs:
            worker: {tasks: 1, script: train.py, args: [--epochs, 3]}
            a: {tasks: 1, module: report, args: 007}
            b: {tasks: 1, command: "echo 'two words' $HOME"}
            c: {tasks: 1, args: [own]}
        """,
    )
    done = cli("launch", "--no-fork", "--config", config, "-j", "worker=2", "rest.py", "all", cwd=tmp_path)
    assert sorted(done.stdout.splitlines()) == [
        "[a:0] report 007",
        "[b:0] two words $HOME",
        "[c:0] rest all own",
        "[worker:0] train --epochs 3",
        "[worker:1] train --epochs 3",
    ]
    assert "the job 'c' has nothing to run" in cli("launch", "--config", config, status=2).stderr


def test_only_a_launch_runs_a_jobs_program(start, tmp_path):
    running = start({"worker": 1, "board": {"tasks": 1, "command": ["touch", tmp_path / "ran"], "sidecar": True}})
    assert running.connect().tensor(1, "board:0").numpy() == 1
    assert not (tmp_path / "ran").exists()
    assert list(running.tf_config("worker:0")["cluster"]) == ["worker"]


def test_variables_and_the_rest_of_a_tf_config_reach_programs(start, tmp_path):
    rest = {"environment": "cloud", "job": {"rate": 1e-3, "on": True, "id": "7", "none": None}, "steps": 9}
    given = {"cluster": {"worker": ["auto"] * 2, "chief": ["auto"]}, "task": {"type": "chief", "index": 0, "trial": 3}}
    running = start(write(tmp_path / "tf_config.json", json.dumps(given | rest)))
    running.launch(sys.executable, SHOW, fork=False, output=None).wait()
    env = json.loads(running.logs("worker:1").splitlines()[-1])
    task = {"type": "worker", "index": 1, "trial": 3}
    assert json.loads(env["TF_CONFIG"]) == {"cluster": running.addresses, "task": task, **rest}
    assert [env[f"TFCLUSTER_{name}"] for name in ("TASK", "RANK", "SIZE", "ATTEMPT")] == ["worker:1", "2", "3", "0"]


@pytest.mark.slow
def test_other_jobs_do_not_disturb_mirrored_training(start):
    assert start({"chief": 1, "logger": 1}).launch(count_replicas).wait() == {"chief:0": 1, "logger:0": None}
    returned = start({"worker": 1, "chief": 1, "evaluator": 1, "logger": 1}).launch(count_replicas, output=None).wait()
    assert returned == {"worker:0": 2, "chief:0": 2, "evaluator:0": None, "logger:0": None}


@pytest.mark.slow
def test_dtensor_spans_the_workers(start):
    def add_up():
        import tensorflow as tf
        from tensorflow.experimental import dtensor

        dtensor.initialize_accelerator_system("CPU")
        mesh = dtensor.create_distributed_mesh([("x", 2)], device_type="CPU")
        mine = tf.constant([dtensor.client_id() + 1.0])
        return float(tf.reduce_sum(dtensor.pack([mine], dtensor.Layout(["x"], mesh))).numpy())

    assert start({"chief": 1, "worker": 1}).launch(add_up).wait() == {"chief:0": 3, "worker:0": 3}


def test_a_sidecar_is_stopped_at_the_end_and_its_failure_is_said(start, tmp_path):
    board = f"trap 'touch {tmp_path}/flushed; exit' TERM; touch {tmp_path}/up; sleep 300"
    running = start(
        {
            "worker": 1,
            "board": {"tasks": 1, "command": ["sh", "-c", board], "sidecar": True},
            "broken": {"tasks": 1, "command": "false"},
        }
    )
    run = running.launch("sh", ["-c", f"until [ -e {tmp_path}/go ]; do sleep 0.02; done"], fork=False, sidecar="broken")
    assert eventually(lambda: "the side-car broken:0 exited with status 1" in str(list(map(str, running.events))))
    assert eventually((tmp_path / "up").exists)
    (tmp_path / "go").touch()
    assert list(run.wait()) == ["worker:0"]
    assert (tmp_path / "flushed").exists() and is_gone(running.tasks["board:0"].pid)


SERVE_SOMEHOW = """
import sys, threading, time, tensorflow as tf
me = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if me.task_type != "chief":
    server = tf.distribute.Server(me.cluster_spec(), me.task_type, me.task_id, "grpc")
    if me.task_type == "helper":
        threading.Thread(target=server.join).start()
    else:
        time.sleep(300)
"""


def test_servers_that_sleep_or_join_on_a_thread_are_not_waited_for(start, tmp_path):
    running = start({"chief": 1, "worker": 1, "ps": 1, "helper": 1})
    assert list(running.launch(write(tmp_path / "job.py", SERVE_SOMEHOW), output=None).wait(60)) == ["chief:0"]


@pytest.mark.slow
def test_a_main_thread_that_waits_beside_a_joining_one_is_waited_for(start):
    def work():
        import threading

        import tensorflow as tf

        me = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if me.task_id:
            server = tf.distribute.Server(me.cluster_spec(), me.task_type, me.task_id, "grpc")
            threading.Thread(target=server.join, daemon=True).start()
            time.sleep(3)
        return me.task_id

    assert start({"worker": 2}).launch(work, output=None).wait() == {"worker:0": 0, "worker:1": 1}


@pytest.mark.slow
def test_a_task_that_works_beside_its_server_is_waited_for(start):
    def work():
        import tensorflow as tf

        me = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if me.task_type == "ps":
            server = tf.distribute.Server(me.cluster_spec(), me.task_type, me.task_id, "grpc")
            end = time.monotonic() + 3
            while time.monotonic() < end:
                pass
            return server.target is not None

    assert start({"chief": 1, "ps": 1}).launch(work, output=None).wait() == {"chief:0": None, "ps:0": True}


@pytest.mark.slow
@pytest.mark.parametrize("network", ["direct", "trusted"])
def test_servers_behind_a_wrapper_are_not_waited_for(start, network):
    running = start({"chief": 1, "worker": 1, "ps": 1}, network=network)
    wrapper = ["-c", '"$0" "$1" | cat', sys.executable, PARAMETER_SERVER]
    assert list(running.launch("sh", wrapper, fork=False, output=None).wait(100)) == ["chief:0"]


@pytest.mark.slow
def test_the_whole_job_of_the_examples_survives_a_lost_data_worker():
    assert "PASSED" in cli("run", CONFIGS / "job.yaml").stdout


@pytest.mark.slow
def test_the_whole_job_of_the_examples_finishes_by_itself(tmp_path):
    done = cli("launch", "--config", CONFIGS / "job.yaml", "--data-service", 2, "-e", f"CHECKPOINTS={tmp_path}")
    assert '[evaluator:0] {"ok": true}' in done.stdout and "2 tasks finished" in done.stderr


@pytest.mark.slow
def test_data_service_shares_out_work_and_its_dispatcher_can_restart(start, tmp_path):
    def read():
        import tensorflow as tf

        service = tf.data.experimental.service.distribute("distributed_epoch", os.environ["TFCLUSTER_DATA_SERVICE"])
        numbers = []
        for number in tf.data.Dataset.range(200).apply(service):
            numbers.append(int(number))
            if len(numbers) == 20:
                print("reading")
                eventually((tmp_path / "go").exists)
        return sorted(numbers)

    running = start({"worker": 1}, network="proxied")
    run = running.launch(read, data_service=2, env={"http_proxy": "http://127.0.0.1:9"}, output=None)
    running.wait_for_log("worker:0", "reading")
    running.restart("data_dispatcher:0")
    assert running.add("data_worker").name == "data_worker:2"
    with pytest.raises(ConfigError, match="cannot be removed"):
        running.remove("data_dispatcher:0")
    (tmp_path / "go").touch()
    numbers = run.wait()["worker:0"]
    # What was on its way from the dispatcher as that died is lost, but nothing comes twice.
    assert len(set(numbers)) == len(numbers) >= 198
    assert running.logs("worker:0").count("reading") == 1
    running.launch("true", fork=False).wait()
    assert list(running.tasks) == ["worker:0"]


def test_kill_takes_a_whole_job(start):
    running = start({"worker": 2, "ps": 1}, name="whole")
    cli("kill", "--name", "whole", "worker")
    assert [task.state for task in running.tasks.values()] == ["dead", "dead", "running"]
    assert running.kill("worker") == "already dead"


def test_both_launches_have_the_same_options():
    def defaults(function):
        return {name: one.default for name, one in inspect.signature(function).parameters.items() if name != "program"}

    either = defaults(Cluster.launch) | defaults(Cluster.__init__)
    assert defaults(cluster.launch) == {
        name: either[name] for name in either.keys() - {"self", "in_process", "history"}
    }
