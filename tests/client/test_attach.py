import sys

import pytest
from support import python, run, write


@pytest.mark.slow
def test_ordinary_tensorflow_runs_on_one_cluster_after_another(tmp_path):
    source = """
        import sys
        import tensorflow as tf
        from cluster import Cluster

        def fails(action, error):
            try:
                action()
            except error:
                return True

        class Scale(tf.Module):
            def __init__(self):
                self.factor = tf.Variable(3.0)

            @tf.function(input_signature=[tf.TensorSpec([])])
            def __call__(self, x):
                return self.factor * x

        tf.saved_model.save(Scale(), sys.argv[1])
        made_before = tf.Variable(5.0)
        for options in ({}, {"network": "proxied"}, {"in_process": True}):
            with Cluster({"worker": 2, "ps": 1}, **options) as c:
                c.attach_tensorflow()
                with tf.device("/job:ps/task:0"):
                    weight = tf.Variable(2.0)
                    model = tf.saved_model.load(sys.argv[1])
                assert "/job:ps" in model.factor.device and model(2.0).numpy() == 6

                @tf.function
                def gradient(task):
                    with tf.GradientTape() as tape, tf.device(f"/job:worker/task:{task}"):
                        loss = weight * weight * made_before
                    return tape.gradient(loss, weight)

                for number in range(30):
                    weight.assign(number)
                    assert gradient(1).numpy() == 10 * number
                c.add("worker")
                assert gradient(2).numpy() == 290
                with tf.device("/job:worker/task:0"):
                    lost = tf.Variable(1.0)
                c.kill("worker:0")
                assert fails(lost.numpy, tf.errors.UnavailableError)
                c.restart("worker:0")
                assert fails(lost.numpy, tf.errors.OpError)
                assert gradient(0).numpy() == 290
                assert len(tf.config.list_logical_devices()) == 5
                assert c.connect().op("Neg", 1, task="ps:0").numpy() == -1
            assert made_before.numpy() == 5
        print("done")
    """
    script = write(tmp_path / "attach.py", source)
    assert run([sys.executable, script, tmp_path / "model"]).stdout == "done\n"


@pytest.mark.slow
def test_a_graph_mode_session_runs_on_a_task(start):
    source = """
        import sys, tensorflow as tf
        with tf.Graph().as_default(), tf.device("/job:worker/task:1"), tf.compat.v1.Session(sys.argv[1]) as session:
            print(session.run(tf.random.uniform([], 7, 8, "int32")))
    """
    assert python(source, "grpc://" + start({"worker": 2}).addresses["worker"][0]).stdout == "7\n"


def test_what_was_a_dead_end_works_or_says_what_to_do():
    source = """
        import json, os, pytest, tensorflow as tf
        from cluster import CallError, Cluster

        scalar = [tf.TensorSpec([])]
        double = tf.function(lambda x: tf.cond(x > 0, lambda: x * 2, lambda: x), input_signature=scalar, autograph=False)
        double(1.0)
        callbacks = [
            tf.function(lambda x: wrap(lambda y: y + y, [x], tf.float32), input_signature=scalar, autograph=False).get_concrete_function()
            for wrap in (tf.py_function, tf.numpy_function)
        ]
        Cluster({"worker": 2}, name="attached", in_process=True).attach_tensorflow()
        with Cluster.attach("attached") as c:
            with tf.device("/job:worker/task:1"):
                assert "/job:worker" in double(2.0).device and double(2.0) == 4
                for callback in callbacks:
                    with pytest.raises(RuntimeError, match="Python callback"):
                        callback(tf.constant(3.0))
                assert tf.py_function(lambda y: y + y, [3.0], tf.float32) == tf.numpy_function(lambda y: y + y, [tf.constant(3.0)], tf.float32) == 6

            @tf.function(autograph=False)
            def as_advised(x):
                with tf.device("/job:worker/task:1"):
                    return callbacks[0](x * 2)

            assert as_advised(3.0) == 12
            client = c.connect()
            for callback in callbacks:
                with pytest.raises(CallError, match="Python callback"):
                    client.load_function(callback).on("worker:0")(1.0)
            os.environ["TF_CONFIG"] = json.dumps(c.tf_config("worker:0"))
            with pytest.raises(RuntimeError, match="tfcluster launch"):
                tf.distribute.MultiWorkerMirroredStrategy()
    """
    python(source)


@pytest.mark.parametrize("network", ["direct", "proxied"])
@pytest.mark.slow
def test_ctrl_c_ends_a_call_that_waits_for_a_task(network):
    source = """
        import os, random, signal, sys, threading, time, pytest, tensorflow as tf
        from cluster import Cluster

        signal.signal(signal.SIGINT, signal.default_int_handler)
        c = Cluster({"worker": 1, "ps": 1}, network=sys.argv[1])
        c.attach_tensorflow()
        with tf.device("/job:ps/task:0"):
            v, held = tf.Variable(2.0), tf.identity([2.0])

        def on_worker(function):
            with tf.device("/job:worker/task:0"):
                return function()

        def on_ps(function):
            with tf.device("/job:ps/task:0/cpu:0"):
                return function()

        known = tf.function(lambda: on_worker(lambda: v * 1), autograph=False)
        calls = {
            "a read": lambda: v.numpy(),
            "a fetch": lambda: (held + 0).numpy()[0],
            "a copy": lambda: on_worker(lambda: tf.identity(v)).numpy(),
            "a function": lambda: known().numpy(),
            "a function on a healthy task": lambda: on_worker(known).numpy(),
            "a constant": lambda: on_ps(lambda: tf.constant(2 + random.random() / 10**9, "float64")).numpy().round(),
            "a new variable": lambda: on_ps(lambda: tf.Variable([2.0])).numpy()[0],
            "an operator": lambda: on_ps(lambda: held * [1.0]).numpy()[0],
            "an op on numbers": lambda: on_ps(lambda: tf.add([1], [1])).numpy()[0],
            "a new function": lambda: tf.function(lambda: v + 0, autograph=False)().numpy(),
        }
        faults = [lambda: c.pause("ps:0"), lambda: c.black_hole("ps:0", ["worker", "localhost:0"])]
        for fault in faults[: 1 if sys.argv[1] == "direct" else 2]:
            for name, call in calls.items():
                print(name, flush=True)
                assert call() == 2
                with fault(), pytest.raises(KeyboardInterrupt):
                    began = time.monotonic()
                    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                    call()
                assert time.monotonic() - began < 10
                assert all(other() == 2 for other in calls.values())
    """
    python(source, network)
