import json
import time

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cluster import Cluster, ConfigError
from cluster.topology import definitions, document
from cluster.topology.config import ClusterConfig
from cluster.topology.document import Document
from cluster.topology.fields import Duration, scalar
from cluster.topology.names import Device, TaskName

job_names = st.from_regex(r"[a-z][a-z0-9_]{0,8}", fullmatch=True).filter(lambda name: name not in ("job", "jobs"))
indices = st.integers(0, 2**31 - 1)
texts = st.text(max_size=8).filter(lambda text: text != "<<")
trees = st.recursive(
    st.none() | texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3)
)


@given(
    job_names, indices, st.sampled_from(["{0}:{1}", "/job:{0}/task:{1}", "/job:{0}/replica:0/task:{1}/device:CPU:0"])
)
def test_every_spelling_of_a_task_is_the_same(job, index, form):
    device = Device.parse(form.format(job, index))
    assert (device.task.job, device.task.number, Device.parse(device.path)) == (job, index, device)


@given(st.dictionaries(job_names, st.sets(st.integers(0, 5), min_size=1), min_size=1, max_size=4))
def test_tf_config_and_plain_form_read_back(jobs):
    ports = iter(range(2000, 3000))
    config = ClusterConfig.from_options(jobs={job: {i: next(ports) for i in tasks} for job, tasks in jobs.items()})
    addresses = {task: str(address) for task, address in config.addresses.items()}
    tf_config = json.dumps(definitions.tf_config(addresses, next(iter(addresses))))
    assert ClusterConfig.from_tf_config(tf_config).jobs == config.jobs
    assert ClusterConfig.parse(config.to_plain()) == config
    listed = {
        TaskName.of(job.name, i): at for job in definitions.cluster_def(addresses).job for i, at in job.tasks.items()
    }
    assert listed == addresses


@given(st.dictionaries(texts, trees, min_size=1, max_size=3), st.sampled_from([None, "\t", 2]))
def test_json_is_read_as_json_reads_it(value, indent):
    assert Document("f", json.dumps(value, indent=indent).encode()).root == value


@given(st.binary(max_size=60) | st.text("{}[]:,&*!|>-?#'\"\\ \n\tab1<", max_size=40).map(str.encode))
def test_any_bytes_give_a_config_or_a_located_error(content):
    try:
        loaded = Document("f", content)
        with loaded.locating_errors():
            ClusterConfig.from_file_content(loaded.root)
    except ConfigError as error:
        assert str(error).startswith("f:")


@given(st.integers() | st.floats(allow_nan=False) | st.booleans())
def test_numbers_read_back_from_yaml(number):
    assert repr(scalar(Document("f", yaml.safe_dump([number]).encode()).root[0])) == repr(number)


@pytest.mark.parametrize(("text", "seconds"), [("2s", 2), ("500ms", 0.5), ("1.5", 1.5), ("1e-3", 0.001), ("2 M", 120)])
def test_durations(text, seconds):
    assert Duration.parse(text) == seconds


def test_job_options():
    config = ClusterConfig.from_job_options(["worker=2,chief=1", "ps=localhost:2222,2223"])
    assert {task: address.port for task, address in config.addresses.items()} == {
        **dict.fromkeys(["worker:0", "worker:1", "chief:0"], 0),
        "ps:0": 2222,
        "ps:1": 2223,
    }


@pytest.mark.parametrize(
    ("jobs", "options", "reason"),
    [
        ({"worker": 0}, {}, "from 1 to the limit"),
        ({"worker": True}, {}, "whole number"),
        ({"a": 600, "b": 600}, {}, "limit of 1000"),
        ({"my job": 1}, {}, "not a job name"),
        ({"a": ["localhost:2222"], "b": ["127.0.0.1:2222"]}, {}, "duplicate address"),
        ({"a": [70000]}, {}, "not an address"),
        ({"a": ["far.example:2222"]}, {}, "not loopback"),
        ({"a": {"tasks": 1, "thread": 2}}, {}, "did you mean 'threads'"),
        ({"a": {"tasks": 1, "env": {"A": 1}}}, {"in_process": True}, "share one environment"),
        ({"a": 1}, {"network": "proxy"}, "did you mean 'proxied'"),
        ({"a": 1}, {"hosts": ["-oProxyCommand=x"]}, "not a host name"),
    ],
)
def test_bad_clusters_are_refused(jobs, options, reason):
    with pytest.raises(ConfigError, match=reason):
        Cluster(jobs, **options)


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1}, ' * 10}]\n" for n in range(1, 30)
)
TOWER = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 200))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (BOMB, "aliases expanded"),
        (TOWER, "nested deeper"),
        ("[" * 10**6, "nest"),
        ("a: &a [*a]", "no finished anchor"),
        ("#" * (document.MAX_BYTES + 1), "larger than the limit"),
        ("a: !!python/object/apply:os.system [ls]", "data only"),
    ],
    ids=["bomb", "tower", "brackets", "cycle", "size", "tag"],
)
def test_limits_refuse_without_doing_the_work(content, reason):
    began = time.process_time()
    with pytest.raises(ConfigError, match=reason):
        Document("f", content.encode())
    assert time.process_time() - began < 10


def test_merge_keys():
    assert Document("f", b"a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}").root["b"] == {"x": "1", "y": "3"}
