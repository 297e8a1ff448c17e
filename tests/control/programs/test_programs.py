import json
import re
import sys

import pytest
from support import CLI, CONFIGS, background, cli, eventually, is_gone, python, run, write

import cluster
from cluster import ConfigError, ProgramError

MIRRORED, PARAMETER_SERVER = CONFIGS / "programs/mirrored.py", CONFIGS / "programs/parameter_server.py"


def results(text):
    return [json.loads(found) for found in re.findall(r'\{"ok".*', text)]


def test_mirrored_training_resumes_and_the_cause_is_blamed(tmp_path):
    arguments = ["--checkpoints", tmp_path / "saved", "--crash-at", 12]
    done = cli("launch", "-j", "worker=3", "--max-restarts", 1, "--log-dir", tmp_path, MIRRORED, *arguments)
    assert [(result["ok"], result["resumed_from"]) for result in results(done.stdout)] == [(True, 10)] * 3
    assert "restarted because worker:2 was killed by SIGKILL; casualties: worker:0, worker:1" in done.stderr
    assert "[worker:1] step 12\n" in done.stdout
    assert "step 1\n" in (tmp_path / "worker-0.1.out").read_text()
    assert (tmp_path / "worker-0.2.out").read_text().startswith("step 11\n")


@pytest.mark.slow
def test_examples_that_break_training_pass():
    assert cli("run", CONFIGS / "recovery.yaml", CONFIGS / "preemption.yaml").stdout.count("PASSED") == 2


@pytest.mark.slow
def test_tasks_that_only_serve_are_not_waited_for(start):
    running = start({"chief": 1, "worker": 1, "ps": 1})
    assert list(running.launch(PARAMETER_SERVER, output=None).wait()) == ["chief:0"]
    assert results(running.logs("chief:0"))[0]["ok"]


@pytest.mark.slow
def test_network_faults_reach_programs(start):
    running = start({"worker": 2}, network="proxied")
    running.launch(MIRRORED, ["--pause", 0.2], output=None)
    running.wait_for_log("worker:0", "step 2")
    running.partition("worker:0", "worker:1")
    with pytest.raises(ProgramError):
        running.wait()
    assert "is cut off from" in running.logs("worker:0") + running.logs("worker:1")
    running.heal()
    running.launch(MIRRORED, output=None).wait()
    assert results(running.logs("worker:1"))[-1]["ok"]


def test_script_runs_as_python_runs_it(start, tmp_path, monkeypatch):
    write(tmp_path / "cluster.py", "OWN = 'own module'")
    script = write(
        tmp_path / "script.py",
        """
        import atexit, os, pickle, signal, sys, threading, time
        import cluster
        class Local: pass
        print(__name__, __file__, sys.argv, sys.path[0], os.getcwd(), cluster.OWN, repr(sys.stdin.read()))
        print(signal.getsignal(signal.SIGTERM), type(pickle.loads(pickle.dumps(Local()))))
        atexit.register(lambda: print("exit handler"))
        threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
        """,
    )
    monkeypatch.chdir(tmp_path.parent)
    relative = script.relative_to(tmp_path.parent)
    expected, lines = run([sys.executable, relative, "a b", "--x"], input="").stdout, []
    start({"worker": 1}).launch(relative, ["a b", "--x"], output=lambda _, line, out: out and lines.append(line)).wait()
    assert lines == expected.splitlines()


def test_module_and_command(tmp_path):
    write(
        tmp_path / "hello.py",
        "import json, os, sys; print(__name__, json.loads(os.environ['TF_CONFIG'])['task'], sys.argv[1:])",
    )
    done = cli("launch", "-j", "a=1", "--no-fork", "-m", "hello", "-v", cwd=tmp_path)
    assert done.stdout == "[a:0] __main__ {'type': 'a', 'index': 0} ['-v']\n"
    done = cli("launch", "-j", "a=1", "-e", "WORD=hi", "--no-fork", "sh", "-c", "printf $WORD; exit 7", status=1)
    assert done.stdout == "[a:0] hi\n"
    assert "a:0 exited with status 7" in done.stderr


def test_variables_read_at_import_take_effect(start, tmp_path):
    script = write(
        tmp_path / "early.py",
        "import os, sys\nos.environ['TF_CPP_MIN_LOG_LEVEL'] = '3'\nassert 'tensorflow' not in sys.modules",
    )
    start({"worker": 1}).launch(script).wait()

    def level_at_import():
        with open("/proc/self/environ") as at_start:
            return "TF_CPP_MIN_LOG_LEVEL=2" in at_start.read()

    jobs = {"quiet": {"tasks": 1, "env": {"TF_CPP_MIN_LOG_LEVEL": 2}}, "other": 1}
    assert cluster.launch(level_at_import, jobs) == {"quiet:0": True, "other:0": False}


def test_function_returns_by_task_with_distinct_random_streams():
    offset = 100

    def work(factor):
        import os
        import random

        import numpy as np
        import tensorflow as tf

        index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
        return offset + factor * index, (random.random(), np.random.random(), float(tf.random.uniform([])))

    returned = cluster.launch(work, {"worker": 3}, [2])
    assert {task: value[0] for task, value in returned.items()} == {"worker:0": 100, "worker:1": 102, "worker:2": 104}
    assert all(len(set(stream)) == 3 for stream in zip(*(value[1] for value in returned.values()), strict=True))


def test_launch_needs_no_main_guard():
    source = "import cluster; print(cluster.launch(lambda: 1, {'worker': 2}, output=None))"
    assert python(source).stdout == "{'worker:0': 1, 'worker:1': 1}\n"


