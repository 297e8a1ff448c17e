import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import CLI, background, cli, eventually, is_gone, listening_ports, port_of, python, up, write

from cluster import Cluster, ClusterError, StartError
from cluster.native import addresses


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_nothing_is_left_when_the_owner_ends(number, status, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with up("-j", "worker=2", "--network", "proxied") as (owner, described):
        cli("pause", "worker:0")
        family = psutil.Process(owner.pid).children(recursive=True)
        ports = {c.laddr.port for process in family for c in process.net_connections() if c.status == "LISTEN"}
        assert len(family) == 5
        assert len(ports) == 4
        assert port_of(described["tasks"][0]["address"]) in ports
        owner.send_signal(number)
        assert owner.wait(30) == status
    assert eventually(lambda: all(is_gone(process.pid) for process in family))
    assert eventually(lambda: not ports & listening_ports())
    assert list(tmp_path.iterdir()) == []
    assert json.loads(cli("ls", "--json").stdout) == []


def test_nothing_is_left_of_a_killed_in_process_owner(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with up("-j", "worker=1", "--in-process") as (owner, described):
        assert described["tasks"][0]["pid"] == owner.pid
    assert eventually(lambda: port_of(described["tasks"][0]["address"]) not in listening_ports())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("in_process", [False, True])
def test_python_leaves_nothing_and_never_imports_tensorflow(in_process):
    source = """
        import contextlib, os, socket, sys, psutil
        from cluster import Cluster
        before = dict(os.environ)
        with contextlib.suppress(KeyError), Cluster({"worker": 2}, in_process=sys.argv[1] == "True") as c:
            variable = c.connect().variable(1, "worker:1")
            raise KeyError
        assert psutil.Process().children(recursive=True) == []
        for address in c.addresses["worker"]:
            assert socket.socket().connect_ex(("127.0.0.1", int(address.split(":")[1])))
        assert "tensorflow" not in sys.modules and dict(os.environ) == before
        forgotten = Cluster({"worker": 1}).connect(asynchronous=True).op("Neg", 1, task="worker:0")
    """
    done = python(source, in_process)
    assert done.stdout + done.stderr == ""


def test_ctrl_c_works_during_a_call(tmp_path):
    scenario = write(
        tmp_path / "stuck.yaml",
        """
        cluster: {jobs: {worker: 1}}
        steps:
          - op: {name: q, type: FIFOQueueV2, task: worker:0, attrs: {component_types: [float32]}}
          - op: {type: QueueDequeueV2, inputs: [q], attrs: {component_types: [float32]}}
            timeout: 1h
        """,
    )
    with background([*CLI, "run", scenario, "--junit", tmp_path / "junit.xml"]) as owner:
        assert "FIFOQueueV2" in owner.stdout.readline()
        owner.send_signal(signal.SIGINT)
        assert owner.wait(30) == 130
    assert "interrupted" in (tmp_path / "junit.xml").read_text()


def test_failed_start_names_the_task_and_stops_the_rest():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartError, match=f"ps:0 could not start: port {port} .* in use"):
            Cluster({"worker": 2, "ps": [port]}).start()
        assert f"port {port}" in cli("up", "-j", f"ps=localhost:{port}", "--detach", status=3).stderr
    with pytest.raises(StartError, match=r"ps:0 could not start: it lost its fork server"):
        Cluster({"worker": 2, "ps": {"tasks": 40, "env": {"PYTHONHOME": "/nowhere"}}}).start()


def test_two_clusters_never_share_a_fixed_port(start):
    port = port_of(start().addresses["worker"][0])
    with pytest.raises(StartError, match="in use"):
        Cluster({"worker": [port]}).start()


@pytest.mark.parametrize("network", ["direct", "proxied"])
def test_fixed_port_can_be_used_again_at_once(network):
    jobs = {"worker": 1}
    for _ in range(2):
        with Cluster(jobs, network=network) as cluster:
            assert cluster.connect().tensor(1, "worker:0").numpy() == 1
            assert jobs in ({"worker": 1}, cluster.addresses)
            jobs = cluster.addresses
    with pytest.raises(ClusterError, match="stopped"):
        cluster.connect()


def test_job_settings_reach_the_task(start):
    cluster = start({"worker": {"tasks": 2, "threads": 3, "env": {"COLOR": 7}}, "ps": 1})
    wanted = ["COLOR", "CUDA_VISIBLE_DEVICES", "TF_NUM_INTRAOP_THREADS"]
    seen = cluster.launch(
        sys.executable, ["-c", f"import os; print([os.getenv(name) for name in {wanted}])"], fork=False
    )
    seen.wait()
    assert [cluster.logs(task).splitlines()[-1] for task in cluster.tasks] == [
        "['7', '', '3']",
        "['7', '', '3']",
        "[None, '', None]",
    ]


@pytest.mark.slow
def test_proxy_variables_change_nothing():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        proxies = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "ALL_PROXY"], url)
        cli("run", "configs/tour.yaml", "configs/faults.yaml", env=os.environ | proxies)
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_eight_clusters_at_once_never_cross():
    def use(number):
        with Cluster({"worker": 2}) as cluster:
            client = cluster.connect()
            variable = client.variable(number, "worker:0", shared_name="same")
            return variable.read().to("worker:1").numpy(), cluster.addresses["worker"]

    with ThreadPoolExecutor(8) as pool:
        values, addresses = zip(*pool.map(use, range(8)), strict=True)
    assert values == tuple(range(8))
    assert all(len(set(pair)) == 2 for pair in addresses)


