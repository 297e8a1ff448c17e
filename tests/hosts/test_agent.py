"""A real agent, reached through a TFCLUSTER_SSH that runs its command on this machine."""

import os

import psutil
import pytest
from support import eventually, is_gone, raises, write

from cluster import Cluster, StartError, launch

HOSTS = [{"name": "elsewhere", "address": "127.0.0.1"}]


@pytest.fixture(autouse=True)
def local_ssh(tmp_path, monkeypatch):
    script = write(tmp_path / "ssh", 'for last; do :; done; echo "a login banner"; exec sh -c "exec $last"')
    monkeypatch.setenv("TFCLUSTER_SSH", f"sh {script}")


def test_tasks_on_a_host_work_take_faults_and_are_lost_with_its_agent():
    with Cluster({"worker": 2}, hosts=HOSTS) as cluster:
        client, pids = cluster.connect(), [task.pid for task in cluster.tasks.values()]
        assert client.tensor(7, "worker:0").to("worker:1").numpy() == 7
        assert eventually(lambda: "serving worker:1" in cluster.logs("worker:1"))
        with cluster.partition("worker:0", "worker:1"), raises("UNAVAILABLE"):
            client.tensor(7, "worker:0").to("worker:1")
        (agent,) = [child for child in psutil.Process().children() if "remote.agent" in child.cmdline()[-1]]
        agent.kill()
        assert eventually(lambda: "lost with its host elsewhere" in cluster.tasks["worker:1"].ending)
    assert eventually(lambda: all(map(is_gone, pids)))


def test_a_programs_output_and_value_come_back():
    lines = []
    returned = launch(
        lambda: print("hello") or os.getpid(), {"a": 1}, hosts=HOSTS, output=lambda *line: lines.append(line)
    )
    assert returned["a:0"] != os.getpid() and ("a:0", "hello", True) in lines


def test_a_host_without_the_python_says_so():
    with pytest.raises(StartError, match=r"elsewhere cannot be used: .*nowhere"):
        Cluster({"worker": 1}, hosts=[{**HOSTS[0], "python": "/nowhere/python"}]).start()
