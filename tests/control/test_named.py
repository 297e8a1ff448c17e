import json
import os
import stat
import sys

import pytest
from support import CLI, CONFIGS, background, cli, eventually, is_gone, python, raises, up, write

from cluster import Cluster, ClusterError
from cluster.control.named import registry


@pytest.fixture
def detach():
    def start(name, *arguments):
        return json.loads(cli("up", "--detach", "--json", "--name", name, *arguments).stdout)

    yield start
    for name in registry.running():
        Cluster.attach(name).down()


def tasks(*arguments):
    return {entry["task"]: entry for entry in json.loads(cli("ps", "--json", *arguments).stdout)["tasks"]}


@pytest.mark.slow
def test_stock_tensorflow_uses_up_spec_and_exec(detach):
    described = detach("stock", "-j", "worker=2")
    assert set(described["tasks"][0]) == {"task", "address", "pid", "state"}
    printed = [
        cli("spec", CONFIGS / "cluster.yaml", "--format", form, "--task", "ps:0").stdout
        for form in ("cluster-def", "server-def", "tf-config")
    ]
    source = """
import json, os, sys
import tensorflow as tf
from google.protobuf import text_format
tf.config.experimental_connect_to_cluster(tf.distribute.cluster_resolver.TFConfigClusterResolver())
with tf.device("/job:worker/task:1"):
    product = tf.matmul([[2.0]], [[3.0]])
print(product.device, product.numpy())
server = text_format.Parse(sys.argv[2], tf.train.ServerDef())
os.environ["TF_CONFIG"] = sys.argv[3]
specs = text_format.Parse(sys.argv[1], tf.train.ClusterDef()), server.cluster, tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
print(server.job_name, [len({*sum(tf.train.ClusterSpec(spec).as_dict().values(), [])}) for spec in specs])
"""
    done = cli("exec", "--", sys.executable, "-c", source, *printed)
    assert done.stdout == "/job:worker/replica:0/task:1/device:CPU:0 [[6.]]\nps [3, 3, 3]\n"
    cli("exec", "sh", "-c", "exit 9", status=9)


@pytest.mark.slow
def test_exec_runs_a_coordinator(detach):
    detach("servers", "-j", "worker=1,ps=1")
    assert '"ok": true' in cli("exec", sys.executable, CONFIGS / "programs/parameter_server.py").stdout


def test_verbs_from_the_shell_reach_an_attached_client(detach):
    detach("verbs", "-j", "worker=1", "-j", "ps=1", "--network", "proxied")
    with Cluster.attach() as cluster:
        client = cluster.connect()
        variable = client.variable(1, "ps:0")
        assert cli("add", "worker").stdout.startswith("worker:1 127.0.0.1:")
        assert variable.read().to("worker:1").numpy() == 1
        cli("partition", "worker:1", "ps", "--one-way")
        cli("pause", "worker:0")
        with raises("UNAVAILABLE"):
            variable.read().to("worker:1")
        listed = tasks()
        assert (listed["worker:0"]["state"], listed["ps:0"]["faults"]) == ("paused", ["partition worker:1 -> ps:0"])
        assert listed["ps:0"]["memory"] > 1e7
        assert "pause worker:0" in cli("ps").stdout
        for verb in (["undo"], ["fail-rpc", "ps:0", "--code", "aborted", "--times", 1]):
            cli(*verb)
        with raises("ABORTED"):
            variable.numpy()
        cli("kill", "worker:1", "--signal", "TERM")
        cli("restart", "worker:1")
        assert variable.read().to("worker:1").numpy() == 1
        assert "did you mean 'ps:0'" in cli("kill", "sp:0", status=2).stderr
    assert cli("logs", "worker:1").stdout.count("serving worker:1") == 2
    assert tasks()["ps:0"]["state"] == "running"


