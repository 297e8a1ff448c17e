"""Training that loses a worker goes on to the same end."""

import os
import signal

import numpy as np
import pytest
from support import CONFIGS, eventually

import cluster

pytestmark = [pytest.mark.keras, pytest.mark.timeout(300)]


def train(folder, trouble, save_freq):
    import keras
    import tensorflow as tf
    from keras import layers
    from keras_cases import BATCH, X, Y, compiled, dense

    def die(where, rank):
        if where == trouble and (os.environ["TFCLUSTER_ATTEMPT"], os.environ["TFCLUSTER_RANK"]) == ("0", str(rank)):
            os.kill(os.getpid(), signal.SIGKILL)

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    keras.utils.set_random_seed(1)
    model = compiled(strategy.scope, lambda: dense(layers.Dropout(0.3)), optimizer=lambda: keras.optimizers.Adam(0.01))
    save_weights, rename, steps = model.save_weights, tf.io.gfile.rename, []

    def save_half(filepath, **options):
        save_weights(filepath, **options)
        if len(steps) > 5 and trouble == "writing" and os.environ["TFCLUSTER_ATTEMPT"] == "0":
            os.truncate(filepath, 100)
            die("writing", 0)

    def rename_some(source, *rest, **options):
        rename(source, *rest, **options)
        if len(steps) > 4 and source.endswith(".h5"):
            die("renaming", 0)

    def count(*_, **_logs):
        steps.append(None)
        if len(steps) == 11:
            die("mid-epoch", 1)

    model.save_weights, tf.io.gfile.rename = save_half, rename_some
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=count),
        keras.callbacks.BackupAndRestore(folder, save_freq),
    ]
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(37).batch(BATCH)
    endless = {"x": dataset.repeat(), "steps_per_epoch": 5} if save_freq == "epoch" else {"x": dataset}
    model.fit(**endless, epochs=4, callbacks=callbacks, verbose=0, shuffle=False)
    return len(steps), model.get_weights()


@pytest.mark.parametrize(
    ("save_freq", "troubles"), [("epoch", ["mid-epoch", "writing", "renaming"]), (3, ["mid-epoch"])]
)
def test_backup_and_restore_resumes_to_the_weights_of_a_clean_run(start, tmp_path, save_freq, troubles):
    running, folder = start({"chief": 1, "worker": 1}), str(tmp_path / "backup")
    all_steps, clean = running.launch(train, [folder, None, save_freq]).wait()["chief:0"]
    for trouble in troubles:
        run = running.launch(train, [folder, trouble, save_freq], max_restarts=1)
        for steps, weights in run.wait().values():
            assert 0 < steps < all_steps
            for found, wanted in zip(weights, clean, strict=True):
                np.testing.assert_allclose(found, wanted, atol=1e-6, err_msg=trouble)
        assert len(run.setbacks) == 1 and not os.listdir(tmp_path)


def train_on_parameter_servers(may_end):
    import keras
    import tensorflow as tf
    from keras_cases import X, Y, compiled, dense

    strategy = tf.distribute.ParameterServerStrategy(
        tf.distribute.cluster_resolver.TFConfigClusterResolver(),
        tf.distribute.experimental.partitioners.FixedShardsPartitioner(2),
    )
    model = compiled(
        strategy.scope, dense, optimizer=lambda: keras.optimizers.SGD(0.05), metrics=["mae"], jit_compile=True
    )
    model.fit(X, Y, 4, 20, verbose=0, validation_data=(X, Y))
    counted = int(model.optimizer.iterations)
    print("trained once")
    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", may_end.exists()))
    model.fit(tf.data.Dataset.from_tensor_slices((X, Y)).batch(8), epochs=10**6, verbose=2, callbacks=[stop])
    predicted = model.predict(X, verbose=0)
    errors = model.evaluate(X, Y, 5, verbose=0)[0], model.test_on_batch(X, Y)[0], np.mean((predicted - Y) ** 2)
    return counted, errors, model.train_on_batch(X, Y)[0]


def test_parameter_servers_count_every_step_and_outlast_a_worker(start, tmp_path):
    running = start({"chief": 1, "worker": 2, "ps": 1})
    run = running.launch(train_on_parameter_servers, [tmp_path / "end"], serve=["worker", "ps"], output=None)

    def passes_some_epochs():
        def epochs():
            return running.logs("chief:0").count("Epoch ")

        before = epochs()
        return eventually(lambda: epochs() > before + 5 or run.is_finished, 100)

    assert passes_some_epochs()
    running.kill("worker:1")
    assert passes_some_epochs()
    running.restart("worker:1")
    assert passes_some_epochs()
    (tmp_path / "end").touch()
    counted, errors, last_loss = run.wait()["chief:0"]
    assert counted == 200 and errors[0] < 0.5
    assert [*errors, last_loss] == pytest.approx([errors[2]] * 4, rel=1e-3)


def test_the_example_passes_a_drill_that_kills_it_as_it_deletes_its_backup():
    result = cluster.drill(
        CONFIGS / "programs/keras_fit.py", {"worker": 2}, ["--backup", "{scratch}/backup"], runs=3, seed=3
    )
    assert result and any("finished" in run.faults[0] for run in result.runs)
