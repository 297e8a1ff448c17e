"""Whatever happens around the owner, its state stays true, its faults can be undone, and its cluster can be stopped."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest
from support import CLI, CONFIGS, background, cli, eventually, is_gone, python, run, up, write

from cluster import Cluster, ClusterError, ProgramError
from cluster.control.named import registry
from cluster.events import History

SMALL_DISK = ["unshare", "--map-root-user", "--mount"]


def test_a_listener_that_fails_costs_the_owner_nothing(start):
    def fail(_):
        raise BrokenPipeError

    cluster = start({"worker": 2}, history=History(fail))
    with cluster.pause("worker:0"):
        assert cluster.kill("worker:1") == "killed"
    assert [task.state for task in cluster.tasks.values()] == ["running", "dead"]


def test_up_ends_when_its_reader_goes():
    with background([*CLI, "up", "--json", "-j", "worker=2"], stderr=subprocess.STDOUT) as owner:
        pids = [task["pid"] for task in json.loads(owner.stdout.readline())["tasks"]]
        owner.stdout.close()
        os.kill(pids[0], signal.SIGKILL)
        assert owner.wait(30) == 128 + signal.SIGPIPE
    assert all(map(is_gone, pids))


def test_launch_ends_when_its_reader_goes():
    with background(
        [*CLI, "launch", "-j", "a=1", "--no-fork", "sh", "-c", "while echo x; do sleep .01; done"]
    ) as owner:
        owner.stdout.readline()
        owner.stdout.close()
        assert owner.wait(30) == 128 + signal.SIGPIPE


@pytest.mark.parametrize(
    "arguments",
    [
        ["spec", "-j", "a=1"],
        ["up", "-j", "a=1"],
        ["up", "-j", "a=1", "--detach"],
        ["run", CONFIGS / "tour.yaml"],
        ["launch", "-j", "a=1", "--no-fork", "echo", "hi"],
    ],
    ids=["spec", "up", "detach", "run", "launch"],
)
def test_output_that_cannot_be_written_is_an_error(arguments):
    done = run(["sh", "-c", '"$@" > /dev/full', "sh", *CLI, *arguments], status=1)
    assert done.stderr.splitlines()[-1] == "error: No space left on device"


def test_a_report_that_cannot_be_written_is_named_and_the_other_is_kept(tmp_path):
    done = cli("run", CONFIGS / "tour.yaml", "--report", "/dev/full", "--junit", tmp_path / "j.xml", status=1)
    assert done.stderr == "error: cannot write /dev/full: No space left on device\n"
    assert "<testcase" in (tmp_path / "j.xml").read_text()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("up -j a=1 --log-dir $0", 3), ("launch -j a=1 --log-dir $0 --no-fork sh -c 'echo hi; true'", 1)],
    ids=["server", "program"],
)
def test_logs_on_a_full_disk_are_an_error(tmp_path, arguments, status):
    if not shutil.which("unshare") or subprocess.run([*SMALL_DISK, "mount", "-t", "tmpfs", "x", tmp_path]).returncode:
        pytest.skip("a small disk cannot be made here")
    script = f'mount -t tmpfs -o size=4k x $0; head -c 4096 /dev/zero > $0/ballast; "$@" {arguments}'
    assert "o space" in run([*SMALL_DISK, "sh", "-c", script, tmp_path, *CLI], status=status).stderr


def test_logs_and_working_folder_may_be_removed(start, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    cluster, lines = start({"a": 1}, log_dir=work / "logs"), []
    script = f"echo before; while [ -d {work} ]; do sleep .01; done; echo after"
    launched = cluster.launch("sh", ["-c", script], fork=False, output=lambda _, line, __: lines.append(line))
    assert eventually(lambda: lines)
    shutil.rmtree(work)
    launched.wait()
    assert lines == ["before", "after"]
    assert f"pid {cluster.restart('a:0').pid}" in cluster.logs("a:0")


def test_output_that_fails_ends_the_run(start):
    def fail(*_):
        raise KeyError("mine")

    cluster = start({"a": 1})
    with pytest.raises(KeyError, match="mine"):
        cluster.launch("sh", ["-c", "echo; sleep 100"], fork=False, output=fail).wait()
    assert cluster.tasks["a:0"].state == "dead"
    with pytest.raises(ProgramError):
        cluster.launch("false", fork=False).wait()


def test_a_cluster_is_found_after_its_runtime_folder_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(runtime := tmp_path / "run"))
    runtime.mkdir()
    name = f"logout-{os.getpid()}"
    with up("-j", "worker=1", "--name", name) as (owner, _):
        # Logging out, logging in again, and a cleaner at work.
        for change in (lambda: shutil.rmtree(runtime), runtime.mkdir, lambda: shutil.rmtree(runtime / "tfcluster")):
            change()
            assert eventually(lambda: name in cli("ls").stdout)
        cli("down", "--name", name)
        assert owner.wait(30) == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGCONT])
def test_a_pause_ends_when_someone_else_kills_or_resumes_the_task(start, number):
    cluster = start({"worker": 1})
    with cluster.pause("worker:0"):
        os.kill(cluster.tasks["worker:0"].pid, number)
        assert eventually(lambda: not cluster.faults)
    assert cluster.restart("worker:0").state == "running"


@pytest.mark.slow
def test_ctrl_c_at_any_moment_leaves_the_state_true():
    python("""
        import random, signal, psutil
        from cluster import Cluster

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        chance = random.Random(1)
        with Cluster({"worker": 2}, network="proxied") as c:
            client = c.connect(timeout=20)
            variable = client.variable(1, "worker:0")
            verbs = [
                (0.003, lambda: c.pause("worker:0").undo()),
                (0.003, lambda: c.partition("client:0", "worker:0").undo()),
                (0.05, lambda: c.restart("worker:1")),
                (0.05, lambda: c.replace("worker:1")),
                (0.05, lambda: c.remove(c.add("worker"))),
                (0.002, variable.numpy),
            ]
            for longest, verb in verbs * 8:
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, longest))
                    while True:
                        verb()
                except KeyboardInterrupt:
                    c.undo()
                assert not c.faults and variable.numpy() == 1
                for task in c.tasks.values():
                    assert task.state == "running" and psutil.Process(task.pid).status() != "stopped"
            assert all(client.tensor(2, task).numpy() == 2 for task in c.tasks)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                c.stop()
                signal.pause()
            except KeyboardInterrupt:
                pass
        assert psutil.Process().children() == []
    """)


def test_switch_stops_the_cluster_that_it_left_and_numbers_as_a_run_does(tmp_path):
    scenario = write(
        tmp_path / "switch.yaml",
        """
        cluster: {jobs: {worker: 2}}
        steps:
          - switch: {jobs: {worker: 1}}
          - add: worker
          - kill: worker:1
          - connect
          - close
          - connect
          - use: client:1
        """,
    )
    source = """
        import sys, psutil
        from cluster.events import History
        from cluster.scenario.runner import run_scenario
        from cluster.scenario.scenario import Scenario
        assert run_scenario(Scenario.load(sys.argv[1]), History())
        assert psutil.Process().children() == []
    """
    python(source, scenario)


def test_a_signal_handler_can_stop_a_cluster_that_is_starting():
    python(
        """
        import signal, sys
        from cluster import Cluster
        from cluster.events import History

        def stop(*_):
            cluster.stop()
            sys.exit(7)

        signal.signal(signal.SIGUSR1, stop)
        cluster = Cluster({"worker": 2}, history=History(lambda _: signal.raise_signal(signal.SIGUSR1)))
        cluster.start()
        """,
        status=7,
    )


def test_a_fork_leaves_the_parents_sockets_blocking():
    python("""
        import os, socket
        from cluster import Cluster

        socket.setdefaulttimeout(30)
        own, _ = socket.socketpair()
        own.settimeout(None)
        with Cluster({"worker": 1}, network="proxied") as cluster:
            client = cluster.connect()
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)
            assert os.get_blocking(own.fileno())
            cluster.restart("worker:0")
            assert client.op("Neg", 1, task="worker:0").numpy() == -1
    """)


def test_an_attachment_does_not_move_to_the_next_cluster_of_its_name(start):
    first = start({"worker": 1}, name="reused")
    with Cluster.attach("reused") as attached:
        task = attached.tasks["worker:0"]
        first.stop()
        second = start({"worker": 1}, name="reused")
        assert task.state == "dead" and attached.state.stopped
        with pytest.raises(ClusterError, match="stopped"):
            attached.kill("worker:0")
        attached.down()
    assert second.tasks["worker:0"].state == "running"


def test_the_record_is_put_back_after_an_attempt_that_failed(start):
    start({"worker": 1}, name="stubborn")
    folder = os.path.join(os.environ["XDG_RUNTIME_DIR"], "tfcluster")
    os.chmod(folder, 0o755)
    try:
        os.unlink(os.path.join(folder, "stubborn.sock"))
        time.sleep(0.5)
    finally:
        os.chmod(folder, 0o700)
    assert eventually(lambda: "stubborn" in registry.running())


def test_ctrl_c_in_a_fault_step_leaves_no_fault_on_a_running_cluster(start, tmp_path):
    cluster = start({"worker": 1}, name="borrowed")
    path = write(tmp_path / "fault.yaml", "steps: [{fail_kernel: 'worker:0'}, {sleep: 60}]")
    with background([*CLI, "run", "--cluster", "borrowed", path]) as runner:
        assert eventually(lambda: cluster.faults)
        runner.send_signal(signal.SIGINT)
        assert runner.wait(60) == 130
    assert not cluster.faults
