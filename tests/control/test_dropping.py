"""A cluster without a name lasts for as long as something refers to it."""

import gc
import time
import weakref

import pytest
from support import eventually, is_gone

from cluster import Cluster

HOLDERS = {
    "cluster": lambda cluster: cluster,
    "client": lambda cluster: cluster.connect(),
    "tensor": lambda cluster: cluster.connect().tensor(1, "worker:0") + 1,
    "variable": lambda cluster: cluster.connect().variable(1, "worker:0"),
    "task": lambda cluster: cluster.tasks["worker:0"],
    "fault": lambda cluster: cluster.pause("worker:0"),
}


@pytest.fixture(autouse=True)
def no_collections():
    """A cycle would wait for a collection, which in a notebook can be hours away."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("holder", HOLDERS)
def test_it_stops_with_the_last_reference(holder):
    cluster = Cluster({"worker": 1})
    held, pid, reference = HOLDERS[holder](cluster), cluster.tasks["worker:0"].pid, weakref.ref(cluster)
    del cluster
    assert reference() and not is_gone(pid)
    del held
    assert eventually(lambda: is_gone(pid), 10)


def test_a_program_runs_to_its_end_first(tmp_path):
    cluster = Cluster({"worker": 1, "ps": 1})
    cluster.launch("sh", ["-c", f"sleep 0.5; touch {tmp_path}/done"], fork=False, serve="ps")
    pid = cluster.tasks["ps:0"].pid
    del cluster
    assert eventually(lambda: is_gone(pid), 10) and (tmp_path / "done").exists()


def test_a_slow_reader_gets_every_line_first():
    lines = []

    def take_slowly(_task, line, _is_stdout):
        time.sleep(0 if lines else 2)
        lines.append(line)

    script = "echo $TFCLUSTER_ATTEMPT; sleep 0.3; test $TFCLUSTER_ATTEMPT = 1"
    run = Cluster({"worker": 1}).launch("sh", ["-c", script], fork=False, max_restarts=1, output=take_slowly)
    assert (run.wait(), lines) == ({"worker:0": None}, ["0", "1"])


def test_a_client_that_switches_lets_go_of_its_first_cluster():
    client = (first := Cluster({"worker": 1})).connect()
    pid = first.tasks["worker:0"].pid
    del first
    client.switch(Cluster({"worker": 1}))
    assert eventually(lambda: is_gone(pid), 10)
    assert (client.tensor(1, "worker:0") + 1).numpy() == 2


def test_a_named_cluster_stays():
    pid = Cluster({"worker": 1}, name="kept").tasks["worker:0"].pid
    time.sleep(0.3)
    assert not is_gone(pid)
    Cluster.attach("kept").down()


def test_a_notebook_gets_a_table_in_which_text_stays_text(start):
    assert "not started" in (cluster := Cluster({"worker": 1}))._repr_html_() and "not started" in repr(cluster)
    cluster = start({"worker": 2})
    cluster.fail_kernel("worker:0", node="<script>")
    cluster.kill("worker:1")
    page = cluster._repr_html_()
    assert f"<td>worker:1</td><td>dead</td><td>{cluster.tasks['worker:1'].address}</td>" in page
    assert "fail_kernel" in page and "<script>" not in page
