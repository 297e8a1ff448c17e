import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest
from lab import HOSTS, OWNER
from support import CONFIGS, background, cli, eventually, raises, run, up, write

from cluster import Cluster, StartError

BOTH = ["--host", "alpha", "--host", "beta"]
CALL_EVERY_PORT = """
import json, sys, grpc
from cluster.network.identity import new_identity
own = new_identity()
served = []
for target in sys.argv[1:]:
    import ssl
    channels = [grpc.insecure_channel(target)]
    try:
        # The certificate is public, so an outsider can trust it. What it lacks is the key.
        theirs = ssl.get_server_certificate(tuple(target.split(":")), timeout=2).encode()
        for pair in ((), own):
            credentials = grpc.ssl_channel_credentials(theirs, *pair)
            channels.append(grpc.secure_channel(target, credentials, [("grpc.ssl_target_name_override", "tfcluster")]))
    except OSError:
        pass
    for channel in channels:
        try:
            channel.unary_unary("/tensorflow.WorkerService/GetStatus")(b"", timeout=3)
            served.append(target)
        except grpc.RpcError as error:
            if "failed to connect" not in error.details():
                served.append(f"{target}: {error.details()}")
print(json.dumps(served))
"""


@pytest.mark.parametrize("network", ["direct", "trusted"])
def test_examples_run_across_two_hosts(network):
    names = ["tour", "functions", "membership", *["faults"] * (network != "trusted")]
    cli("run", *BOTH, "--network", network, *(CONFIGS / f"{name}.yaml" for name in names))


@pytest.mark.parametrize("network", ["direct", "proxied"])
def test_training_runs_and_recovers_across_two_hosts(tmp_path, network):
    arguments = ["--checkpoints", tmp_path, "--crash-at", 12]
    options = ["-j", "worker=3", *BOTH, "--network", network, "--max-restarts", 1]
    done = cli("launch", *options, CONFIGS / "programs/mirrored.py", *arguments)
    assert done.stdout.count('"ok": true, "workers": 3, "resumed_from": 10') == 3
    cli("run", *BOTH, "--network", network, CONFIGS / "preemption.yaml")


def test_placement_logs_and_large_tensors(lab):
    with Cluster({"worker": 3, "ps": {"tasks": 2, "hosts": "beta"}}, hosts=["alpha", "beta"]) as cluster:
        assert [task.host for task in cluster.tasks.values()] == ["alpha", "beta", "alpha", "beta", "beta"]
        for task in cluster.tasks.values():
            assert task.pid in [process.pid for process in lab.strays(task.host)]
        assert eventually(lambda: "serving ps:1" in cluster.logs("ps:1"))
        array = np.arange(10**7, dtype=np.float32)
        assert np.array_equal(cluster.connect().tensor(array, "worker:0").to("ps:0").numpy(), array)
        assert cluster.launch(lambda: os.uname().nodename, serve="ps").wait() == {
            "worker:0": "alpha",
            "worker:1": "beta",
            "worker:2": "alpha",
        }


def test_tf_config_with_one_port_on_both_hosts():
    tf_config = {"cluster": {"worker": ["alpha:2222", "beta:2222"]}}
    for network in ("direct", "trusted"):
        with Cluster.from_tf_config(tf_config, hosts=["alpha", "beta"], network=network) as cluster:
            assert cluster.connect().tensor(1, "worker:0").to("worker:1").numpy() == 1


@pytest.mark.parametrize(("network", "is_open"), [("direct", False), ("trusted", True)])
def test_third_host_is_served_only_on_a_trusted_network(lab, network, is_open):
    places = {None: OWNER, "alpha": HOSTS["alpha"], "beta": HOSTS["beta"]}
    before = {host: lab.listeners(host) for host in places}
    with Cluster({"worker": 2}, hosts=["alpha", "beta"], network=network) as cluster:
        assert cluster.connect().tensor(1, "worker:0").to("worker:1").numpy() == 1
        targets = [
            f"{address}:{port}" for host, address in places.items() for port in lab.listeners(host) - before[host]
        ]
        served = json.loads(run([*lab.on("gamma"), sys.executable, "-c", CALL_EVERY_PORT, *targets]).stdout)
        assert len(targets) >= (2 if is_open else 5)
        assert served == (targets if is_open else [])
        for host in ("alpha", "beta"):
            assert not any("PRIVATE KEY" in str([p.cmdline(), p.environ()]) for p in lab.strays(host))


@pytest.mark.parametrize("network", ["direct", "proxied", "trusted"])
def test_cut_link_gives_an_error_on_time_and_then_a_lost_host(lab, network):
    with Cluster({"worker": 2}, hosts=["alpha", "beta"], network=network) as cluster:
        client = cluster.connect(timeout=1)
        near, far = client.variable(1, "worker:0"), client.variable(2, "worker:1")
        with lab.unplugged("beta"):
            began = time.monotonic()
            with raises("DEADLINE_EXCEEDED", match="worker:1"):
                far.numpy()
            assert time.monotonic() - began < 2
            assert near.numpy() == 1
            assert eventually(lambda: cluster.tasks["worker:1"].state == "dead", 12)
            with raises("UNAVAILABLE", match="lost with its host beta"):
                far.numpy()
            assert cluster.replace("worker:1").host == "alpha"
            with client.options(timeout=30):
                assert near.read().to("worker:1").numpy() == 1
            assert eventually(lambda: not lab.strays("beta", ignoring="sshd"), 30)