def test_scenario_runs_on_a_named_cluster_and_undoes_its_faults(detach, tmp_path):
    detach("host", "-j", "worker=2", "-j", "ps=1")
    cli("run", "--cluster", "host", CONFIGS / "tour.yaml", write(tmp_path / "s.yaml", "steps: [pause: ps:0]"))
    assert {entry["state"] for entry in tasks().values()} == {"running"}
    assert "needs the proxy" in cli("run", "--cluster", "host", CONFIGS / "faults.yaml", status=2).stderr


def test_down_touches_only_its_cluster(detach):
    first, second = (detach(name, "-j", "worker=1")["tasks"][0]["pid"] for name in ("first", "second"))
    assert "first, second" in cli("down", status=2).stderr
    assert "running already" in cli("up", "--name", "first", "-j", "worker=1", status=2).stderr
    attached = Cluster.attach("first")
    client = attached.connect()
    with background([*CLI, "logs", "-f", "--name", "first"]) as follower:
        assert follower.stdout.readline().startswith("[worker:0] ")
        cli("down", "--name", "first")
        assert follower.wait(30) == 0
    assert (is_gone(first), is_gone(second)) == (True, False)
    assert [entry["name"] for entry in json.loads(cli("ls", "--json").stdout)] == ["second"]
    with pytest.raises(ClusterError):
        client.tensor(1, "worker:0")
    attached.stop()


def test_record_of_a_crashed_owner_is_cleared():
    with up("-j", "worker=1", "--name", "crashed") as (owner, described):
        modes = [os.stat(os.path.join(registry.folder(), name)).st_mode for name in (".", "crashed.sock")]
        assert [stat.S_IMODE(mode) for mode in modes] == [0o700, 0o600]
        owner.kill()
        owner.wait()
    assert "no cluster is running" in cli("down", "--name", "crashed", status=2).stderr
    assert os.listdir(registry.folder()) == []
    assert eventually(lambda: is_gone(described["tasks"][0]["pid"]))


def test_folder_that_others_can_open_is_refused(tmp_path):
    (tmp_path / "tfcluster").mkdir(0o755)
    assert "only you can open" in cli("ls", env=os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}, status=1).stderr
    assert "not a cluster name" in cli("up", "--name", "../x", "-j", "a=1", status=2).stderr


def test_completion_offers_tasks(detach):
    detach("one", "-j", "worker=2")
    assert "_tfcluster_completion" in cli("completion", "bash").stdout
    words = {"_TFCLUSTER_COMPLETE": "bash_complete", "COMP_WORDS": "tfcluster kill wo", "COMP_CWORD": "2"}
    assert cli(env=os.environ | words).stdout.split() == ["plain,worker:0", "plain,worker:1"]


def test_light_commands_load_nothing_heavy():
    source = """
        import sys
        from cluster.commands.main import tfcluster
        for arguments in (["--help"], ["ls"], ["spec", "-j", "a=1"]):
            tfcluster.main(arguments, standalone_mode=False)
        assert not {"numpy", "grpc", "tensorflow"} & sys.modules.keys()
    """
    assert "Scenarios" in python(source).stdout


def test_doctor():
    assert cli("doctor").stdout.count("  ok ") == 6


def test_an_attached_client_asks_for_the_state_only_when_it_has_changed():
    with up("-j", "worker=1", "--name", "watched") as (owner, _), Cluster.attach("watched") as cluster:
        assert cluster.state is cluster.state
        for _ in range(20):
            with cluster.pause("worker:0"):
                assert cluster.tasks["worker:0"].state == "paused"
            assert cluster.tasks["worker:0"].state == "running"
        with cluster.pause("worker:0"):
            cluster.undo()
            if not (child := os.fork()):
                os._exit(cluster.tasks["worker:0"].state != "running")
            assert os.waitpid(child, 0)[1] == 0
            assert cluster.tasks["worker:0"].state == "running"
        owner.kill()
        owner.wait()
        assert cluster.state.stopped