def test_cause_is_told_from_a_casualty_that_ends_first(tmp_path):
    def work():
        import os
        import time

        if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 0:
            (tmp_path / "lost").touch()
            raise ConnectionResetError("lost my peer")
        while not (tmp_path / "lost").exists():
            time.sleep(0.01)
        time.sleep(0.2)
        raise KeyError("the real cause")

    with pytest.raises(
        ProgramError, match="worker:1 raised KeyError: 'the real cause'; casualties: worker:0"
    ) as caught:
        cluster.launch(work, {"worker": 2}, output=None)
    assert caught.value.task == "worker:1"
    assert 'in work\n    raise KeyError("the real cause")' in str(caught.value)


def test_one_task_can_be_restarted_alone(start, tmp_path):
    def work():
        import os

        index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
        with open(tmp_path / str(index), "a") as attempts:
            attempts.write("x")
        if index and (tmp_path / "1").read_text() != "xxx":
            raise SystemExit(3)

    run = start({"worker": 2}).launch(work, max_restarts=2, restart="task", output=None)
    run.wait()
    assert ([(tmp_path / name).read_text() for name in "01"], len(run.setbacks)) == (["x", "xxx"], 2)


def test_timeout_shows_stacks(start):
    def stuck_here():
        import threading

        print("waiting")
        threading.Event().wait()

    with pytest.raises(ProgramError, match=r"(?s)did not finish.*worker:0,1 at .* in stuck_here"):
        start({"worker": 2}).launch(stuck_here, timeout=3, output=None).wait()


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_stopping_reaches_daemons_that_ignore_sigterm(how):
    program = "trap '' TERM; (setsid sleep 300 & echo $!); sleep 300"
    with background([*CLI, "launch", "-j", "a=1", "--grace", 0.3, "--no-fork", "sh", "-c", program]) as owner:
        daemon = int(owner.stdout.readline().split()[1])
        assert not is_gone(daemon)
        getattr(owner, how)()
        owner.wait(30)
    assert eventually(lambda: is_gone(daemon))


def test_endless_line_is_passed_on_in_bounded_pieces(start):
    sizes = []
    command = ["-c", "head -c 5000000 /dev/zero | tr '\\0' x"]
    start({"a": 1}).launch("sh", command, fork=False, output=lambda _, line, __: sizes.append(len(line))).wait()
    assert (sum(sizes), max(sizes)) == (5_000_000, 2**20)


def test_bad_launches_are_refused(start):
    import threading

    for program, options, reason in [
        ("absent.py", {}, "cannot read the script"),
        (MIRRORED, {"serve": "worker"}, "no task is left"),
        (MIRRORED, {"serve": "wroker"}, "did you mean 'worker'"),
        (print, {"args": [threading.Lock()]}, "cannot be sent"),
        ("no-such-command", {"fork": False}, "no such command"),
    ]:
        with pytest.raises(ConfigError, match=reason):
            cluster.launch(program, {"worker": 1}, **options)


@pytest.mark.slow
def test_many_commands_that_end_at_once_all_start(start):
    cluster = start({"worker": 16})
    for _ in range(25):
        assert len(cluster.launch("true", fork=False).wait()) == 16


def test_the_allocator_is_tuned_but_the_users_settings_win_and_children_get_none(tmp_path):
    source = """
        import os
        'TF_CPP_MIN_LOG_LEVEL'
        print(os.environ["GLIBC_TUNABLES"])
        print(*(name for name in open("/proc/self/environ").read().replace("\\0", ":").split(":") if "glibc.malloc" in name))
    """
    settings = ["-e", "GLIBC_TUNABLES=glibc.malloc.hugetlb=0", "-e", "MALLOC_ARENA_MAX=7"]
    inherited, in_force = cli("launch", "-j", "a=1", *settings, write(tmp_path / "x.py", source)).stdout.splitlines()
    assert inherited == "[a:0] glibc.malloc.hugetlb=0"
    assert "trim_threshold" in in_force and "arena_max" not in in_force and in_force.endswith("hugetlb=0")


def test_a_strategy_does_not_sleep_for_a_replica_that_is_done(tmp_path):
    source = """
        import threading, tensorflow as tf
        returned, own = threading.Event(), threading.local()
        class SlowToGo:
            def __del__(self): returned.wait(5)
        def replica():
            own.value = SlowToGo()
            return 7
        tf.train.Coordinator.wait_for_stop = lambda *_: print("sleeps") or returned.set()
        print(tf.distribute.MirroredStrategy(["CPU:0"]).run(replica))
        returned.set()
    """
    assert cli("launch", "-j", "a=1", write(tmp_path / "x.py", source)).stdout == "[a:0] 7\n"


def test_what_a_program_leaves_open_is_flushed_at_its_exit(tmp_path):
    source = """
        import tensorflow as tf
        class Last:
            def __del__(self, say=print): say("finalized")
        last, file = Last(), open("left-open", "w")
        file.write("kept")
        tf.summary.create_file_writer("summaries", max_queue=100).set_as_default()
        tf.summary.write("the_last_loss", 1.0, step=1)
    """
    assert cli("launch", "-j", "a=1", write(tmp_path / "x.py", source), cwd=tmp_path).stdout == "[a:0] finalized\n"
    assert (tmp_path / "left-open").read_text() == "kept"
    assert b"the_last_loss" in next((tmp_path / "summaries").iterdir()).read_bytes()
