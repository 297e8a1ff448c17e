"""Ops go over a courier, or through TensorFlow's client. Nobody may see a difference."""

import contextlib
import gc
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import MM, M, dequeue, eventually, new_queue, python, raises

from cluster import RemoteError, protos
from cluster.client.client import session_of
from cluster.client.transport import chunked, requests, route, transfer
from cluster.client.transport import courier as couriers
from cluster.client.values.node import Result, node_of
from cluster.native import addresses
from cluster.native.addresses import TensorId
from cluster.native.dtypes import DType
from cluster.native.library import NativeError
from cluster.native.ops import bind
from cluster.network import messages
from cluster.topology.names import TaskName

pytestmark = pytest.mark.skipif(not addresses.are_available(), reason="this build of TensorFlow has no couriers")
PLAIN = [dtype for dtype in DType if dtype.is_plain]


@pytest.fixture(scope="module")
def running(tf_cluster_factory):
    with tf_cluster_factory({"worker": 2, "bystander": 1}) as started:
        yield started


@pytest.fixture(scope="module")
def client(running):
    return running.connect()


def courier_to(client, task):
    session = session_of(client)
    return session.connection.courier(TaskName(task), session.view.state().tasks[task].life)


@pytest.fixture
def sent(client, monkeypatch):
    """The items of each request that worker:0's courier waits for."""
    courier, seen = courier_to(client, "worker:0"), []
    send = courier._send
    monkeypatch.setattr(courier, "_send", lambda items: seen.append(items) or send(items))
    return seen


def is_held(courier, address, dtype=DType.float32):
    try:
        courier._send(
            [requests.run(-1, bind("Size", (dtype,)), courier.device, [requests.stored(address, courier.device)])]
        )
    except NativeError as error:
        assert "Unable to find" in str(error)
        return False
    return True


def address_of(tensor):
    return node_of(tensor).value.handle.address(node_of(tensor).session.connection.context.pointer)


def test_an_op_its_literals_its_fetch_and_earlier_frees_are_one_request(client, sent):
    for _ in range(3):
        assert client.op("MatMul", M, M, task="worker:0").numpy().tolist() == MM
    assert client.op("Sum", M, [0, 1], task="worker:0").numpy() == 10
    assert len(sent) == 4