@pytest.mark.slow
def test_two_hundred_cycles_accumulate_nothing():
    source = """
        import grpc, json, psutil, time
        from cluster import Cluster, keep_warm
        # grpcio has four descriptors of its own while any channel is open. This one never connects.
        unused = grpc.insecure_channel("ipv4:127.0.0.1:1")
        me, samples = psutil.Process(), []
        with keep_warm():
            for cycle in range(205):
                with Cluster({"worker": 1}) as c:
                    assert c.connect().variable(cycle, "worker:0").numpy() == cycle
                if cycle in (4, 204):
                    time.sleep(0.2)
                    ports = sum(entry.status == "LISTEN" for entry in me.net_connections())
                    samples.append([len(me.children(True)), ports, me.num_fds(), me.num_threads(), me.memory_info().rss])
        print(json.dumps([after - before for before, after in zip(*samples)]))
    """
    children, ports, descriptors, threads, memory = json.loads(python(source).stdout)
    assert (children, ports) == (0, 0)
    assert descriptors <= 0
    assert threads <= 6 * 200
    assert memory <= 2e6 * 200


def test_a_worker_is_small_and_still_takes_more_transfers_at_once_than_it_awaits(start):
    cluster = start({"worker": 2, "ps": 1})
    client = cluster.connect()
    if addresses.are_available():
        assert psutil.Process(cluster.tasks["ps:0"].pid).memory_full_info().uss < 36e6

    @client.function
    def spread(numbers):
        parts = client.op("Unpack", numbers, attrs={"num": 2500}, task="ps:0")
        return [client.op("Pack", parts, task=task) for task in ("worker:0", "worker:1")]

    for gathered in spread(client.tensor(list(range(2500)), "ps:0")):
        assert gathered.numpy().tolist() == list(range(2500))


@pytest.mark.parametrize("onednn", ["0", "1"])
def test_tensorflow_loads_in_silence(onednn):
    done = cli("run", "configs/tour.yaml", env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn})
    assert done.stderr == ""


def test_ctrl_c_during_a_finalizer_still_ends_a_command():
    source = """
        import signal, time
        from cluster.commands import main

        class Finalized:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)

        main.tfcluster.main = lambda **_: bool(Finalized()) and time.sleep(60)
        main.main()
    """
    python(source, status=130)


def test_a_python_without_memfd_create_will_do(tmp_path):
    """As conda's are."""
    (tmp_path / "sitecustomize.py").write_text("import os; del os.memfd_create")
    (script := tmp_path / "script.py").write_text(
        "import os; 'TF_CPP_MIN_LOG_LEVEL'; print(hasattr(os, 'memfd_create')); breakpoint()"
    )
    done = cli("launch", "-j", "worker=1", script, env=os.environ | {"PYTHONPATH": str(tmp_path)}, input="p 6 * 7\n")
    assert "[worker:0] False" in done.stdout and "[worker:0] 42" in done.stdout
