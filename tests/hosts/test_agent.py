"""A real agent, reached through a TFCLUSTER_SSH that runs its command on this machine."""

import json
import os
import subprocess

import psutil
import pytest
from support import CLI, background, eventually, is_gone, raises, write

from cluster import Cluster, ProgramError, StartError, launch

HOSTS = [{"name": "elsewhere", "address": "127.0.0.1"}]


@pytest.fixture(autouse=True)
def local_ssh(tmp_path, monkeypatch):
    script = write(tmp_path / "ssh", 'for last; do :; done; echo "a login banner"; exec sh -c "exec $last"')
    monkeypatch.setenv("TFCLUSTER_SSH", f"sh {script}")


def test_tasks_on_a_host_work_take_faults_and_are_lost_with_its_agent():
    with Cluster({"worker": 2}, hosts=HOSTS, network="proxied") as cluster:
        client, pids = cluster.connect(), [task.pid for task in cluster.tasks.values()]
        assert client.tensor(7, "worker:0").to("worker:1").numpy() == 7
        assert eventually(lambda: "serving worker:1" in cluster.logs("worker:1"))
        with cluster.partition("worker:0", "worker:1"), raises("UNAVAILABLE"):
            client.tensor(7, "worker:0").to("worker:1")
        agent_process().kill()
        assert eventually(lambda: "lost with its host elsewhere" in cluster.tasks["worker:1"].ending)
    assert eventually(lambda: all(map(is_gone, pids)))


def test_a_programs_output_and_value_come_back():
    lines = []
    returned = launch(
        lambda: print("hello") or os.getpid(), {"a": 1}, hosts=HOSTS, output=lambda *line: lines.append(line)
    )
    assert returned["a:0"] != os.getpid() and ("a:0", "hello", True) in lines


def test_stacks_usage_and_pdb_reach_a_host(tmp_path):
    script = write(tmp_path / "job.py", "import time\nanswer = 42\nbreakpoint()\nprint('ready')\ntime.sleep(300)")
    config = write(tmp_path / "job.json", json.dumps({"cluster": {"jobs": {"a": 1}, "hosts": HOSTS}}))
    with background([*CLI, "launch", "--config", config, "--no-fork", script], stdin=subprocess.PIPE) as launcher:
        print("p answer\nc", file=launcher.stdin, flush=True)
        assert "[a:0] 42\n" in list(iter(launcher.stdout.readline, "[a:0] ready\n"))
        with Cluster.attach() as cluster:
            assert eventually(lambda: cluster.stacks().headline == "a:0 at job.py:5")
            assert cluster.usage(0.1)["a:0"].memory > 10**6
        launcher.terminate()
        launcher.wait()


def test_a_host_without_the_python_says_so():
    with pytest.raises(StartError, match=r"elsewhere cannot be used: .*nowhere"):
        Cluster({"worker": 1}, hosts=[{**HOSTS[0], "python": "/nowhere/python"}]).start()


SAVE = "trap 'sleep 0.5; touch saved; exit' TERM; echo ready; sleep 300"


def agent_process():
    (agent,) = [child for child in psutil.Process().children() if "remote.agent" in child.cmdline()[-1]]
    return agent


@pytest.mark.parametrize("how", ["stop", "agent", "everyone"])
def test_a_program_on_a_host_gets_its_grace(how, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster = Cluster({"a": 1}, hosts=HOSTS)
    try:
        run = cluster.launch("sh", ["-c", SAVE], fork=False, output=None)
        cluster.wait_for_log("a:0", "ready")
        if how == "stop":
            run.stop()
        else:
            for process in [agent_process(), *(agent_process().children(True) if how == "everyone" else ())]:
                process.terminate()
        with pytest.raises(ProgramError, match="stopped$" if how == "stop" else "stopped by SIGTERM on elsewhere"):
            run.wait()
    finally:
        cluster.stop()
    assert (tmp_path / "saved").exists()


def test_a_login_that_a_busy_server_drops_is_tried_again(tmp_path, monkeypatch):
    drop = f"[ -e {tmp_path}/dropped ] || {{ touch {tmp_path}/dropped; echo kex_exchange_identification: closed >&2; exit; }}"
    monkeypatch.setenv("TFCLUSTER_SSH", f"sh {write(tmp_path / 'busy', f'{drop}; . {tmp_path}/ssh')}")
    assert launch("true", {"a": 1}, fork=False, hosts=HOSTS) == {"a:0": None}


def test_a_programs_own_entry_is_the_address_that_others_call():
    """A chief passes it on to its parameter servers."""
    lines = []
    options = {"fork": False, "hosts": HOSTS, "output": lambda _, line, __: lines.append(json.loads(line)["cluster"])}
    launch("printenv", {"chief": [2222], "ps": 1}, ["TF_CONFIG"], **options)
    assert lines[0] == lines[1]
