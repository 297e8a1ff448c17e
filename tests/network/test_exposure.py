"""Nobody gets in but the owner's user, on the owner's machine."""

import json
import os
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from outsider import FIXED_PORTS, OPEN_PORT, is_served
from support import ROOT, cli, eventually, port_of, python, run, up, write

from cluster import Cluster, ProgramError, launch
from cluster.client.client import session_of
from cluster.network.guard import port_filter

MODES = ["processes", "in-process", "proxied", "programs", "commands", "data-service", "exec"]
QUICK = [("processes", "user"), ("processes", "host-no-ipv6"), ("in-process", "host"), ("proxied", "user")]


def call_from_outside(mode, who):
    unshare = ["unshare", "--net", *([] if who == "user" else ["--map-root-user"])]
    probe = [*unshare, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("a network namespace cannot be made here, and only root can be a second user")
    return json.loads(run([*unshare, sys.executable, ROOT / "tests/network/outsider.py", mode, who]).stdout)


@pytest.mark.parametrize(
    ("mode", "who"),
    [
        pytest.param(mode, who, marks=() if (mode, who) in QUICK else pytest.mark.slow)
        for mode in MODES
        for who in ("user", "host", "host-no-ipv6")
    ],
)
def test_nothing_is_served_to_another_user_or_host(mode, who):
    outcome = call_from_outside(mode, who)
    assert outcome["served"] == [OPEN_PORT]
    assert outcome["attempts"] > 50
    # The two tasks, a replacement, the client and the open one, and those that the programs add.
    assert outcome["ports"] >= 5 + 2 * (mode in ("programs", "commands", "data-service", "exec"))


@pytest.mark.slow
@pytest.mark.parametrize("who", ["user", "host"])
def test_trusted_opens_up(who):
    assert FIXED_PORTS[0] in call_from_outside("trusted", who)["served"]


def test_closed_client_serves_nobody(start):
    client = start().connect()
    port = session_of(client).connection.server_def.port
    assert is_served("127.0.0.1", port, 30)
    client.close()
    assert not is_served("127.0.0.1", port, 30)


BROKEN = {
    "filter-ignored": "port_filter.attach = lambda *_: None",
    "filter-refused": "port_filter.attach = lambda *_: os.close(-1)",
    "users-unknown": "port_filter.is_own_user = lambda _: False",
    "other-family": "port_filter.family = lambda: socket.AF_INET",
}


@pytest.mark.parametrize("in_process", [False, True], ids=["processes", "in-process"])
@pytest.mark.parametrize("flaw", BROKEN)
@pytest.mark.slow
def test_a_start_that_cannot_be_guarded_is_refused_and_trusted_works(flaw, in_process):
    if flaw == "other-family" and port_filter.family() == socket.AF_INET:
        pytest.skip("needs IPv6")
    source = f"""
        import os, socket
        from cluster import Cluster, StartError
        from cluster.network.guard import port_filter
        {BROKEN[flaw]}
        try:
            Cluster({{"worker": 1}}, in_process={in_process}).start()
        except StartError as error:
            print(error)
        if "{flaw}" != "other-family":
            with Cluster({{"worker": 1}}, in_process={in_process}, network="trusted") as c:
                assert c.connect().tensor([1] * 10**5, "worker:0").numpy().sum() == 10**5
    """
    said = python(source).stdout
    assert "cannot be kept out, because" in said and "--network trusted" in said


def test_a_program_whose_server_escapes_the_filter_is_killed():
    if port_filter.family() == socket.AF_INET:
        pytest.skip("needs IPv6")
    source = """
import json, os, socket, time
port = int(json.loads(os.environ["TF_CONFIG"])["cluster"]["a"][0].rpartition(":")[2])
server = socket.create_server(("", port), reuse_port=True)
time.sleep(100)
"""
    with pytest.raises(ProgramError, match="outside the port filter"):
        launch(sys.executable, {"a": 1}, ["-c", source], fork=False)


def guard_of(pid):
    (guard,) = [child for child in psutil.Process(pid).children() if "guard.server" in " ".join(child.cmdline())]
    return guard


def test_when_its_guard_is_killed_a_task_serves_on_or_is_reported_dead():
    with up("-j", "worker=2") as (owner, described), Cluster.attach() as cluster:
        ports = [port_of(task["address"]) for task in described["tasks"]]
        guard_of(owner.pid).kill()
        task = cluster.tasks["worker:1"]
        assert eventually(lambda: "its guard had died" in task.ending or is_served("127.0.0.1", ports[1], 0.3))
        cli("restart", "worker:0")
        assert is_served("127.0.0.1", ports[0], 30)


def test_a_task_gets_the_connection_itself_where_the_kernel_allows():
    with up("-j", "worker=1") as (owner, described):
        task = psutil.Process(described["tasks"][0]["pid"])
        with open(f"/proc/{task.pid}/status") as theirs, open("/proc/self/status") as ours:
            filters = [[line for line in status if line.startswith("Seccomp_filters")] for status in (theirs, ours)]
        if filters[0] == filters[1]:
            pytest.skip("here all connections are relayed")
        with socket.create_connection(("127.0.0.1", port_of(described["tasks"][0]["address"]))) as caller:
            assert caller.recv(1)
            assert caller.getsockname()[1] in [entry.raddr.port for entry in task.net_connections() if entry.raddr]
            assert eventually(lambda: guard_of(owner.pid).num_threads() == 1)


def test_a_programs_own_listener_and_sitecustomize_are_left_alone(tmp_path):
    def talk_to_myself():
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as caller:
            return server.accept()[1] == caller.getsockname()

    assert launch(talk_to_myself, {"a": 1}) == {"a:0": True}
    write(tmp_path / "sitecustomize.py", "OWN = True")
    source = "import sitecustomize, sys; print(sitecustomize.OWN, [p for p in sys.path if 'hosts/site' in p])"
    done = cli(
        "launch", "-j", "a=1", "--no-fork", sys.executable, "-c", source, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert done.stdout == "[a:0] True []\n"


def test_exec_keeps_its_port_for_a_child_that_its_command_leaves_behind(start, tmp_path):
    start({"worker": 1}, name="left")
    child = """
import json, os, socket, sys, time
time.sleep(1.5)
port = int(json.loads(os.environ["TF_CONFIG"])["cluster"]["localhost"][0].split(":")[1])
try:
    socket.socket().bind(("", port))
except OSError:
    print("kept")
"""
    starter = "import subprocess, sys; subprocess.Popen([sys.executable, '-c', sys.argv[1]])"
    assert cli("exec", "--name", "left", "--", sys.executable, "-c", starter, child).stdout == "kept\n"