@pytest.mark.parametrize("network", ["direct", "proxied", "trusted"])
def test_an_interrupted_call_to_a_lost_host_ends_and_tensorflow_stays_usable(lab, network):
    source = """
        import signal, sys, pytest, tensorflow as tf
        from cluster import Cluster

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Cluster({"worker": 2}, hosts=["alpha", "beta"], network=sys.argv[1]) as cluster:
            cluster.attach_tensorflow()
            with tf.device("/job:worker/task:0"):
                near = tf.Variable(1)
            with tf.device("/job:worker/task:1"):
                far = tf.Variable(2)
            input("ready\\n")
            with pytest.raises(KeyboardInterrupt):
                print("calling", flush=True)
                far.numpy()
            print(near.numpy(), flush=True)
    """
    with background([sys.executable, "-c", textwrap.dedent(source), network], stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ready\n"
        with lab.unplugged("beta"):
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "calling\n"
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            began = time.monotonic()
            assert process.stdout.readline() == "1\n"
            # Most of this passes before the host counts as lost.
            assert time.monotonic() - began < 20
        assert process.wait(30) == 0


def test_nothing_is_left_after_sigkill_of_the_owner(lab):
    before = lab.listeners("alpha"), lab.listeners("beta")
    with up("-j", "worker=2", *BOTH) as (owner, _):
        cli("pause", "worker:1")
        assert "beta" in cli("ps").stdout
        assert all(len(lab.strays(host)) >= 4 for host in ("alpha", "beta"))
        owner.kill()
    assert eventually(lambda: not lab.strays("alpha") + lab.strays("beta"), 10)
    assert (lab.listeners("alpha"), lab.listeners("beta")) == before


@pytest.mark.parametrize("network", ["direct", "trusted"])
def test_hosts_that_cannot_reach_each_other_are_named(lab, network):
    with lab.blocked("alpha", HOSTS["beta"]):
        said = cli("launch", *BOTH, "--network", network, "-j", "worker=2", "--no-fork", "true", status=3).stderr
    assert f"alpha cannot reach beta at {HOSTS['beta']}:" in said and "this machine" not in said


def test_the_port_between_hosts_can_be_fixed_and_a_launch_needs_no_way_back(lab):
    arguments = [*BOTH, "--gateway-port", 7000, "-j", "worker=2"]
    with contextlib.ExitStack() as firewall:
        for host in ("alpha", "beta"):
            firewall.enter_context(lab.blocked(host, OWNER, port=7000))
        assert cli("launch", *arguments, CONFIGS / "programs/mirrored.py").stdout.count('"ok": true') == 2
        assert f"beta cannot reach this machine at {OWNER}:7000" in cli("up", *arguments, status=3).stderr


def test_twenty_hosts_behind_one_bastion_start(lab, tmp_path, monkeypatch):
    own = (lab.folder / "ssh_config").read_text()
    config = write(tmp_path / "config", f"{own}Host node*\n HostName beta\n ProxyJump alpha\n")
    monkeypatch.setenv("TFCLUSTER_SSH", f"ssh -F {config}")
    hosts = [f"--host=node{number}" for number in range(20)]
    assert cli("launch", *hosts, "-j", "worker=20", "--no-fork", "hostname").stdout.count("] beta") == 20


def test_a_data_service_works_across_hosts():
    assert "PASSED" in cli("run", *BOTH, CONFIGS / "job.yaml").stdout


def test_unusable_hosts_are_named_before_anything_starts(lab, tmp_path):
    older = write(
        tmp_path / "older python",
        f"""
        #!/bin/sh
        echo 'a login banner'
        exec {sys.executable} -c 'import cluster.version as own; own.__version__ = "0.0.1"; from cluster.hosts.remote.agent import main; main()'
        """,
    )
    older.chmod(0o755)
    for host, reason in [
        ("gamma", "Host key verification failed"),
        ({"name": "beta", "python": f"/absent; touch {tmp_path}/ran"}, "No such file"),
        ({"name": "beta", "python": os.path.realpath(sys.executable)}, "tfcluster is not installed"),
        ({"name": "beta", "python": str(older)}, "beta has tfcluster 0.0.1"),
    ]:
        cluster = Cluster({"worker": 2}, hosts=["alpha", host], log_dir=tmp_path / "logs")
        with pytest.raises(StartError, match=reason):
            cluster.start()
    assert list((tmp_path / "logs").iterdir()) == []
    assert not (tmp_path / "ran").exists()


def test_a_guest_launches_on_other_hosts_without_its_variables(tmp_path):
    script = write(
        tmp_path / "script.py", "import os; print(os.uname().nodename, os.getcwd(), os.environ.get('SECRET'))"
    )
    with up("--name", "far", "-j", "worker=2", *BOTH):
        done = cli("launch", "--cluster", "far", script, cwd=tmp_path, env=os.environ | {"SECRET": "1"})
    assert sorted(done.stdout.splitlines()) == [f"[worker:0] alpha {tmp_path} None", f"[worker:1] beta {tmp_path} None"]
