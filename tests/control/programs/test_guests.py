"""Launches on a cluster that another process owns."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import CLI, background, cli, eventually, is_gone, up, write

from cluster import Cluster, ProgramError
from cluster.hosts.fork import forker

LAUNCH = ["launch", "--cluster", "warm"]
SURROUNDINGS = """
    import json, os, sys, tempfile
    import helper
    print(json.dumps({
        "value": helper.VALUE, "folder": os.getcwd(), "umask": os.umask(0), "temporary": tempfile.gettempdir(),
        "variables": [os.environ.get(name) for name in ("OWNERS", "CALLERS", "GIVEN")],
        "parent": os.getppid(), "loaded": "tensorflow" in sys.modules and "keras" in sys.modules,
        "addresses": json.loads(os.environ["TF_CONFIG"])["cluster"],
    }))
"""
SLEEPER = """
    import os, signal, sys, time
    signal.signal(signal.SIGUSR1, lambda *_: print("nudged"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
    print(os.getpid())
    time.sleep(100)
"""


@pytest.fixture(scope="module")
def warm(tf_cluster_factory):
    with tf_cluster_factory({"worker": 1, "ps": 1}, name="warm", network="proxied") as cluster:
        yield cluster


def last_json(done):
    return json.loads(done.stdout.splitlines()[-1].partition(" ")[2])


def is_up(cluster):
    return all(task.state == "running" and not task.is_program for task in cluster.tasks.values())


def test_a_program_gets_its_callers_surroundings_and_fresh_modules(warm, tmp_path, monkeypatch):
    kept = warm.connect().variable(7, "ps:0")
    write(tmp_path / "script.py", SURROUNDINGS)
    callers = os.environ | {"CALLERS": "yes", "TMPDIR": str(tmp_path)}
    monkeypatch.setenv("OWNERS", "secret")
    seen = []
    for value in (1, 2, 3):
        write(tmp_path / "helper.py", f"VALUE = {value}")
        words = [*LAUNCH, "--serve", "ps", "-e", f"GIVEN={value}", "script.py"]
        seen.append(last_json(cli(*words, cwd=tmp_path, env=callers, umask=0o027)))
        assert is_up(warm)
    assert seen == [
        {
            "value": value,
            "folder": str(tmp_path),
            "umask": 0o027,
            "temporary": str(tmp_path),
            "variables": [None, "yes", str(value)],
            "parent": seen[0]["parent"],
            "loaded": True,
            "addresses": seen[0]["addresses"],
        }
        for value in (1, 2, 3)
    ]
    assert seen[0]["addresses"]["ps"] == warm.addresses["ps"]
    assert kept.read().to("worker:0").numpy() == 7


def test_an_edit_within_the_second_of_the_last_is_read(warm, tmp_path):
    script = """
        import importlib, os, pathlib, sys, time
        now = int(time.time())
        for value in (1, 2):
            pathlib.Path("edited.py").write_text(f"VALUE = {value}")
            os.utime("edited.py", (now, now))
            sys.modules.pop("edited", None)
            print(importlib.import_module("edited").VALUE)
    """
    done = cli(*LAUNCH, "--serve", "ps", write(tmp_path / "script.py", script), cwd=tmp_path)
    assert done.stdout == "[worker:0] 1\n[worker:0] 2\n"


def test_what_the_fork_server_imported_itself_is_read_afresh_too(warm, tmp_path):
    # The variable's name has the script go without TensorFlow, which only makes this quick.
    write(tmp_path / "script.py", "import sys; 'TF_CPP_MIN_LOG_LEVEL'; print(sys.modules['sitecustomize'].VALUE)")
    for folder, value in (("one", 1), ("one", 22), ("two", 333)):
        (tmp_path / folder / "lib").mkdir(parents=True, exist_ok=True)
        write(tmp_path / folder / "lib/sitecustomize.py", f"VALUE = {value}")
        env = os.environ | {"PYTHONPATH": "lib"}
        assert last_json(cli(*LAUNCH, "--serve", "ps", "../script.py", cwd=tmp_path / folder, env=env)) == value


@pytest.mark.slow
def test_a_failure_is_the_callers_and_leaves_the_cluster_up(warm, tmp_path):
    script = write(tmp_path / "script.py", "import sys; print('out'); print('err', file=sys.stderr); 1 / 0")
    files = ["--report", tmp_path / "page.html", "--trace", tmp_path / "trace.json"]
    done = cli(*LAUNCH, "--serve", "ps", "--max-restarts", 1, "--data-service", 1, *files, script, status=1)
    assert done.stdout == "[worker:0] out\n" * 2
    assert "[worker:0] err" in done.stderr and "restart 1 of 1" in done.stderr
    assert "The program failed: worker:0 raised ZeroDivisionError" in done.stderr
    assert "ZeroDivisionError" in (tmp_path / "page.html").read_text()
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert is_up(warm) and list(warm.tasks) == ["worker:0", "ps:0"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_signals_reach_the_program_and_it_ends_with_its_caller(warm, tmp_path, number, status):
    script = write(tmp_path / "script.py", SLEEPER)
    with background([*CLI, *LAUNCH, "--serve", "ps", script]) as launch:
        pid = int(launch.stdout.readline().split()[1])
        assert warm.tasks["worker:0"].pid == pid
        assert "running on this cluster already" in cli(*LAUNCH, script, status=1).stderr
        launch.send_signal(signal.SIGUSR1)
        assert launch.stdout.readline() == "[worker:0] nudged\n"
        launch.send_signal(number)
        assert (launch.stdout.read(), launch.wait()) == ("[worker:0] saved\n" * (status > 0), status)
    assert eventually(lambda: is_gone(pid) and is_up(warm), 5)


@pytest.mark.slow
def test_the_debugger_reads_the_callers_input(warm, tmp_path):
    script = write(tmp_path / "script.py", "x = 41\nbreakpoint()\nprint('end')")
    done = cli(*LAUNCH, "--serve", "ps", script, input="p x + 1\nc\n")
    assert "[worker:0] 42\n" in done.stdout and done.stdout.endswith("[worker:0] end\n")


@pytest.mark.slow
def test_a_function_is_launched_from_python(warm):
    with Cluster.attach("warm") as guest:
        assert guest.launch(lambda: os.environ["TFCLUSTER_RANK"]).wait() == {"worker:0": "0", "ps:0": "1"}
        with pytest.raises(ProgramError, match="KeyError") as caught:
            guest.launch(lambda: {}[1], serve="ps", output=None).wait()
        assert caught.value.task == "worker:0"
        assert guest.connect().tensor(1, "worker:0").to("ps:0").numpy() == 1


def test_what_cannot_work_is_refused(warm, tmp_path):
    script = write(tmp_path / "script.py", "")
    assert "--job is for a new cluster" in cli(*LAUNCH, "-j", "worker=2", script, status=2).stderr
    assert "did you mean 'warm'" in cli("launch", "--cluster", "wram", script, status=2).stderr
    elsewhere = "import sys; from cluster.commands.main import main; sys.prefix = '/elsewhere'; main()"
    done = subprocess.run([sys.executable, "-c", elsewhere, *LAUNCH, script], capture_output=True, text=True)
    assert done.returncode == 2 and "this launch from the one in /elsewhere" in done.stderr


@pytest.mark.parametrize("is_killed", [False, True])
def test_nothing_outlives_the_cluster(tmp_path, is_killed):
    (tmp_path / "job").mkdir()
    write(tmp_path / "job/script.py", f"{SLEEPER}    'TF_CPP_MIN_LOG_LEVEL'")
    write(tmp_path / "job/job.yaml", "cluster: {jobs: {worker: {tasks: 1, script: script.py}}}")
    with (
        up("--name", "brief", os.path.relpath(tmp_path / "job/job.yaml")) as (owner, _),
        background([*CLI, "launch", "--cluster", "brief"], cwd=tmp_path, stderr=subprocess.PIPE) as launch,
    ):
        launch.stdout.readline()
        family = psutil.Process(owner.pid).children(recursive=True)
        if is_killed:
            owner.kill()
        else:
            cli("down", "--name", "brief")
        assert (launch.stdout.read(), launch.wait()) == ("" if is_killed else "[worker:0] saved\n", 1)
        assert ("cluster has stopped" if is_killed else "was stopped") in launch.stderr.read()
        assert eventually(lambda: all(is_gone(process.pid) for process in family))


def test_fork_servers_do_not_pile_up_and_take_no_logs_with_them(warm, monkeypatch):
    monkeypatch.setattr(forker, "_IDLE_SECONDS", 0)
    with Cluster.attach("warm") as guest:
        for number in range(8):
            guest.launch("true", fork=False, env={"TF_ANYTHING": number}).wait()
    assert sum("fork.server" in str(child.cmdline()) for child in psutil.Process().children()) <= 5
    assert all(map(os.path.exists, warm.state.tasks["worker:0"].log_files))


def test_a_job_that_was_added_can_be_served(start):
    cluster = start({"worker": 1}, name="grown", in_process=False)
    kept = cluster.connect().variable(1, cluster.add("ps"))
    cli("launch", "--cluster", "grown", "--serve", "ps", "--no-fork", "true")
    assert kept.numpy() == 1


def test_other_gpus_than_the_clusters_are_refused(tmp_path, monkeypatch):
    write(tmp_path / "nvidia-smi", "#!/bin/sh\necho 'GPU 0: a'; echo 'GPU 1: b'").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    words = ["launch", "--cluster", "gpus", "--gpus", 1, "--no-fork", "printenv", "CUDA_VISIBLE_DEVICES"]
    with up("--name", "gpus", "-j", "worker=1"):
        assert "decides its GPUs" in cli(*words, env=os.environ | {"CUDA_VISIBLE_DEVICES": "1"}, status=2).stderr
        assert cli(*words).stdout == "[worker:0] 0\n"
