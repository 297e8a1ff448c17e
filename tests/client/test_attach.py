import sys

from support import python, run, write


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


def test_a_graph_mode_session_runs_on_a_task(start):
    source = """
        import sys, tensorflow as tf
        with tf.Graph().as_default(), tf.device("/job:worker/task:1"), tf.compat.v1.Session(sys.argv[1]) as session:
            print(session.run(tf.random.uniform([], 7, 8, "int32")))
    """
    assert python(source, "grpc://" + start({"worker": 2}).addresses["worker"][0]).stdout == "7\n"