@pytest.mark.parametrize("dtype", PLAIN, ids=lambda dtype: dtype.name)
def test_values_are_exact_on_both_sides_of_each_limit(client, dtype):
    width = dtype.numpy.itemsize
    for size in (0, 1, *(limit // width + extra for limit in (2**12, 2**16, 2**17, 2**18, 2**21) for extra in (0, 1))):
        bits = np.random.default_rng(size).integers(2 if dtype is DType.bool else 256, size=size * width, dtype="u1")
        value = bits.view(ml_dtypes.bfloat16 if dtype is DType.bfloat16 else dtype.name)
        uploaded = client.tensor(value, "worker:0")
        known, unknown = client.op("Identity", uploaded), client.op("Reshape", value, [1, -1], task="worker:0")
        for tensor in (uploaded, known, known, unknown, unknown.to("worker:1")):
            fetched = tensor.numpy()
            assert (fetched.dtype, fetched.shape, fetched.tobytes()) == (value.dtype, tensor.shape, bits.tobytes())
            fetched[...] = 0


OPS = ["AddV2", "MatMul", "BatchMatMulV2", "Sum", "Reshape", "Tile", "Transpose", "TopKV2", "Pack", "Less", "Div"]
OPERANDS = arrays.arrays(
    st.sampled_from(["int32", "float32"]),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    elements=st.integers(-1, 3),
)


@settings(max_examples=200)
@given(st.sampled_from(OPS), OPERANDS, OPERANDS, st.sampled_from(["worker:0", "worker:1", None]))
def test_results_and_errors_match_those_of_tensorflows_client(client, op_type, first, second, home):
    def outcome(operands):
        try:
            results = client.op(op_type, *operands, task="worker:0")
        except RemoteError as error:
            return error.code, error.task, str(error).splitlines()[0]
        results = results if isinstance(results, tuple) else [results]
        return [(result.device, result.dtype, result.shape, result.numpy().tobytes()) for result in results]

    linked = [client.tensor(value, home) for value in (first, second)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session_of(client).connection, "courier", lambda *_: None)
        native = [client.tensor(value, home) for value in (first, second)]
        wanted = outcome(native)
        assert outcome(linked) == wanted
    assert outcome(linked) == outcome(native) == wanted


def test_a_fault_changes_the_route_only_where_it_names_a_request(start, monkeypatch):
    cluster = start({"worker": 2}, network="proxied")
    client, sent = cluster.connect(), []
    courier = courier_to(client, "worker:0")
    monkeypatch.setattr(courier, "_send", lambda items, send=courier._send: sent.append(items) or send(items))
    for fault, requests_by_courier in (
        (contextlib.nullcontext, 1),
        (lambda: cluster.pause("worker:1"), 1),
        (lambda: cluster.fail_rpc("worker:1", "RecvTensor"), 1),
        # Under a fault on its task, a value is fetched anew.
        (lambda: cluster.partition("worker:0", "worker:1"), 2),
        (lambda: cluster.delay("client:0", "worker:0", "1ms"), 2),
        (lambda: cluster.fail_rpc("worker:0", nth=99), 2),
    ):
        with fault():
            sent.clear()
            assert client.op("Neg", 1.0, task="worker:0").numpy() == -1
            assert len(sent) == requests_by_courier
    with cluster.fail_rpc("worker:0", "RecvTensor"), raises("UNAVAILABLE", match="RecvTensor was made to fail"):
        client.op("Neg", 1.0, task="worker:0").numpy()


def test_functions_take_and_give_tensors_of_couriers(running, client):
    shape = (1,) * 8 + (2, 2)
    parts = [client.op("Reshape", M, shape, task=task) for task in ("worker:0", "worker:1")]
    square = client.function(lambda x: client.op("BatchMatMulV2", x, x, task="worker:1"))
    running.remove(running.add("worker"))
    for result in (square(parts[0]), square.on("worker:0")(parts[0]), square(client.pack(parts))):
        assert client.op("Squeeze", result).numpy().tolist() == MM


def test_a_result_that_numpy_cannot_hold_is_still_made(client):
    assert client.op("Size", client.op("Reshape", 1.0, [1] * 70, task="worker:0")).numpy() == 1


def test_a_value_that_came_early_does_not_hide_a_fault(start):
    cluster = start({"worker": 1}, network="proxied")
    client = cluster.connect(timeout=0.5)
    early = [client.op("Neg", 1.0, task="worker:0") for _ in range(6)]
    for fault, code in (
        (lambda: cluster.fail_rpc("worker:0", "RecvTensor", "DATA_LOSS"), "DATA_LOSS"),
        (lambda: cluster.partition("client:0", "worker:0"), "UNAVAILABLE"),
        (lambda: cluster.delay("client:0", "worker:0", 5), "DEADLINE_EXCEEDED"),
        (lambda: cluster.pause("worker:0"), "DEADLINE_EXCEEDED"),
    ):
        with fault(), raises(code):
            early.pop().numpy()
    cluster.kill("worker:0")
    with raises("UNAVAILABLE"):
        early.pop().numpy()
    cluster.restart("worker:0")
    with client.options(timeout=60), raises("FAILED_PRECONDITION", match="restarted"):
        client.op("Neg", 1.0, task="worker:0")
        early.pop().numpy()


def test_calls_to_a_task_that_freezes_unannounced_time_out_and_can_be_cancelled(running, client):
    tensor, pid = client.tensor(1.0, "worker:0"), running.tasks["worker:0"].pid
    os.kill(pid, signal.SIGSTOP)
    try:
        assert eventually(lambda: running.tasks["worker:0"].state == "paused")
        for call in (tensor.numpy, lambda: client.op("Neg", tensor), lambda: tensor.to("worker:1")):
            with client.options(timeout=0.2), raises("DEADLINE_EXCEEDED", match="worker:0 is paused"):
                call()
        with ThreadPoolExecutor() as pool, raises("CANCELLED"):
            fetching = pool.submit(tensor.numpy)
            eventually(lambda: client.cancel() or fetching.done())
            fetching.result()
    finally:
        os.kill(pid, signal.SIGCONT)
    assert eventually(lambda: running.tasks["worker:0"].state == "running")
    assert client.op("Neg", tensor.to("worker:1")).numpy() == -1


def test_dropped_tensors_are_freed_whatever_comes_next(running, client):
    def fail():
        with raises("INVALID_ARGUMENT"):
            client.op("Reshape", M, [3], task="worker:0")

    def pause():
        with running.pause("worker:0"):
            threading.Event().wait(0.2)

    courier = courier_to(client, "worker:0")
    for then in (lambda: None, lambda: client.op("Neg", 1.0, task="worker:0"), fail, pause):
        tensor = client.op("Neg", 1.0, task="worker:0")
        address = address_of(tensor)
        assert is_held(courier, address)
        del tensor
        then()
        assert eventually(lambda address=address: not is_held(courier, address))
        assert address not in courier.previews


def test_a_send_that_fails_leaves_no_receiver_waiting(client):
    tensor, courier = client.tensor(1.0, "worker:0"), courier_to(client, "worker:0")
    lost = node_of(tensor).value._replace(handle=couriers._CourierHandle(courier, TensorId(-(2**31), 0), DType.float32))
    # More often than the receiver has threads for requests.
    for _ in range(max(40, 2 * os.cpu_count())):
        with raises("INVALID_ARGUMENT"):
            type(tensor)(tensor._dispatcher, Result.of(session_of(client), lost)).to("worker:1")
    assert tensor.to("worker:1").numpy() == 1


def test_a_courier_that_runs_out_of_ids_is_retired(start, monkeypatch):
    client = start({"worker": 1}).connect()
    monkeypatch.setattr(couriers, "_LAST_OP_ID", -5)
    tensors = [client.op("Neg", number, task="worker:0") for number in range(8)]
    assert not courier_to(client, "worker:0")
    assert client.op("AddN", tensors).numpy() == -28


def test_couriers_end_with_their_tasks(start):
    cluster = start({"worker": 1})
    client, counts = cluster.connect(), []
    for _ in range(12):
        cluster.restart("worker:0")
        assert client.op("Neg", 1, task="worker:0").numpy() == -1
        counts.append(psutil.Process().num_fds())
    assert len(session_of(client).connection.couriers) == 1
    assert counts[-1] < counts[1] + 8


@given(st.lists(st.integers(-(2**31), -2), max_size=5), st.booleans())
def test_the_proxy_sees_the_op_behind_frees(op_ids, has_op):
    items = [requests.drop(TensorId(op_id, 300)) for op_id in op_ids]
    items += [requests.show(requests.enclosed(np.zeros(99), DType.float64), DType.float64, "")] * has_op
    request = requests.serialize(2**64 - 1, items)
    assert messages.drops_handle("Enqueue", request) == messages.is_housekeeping("Enqueue", request)
    assert messages.drops_handle("Enqueue", request) == (bool(op_ids) and not has_op)
    assert protos.parse("eager.EnqueueRequest", request).context_id == messages.context_id("EagerService", request)


def test_a_process_with_couriers_can_fork_and_both_sides_can_use_grpc():
    python("""
        import multiprocessing, time
        from cluster import Cluster
        from cluster.network.channels import await_answer

        with Cluster({"worker": 1}) as c:
            client = c.connect()
            tensor = client.op("Neg", 1.0, task="worker:0")
            port = int(c.tasks["worker:0"].address.rpartition(":")[2])
            for _ in range(3):
                # gRPC cannot prepare for a fork while it is freeing a tensor.
                time.sleep(0.3)
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    pool.apply_async(await_answer, (port, 30)).get(40)
                assert client.op("Neg", tensor).numpy() == 1
    """)


def test_a_build_without_the_private_calls_does_the_same_work():
    python("""
        from cluster import Cluster
        from cluster.client.client import session_of
        from cluster.native import abi

        abi._CHECKED_VERSIONS = ()
        with Cluster({"worker": 2}, in_process=True) as c:
            client = c.connect()
            assert client.op("Neg", client.variable(2.0, "worker:0"), task="worker:1").numpy() == -2
            assert not session_of(client).connection.couriers
    """)


@settings(max_examples=60)
@given(arrays.arrays(object, arrays.array_shapes(min_dims=0, min_side=0, max_side=4), elements=st.binary(max_size=300)))
def test_short_strings_are_exact(client, strings):
    fetched = client.tensor(strings, "worker:0", "string").numpy()
    assert np.shape(fetched) == strings.shape
    assert np.asarray(fetched, object).tolist() == strings.tolist()


@pytest.mark.parametrize("length", [2**16 - 1, 2**16, 2**16 + 1])
def test_strings_are_never_cut(client, length):
    strings = [b"\0", b"\xff" * length]
    assert client.tensor(strings, "worker:0").numpy().tolist() == strings


@contextlib.contextmanager
def held_back(client, value):
    """An asynchronous block, and a tensor on worker:0 that gets its value when the block ends."""
    queue = new_queue(client, "worker:0")
    with client.options(asynchronous=True):
        yield client.op("Cast", dequeue(client, queue), attrs={"DstT": "int32"})
    with ThreadPoolExecutor() as pool:
        pool.submit(client.op, "QueueEnqueueV2", queue, float(value)).result()


def test_asynchronous_ops_share_requests(client, sent):
    with held_back(client, 7) as total:
        for number in range(300):
            total = client.op("AddV2", total, number)
    assert total.numpy() == 7 + sum(range(300))
    assert len(sent) < 12


STEPS = st.tuples(
    st.sampled_from(["AddV2", "Sub", "FloorDiv", "cancel"]),
    st.integers(0, 30),
    st.integers(0, 30),
    st.sampled_from(["worker:0"] * 4 + ["worker:1"]),
)


@settings(max_examples=60)
@given(st.lists(STEPS, max_size=25))
def test_in_a_shared_request_each_op_has_its_own_result_or_error(client, steps):
    models = {"AddV2": lambda a, b: a + b, "Sub": lambda a, b: a - b, "FloorDiv": lambda a, b: a // b}
    with held_back(client, 3) as first:
        tensors, wanted = [first], [3]
        for op_type, *picks, task in steps:
            picks = [-1 - pick % len(tensors) for pick in picks]
            values = [wanted[pick] for pick in picks]
            tensors.append(client.op(op_type if op_type in models else "Mul", *[tensors[p] for p in picks], task=task))
            if op_type == "cancel":
                tensors[-1].cancel()
            fails = op_type == "cancel" or None in values or (op_type == "FloorDiv" and not values[1])
            wanted.append(None if fails else models[op_type](*values))
    for tensor, value in zip(tensors, wanted, strict=True):
        with raises("INVALID_ARGUMENT", "CANCELLED") if value is None else contextlib.nullcontext():
            assert tensor.numpy() == value
    with contextlib.suppress(RemoteError):
        client.wait()


def test_a_shared_request_that_fails_leaves_nothing_on_the_task(client, sent):
    courier = courier_to(client, "worker:0")
    with held_back(client, 0) as zero:
        last = client.op("Neg", client.op("Div", client.op("Neg", client.op("Neg", zero)), zero))
    with raises("INVALID_ARGUMENT", match="Div failed"):
        last.numpy()
    made = [item["operation"]["id"] for items in sent for item in items if "operation" in item]
    del zero, last
    gc.collect()
    assert len(made) > 8
    assert eventually(lambda: not any(is_held(courier, TensorId(op_id, 0), DType.int32) for op_id in made))


def test_removing_a_proxied_task_logs_nothing():
    done = python("""
        import time
        from cluster import Cluster

        with Cluster({"worker": 1}, network="proxied") as c:
            client = c.connect()
            for _ in range(3):
                task = c.add("worker")
                kept = client.op("Neg", 1, task=task)
                c.remove(task)
                time.sleep(0.05)
    """)
    assert "goaway" not in done.stderr.lower()


def test_the_callers_thread_never_enters_grpcio(client, monkeypatch):
    """Ctrl-C there would leave its locks held."""
    courier, threads = courier_to(client, "worker:0"), set()
    send = courier._send
    monkeypatch.setattr(courier, "_send", lambda items: threads.add(threading.current_thread()) or send(items))
    for tensor in (client.tensor(1, "worker:0"), client.tensor("a", "worker:0"), client.op("Neg", 1, task="worker:0")):
        tensor.to("worker:1"), tensor.numpy(), tensor.numpy()
    assert threads and threading.current_thread() not in threads


def test_a_stopped_clusters_port_is_not_dialled(start, monkeypatch):
    cluster = start({"worker": 1})
    client = cluster.connect()
    tensor, courier, closed = client.op("Neg", 1, task="worker:0"), courier_to(client, "worker:0"), threading.Event()
    monkeypatch.setattr(courier, "close", lambda close=courier.close: close() or closed.set())
    cluster.stop()
    del tensor
    assert closed.wait(20)
    with pytest.raises(NativeError, match="is closed"):
        courier._send([])


def test_tensors_that_live_until_python_ends_go_in_silence():
    done = python("""
        import sys
        from cluster import Cluster

        with Cluster({"worker": 1}) as c:
            kept = c.connect().op("Neg", 1, task="worker:0")
        sys.excepthook = lambda *_: kept
    """)
    assert "Exception" not in done.stderr


@pytest.mark.parametrize("dtype", PLAIN, ids=lambda dtype: dtype.name)
def test_a_download_in_chunks_is_exact(client, monkeypatch, dtype):
    shape = (3, 1088, 67)
    size = math.prod(shape) * dtype.numpy.itemsize
    bits = np.random.default_rng(1).integers(2 if dtype is DType.bool else 256, size=size, dtype="u1")
    tensor = client.tensor(bits.view(dtype.numpy).reshape(shape), "worker:0")
    monkeypatch.setattr(route, "INLINE_BYTES", 0)
    monkeypatch.setattr(transfer, "MAX_BYTES", 2**17)
    monkeypatch.setattr(chunked, "_CHUNK_BYTES", 2**16)
    fetched = tensor.numpy()
    assert (fetched.shape, fetched.tobytes()) == (shape, bits.tobytes())
