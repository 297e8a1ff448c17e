import json
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, write

from cluster import ConfigError
from cluster.control.recording import Recording
from cluster.events import Call, Calls, History
from cluster.network import messages
from cluster.report.spans import Rows

SCENARIO = """
cluster: {jobs: {worker: 2, ps: 1}}
steps:
  - op: {name: big, type: Fill, inputs: [[500, 1000], 1.0], task: "worker:0"}
  - op: {name: small, type: Fill, inputs: [[300], 2.0], task: "worker:1"}
  - copy: {name: there, source: big, task: "worker:1"}
  - copy: {name: again, source: there, task: "ps:0"}
  - copy: {name: back, source: small, task: "worker:0"}
  - fail_rpc: {task: "ps:0", method: Enqueue, code: UNAVAILABLE}
  - {op: {name: x, type: Timestamp, task: "ps:0"}, raises: UNAVAILABLE}
  - undo: {}
  - restart: "worker:0"
"""


def test_a_trace_has_the_bytes_that_were_copied_and_an_arrow_for_each(tmp_path):
    cli("run", write(tmp_path / "s.yaml", SCENARIO), "--trace", tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    moved = [
        (one["args"]["callee"], one["args"]["caller"], one["args"]["bytes"])
        for one in slices
        if one["name"] == "RecvTensor"
    ]
    assert moved == [
        ("worker:0", "worker:1", 2_000_000),
        ("worker:1", "ps:0", 2_000_000),
        ("worker:1", "worker:0", 1200),
    ]
    assert [one["args"]["callee"] for one in slices if one["args"].get("status") == "UNAVAILABLE"][:1] == ["ps:0"]
    assert {"step", "fault", "life", "calls"} <= {one["cat"] for one in slices}
    tasks = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    starts, ends = ([event for event in events if event["ph"] == phase] for phase in "sf")
    assert [(tasks[start["pid"]], tasks[end["pid"]]) for start, end in zip(starts, ends, strict=True)] == [
        one[:2] for one in moved
    ]
    by_thread = defaultdict(list)
    for one in slices:
        by_thread[one["tid"]].append((one["ts"], one["ts"] + one["dur"]))
    # Perfetto drops slices that overlap, and arrows that have no slice at both ends.
    assert all(
        a[1] <= b[0] for times in by_thread.values() for a, b in zip(sorted(times), sorted(times)[1:], strict=False)
    )
    assert all(any(start <= end["ts"] <= stop for start, stop in by_thread[end["tid"]]) for end in starts + ends)


def test_traffic_counts_each_direction(start):
    running = start({"worker": 2}, network="proxied", name="counted")
    client = running.connect()
    value = client.tensor(np.ones(10**6, np.uint8), "worker:0")
    client.op("Identity", value, task="worker:1")
    traffic = running.traffic
    assert traffic["client:0", "worker:0"].bytes == pytest.approx(10**6, rel=0.01)
    assert traffic["worker:0", "worker:1"].bytes == pytest.approx(10**6, rel=0.01)
    assert traffic["worker:1", "worker:0"].bytes < 10**4 and traffic["worker:0", "worker:1"].calls == 1
    assert traffic["worker:0", "nobody:0"] == (0, 0)
    assert "worker:0  worker:1  1.0 MB" in cli("top").stdout
    with pytest.raises(ConfigError, match="network='proxied'"):
        start({"worker": 1}).traffic  # noqa: B018


def test_a_launch_that_fails_leaves_its_report_and_trace(tmp_path):
    files = ["--report", tmp_path / "r.html", "--trace", tmp_path / "t.json", "--max-restarts", 1]
    cli("launch", "-j", "a=1", *files, "--no-fork", "sh", "-c", 'echo "<i>try $TFCLUSTER_ATTEMPT"; exit 3', status=1)
    assert [f"&lt;i&gt;try {attempt}" in (tmp_path / "r.html").read_text() for attempt in range(3)] == [
        True,
        True,
        False,
    ]
    assert {"attempt 0", "attempt 1"} <= {
        event["name"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    }
    script = write(tmp_path / "job.py", "pass")
    assert "would be overwritten" in cli("launch", "-j", "a=1", "--trace", script, script, status=2).stderr


def test_memory_does_not_grow_with_the_calls(tmp_path):
    recording = Recording(history := History(), tmp_path / "r.html", tmp_path / "t.json")

    def feed(batches):
        for batch in batches:
            times = range(batch * 500, batch * 500 + 500)
            history.tracers[0](Calls([Call("a:0", "a:1", "RecvBuf", "OK", at, at + 2, 9, 99) for at in times], 0))
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = feed(range(4)), feed(range(4, 12))
    finally:
        tracemalloc.stop()
    recording.finish_launch("long", None)
    assert after < before + 50_000 and (tmp_path / "t.json").read_text().count('"RecvBuf", "cat"') == 6000


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 20))), st.booleans())
def test_stretches_on_one_row_never_overlap(stretches, by_end):
    rows, taken = Rows(), set()
    for start, length in sorted(stretches, key=sum if by_end else None):
        row = rows.place(start, start + length)
        cells = {(row, moment) for moment in range(start, start + length)}
        assert taken.isdisjoint(cells)
        taken |= cells


@given(st.binary(max_size=40))
def test_any_answer_can_be_measured(response):
    assert (messages.tensor_bytes("RecvTensor", response) or 0) <= len(response)
