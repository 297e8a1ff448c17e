"""What cannot give one process's result stops, and says what to do. What needs no fix gets none."""

import os

import pytest
from support import CONFIGS, cli

from cluster import ProgramError

pytestmark = [pytest.mark.keras, pytest.mark.timeout(300)]
SCRIPT = CONFIGS / "programs/keras_fit.py"


def errors_of_each():
    import tensorflow as tf
    from keras_cases import X, Y, batches, compiled, custom, rank

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    scope, share, n = strategy.scope, 0.5, strategy.num_replicas_in_sync
    scripts = [
        lambda: compiled(scope).fit(batches().shard(2, rank())),
        lambda: compiled(scope).fit(X[: 37 - 10 * rank()], Y[: 37 - 10 * rank()], 4),
        lambda: compiled(scope).fit(X, Y, validation_data=(X, Y) if rank() else None),
        lambda: custom(scope, lambda model, x, y, p: share * tf.reduce_mean(p)),
    ]
    errors = []
    for script in scripts:
        with pytest.raises(RuntimeError) as caught:
            script()
        errors.append(str(caught.value))
    return n, errors


def test_scripts_that_mean_something_else_on_several_workers(start):
    wanted = [
        "The dataset gives each worker other rows",
        "The workers have 10, 7 batches",
        "out of step: worker 0 is at the end of epoch 1; worker 1 is at the start of the data",
        "scales a value by 1/2, and there are 2 workers",
    ]
    for replicas, errors in start({"worker": 2}).launch(errors_of_each).wait().values():
        assert (
            replicas == 2 and [text for text, error in zip(wanted, errors, strict=True) if text not in error] == []
        ), errors


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("keras.__version__ = '3.99.0'", "they were checked on 3.12 to 3.16"),
        ("keras.layers.LSTM.inner_loop = lambda self, other: None", "LSTM.inner_loop takes other arguments"),
    ],
)
def test_a_keras_that_we_do_not_know(start, change, reason):
    def train():
        import keras
        import tensorflow as tf
        from keras_cases import X, Y, compiled

        exec(change, {"keras": keras})
        compiled(tf.distribute.MultiWorkerMirroredStrategy().scope).fit(X, Y)

    with pytest.raises(ProgramError, match=f"{reason}.*tf_keras"):
        start({"worker": 2}).launch(train, output=None).wait()


def test_the_fixes_are_said_once_and_only_where_they_apply():
    one, two = (cli("launch", "-j", f"worker={count}", SCRIPT) for count in (1, 2))
    assert (one.stderr.count("making Keras 3 right"), two.stderr.count("making Keras 3 right")) == (0, 1)
    assert len({line.split("] ")[1] for line in (one.stdout + two.stdout).splitlines() if "{" in line}) == 1
    assert "PerReplica" in cli("launch", "-j", "worker=2", "--no-keras-fixes", SCRIPT, status=1).stderr


def test_enable_does_it_without_the_launcher(tmp_path):
    (script := tmp_path / "train.py").write_text(f"import cluster.keras; cluster.keras.enable()\n{SCRIPT.read_text()}")
    for more in ([], ["--no-keras-fixes"]):
        assert cli("launch", "-j", "worker=2", *more, script).stderr.count("making Keras 3 right") == 1


def test_a_hand_written_loop_keeps_its_results_and_its_own_random_streams(start):
    def train():
        import keras
        import numpy as np
        import tensorflow as tf
        from keras_cases import X, compiled, dense

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        drawn = np.random.random(), float(tf.random.uniform([]))
        keras.utils.set_random_seed(int(os.environ["TFCLUSTER_RANK"]))
        model = compiled(strategy.scope, lambda: dense(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)))

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x, training=True) ** 2)
            model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

        tf.function(lambda: strategy.run(step, [tf.constant(X[int(os.environ["TFCLUSTER_RANK"]) :: 2])]))()
        return drawn, [weights.tolist() for weights in model.get_weights()]

    running = start({"worker": 2})
    fixed, stock = (running.launch(train, keras_fixes=choice).wait() for choice in (True, False))
    assert [weights for _, weights in fixed.values()] == [weights for _, weights in stock.values()]
    assert len({number for drawn, _ in fixed.values() for number in drawn}) == 4
