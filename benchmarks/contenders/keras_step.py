"""A launched script: the time of a training step, by `fit` or by a loop of its own."""

import sys
import time

import numpy as np
import tensorflow as tf

STEPS, BATCH = 25, 256
way, kind = sys.argv[1:]
strategy = tf.distribute.MultiWorkerMirroredStrategy()
keras, layers = tf.keras, tf.keras.layers


def block(filters):
    return [layers.Conv2D(filters, 3), *[layers.BatchNormalization()] * (kind == "normalized"), layers.ReLU()]


with strategy.scope():
    body = [*block(32), layers.MaxPooling2D(), *block(64), layers.MaxPooling2D(), *block(128), layers.Flatten()]
    model = keras.Sequential([keras.Input([32, 32, 3]), *body, layers.Dense(512, "relu"), layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    accuracy = keras.metrics.SparseCategoricalAccuracy()
random = np.random.default_rng(0)
examples = random.random((BATCH, 32, 32, 3), "float32"), random.integers(10, size=BATCH)
dataset = tf.data.Dataset.from_tensor_slices(examples).repeat().batch(BATCH).prefetch(2)
ends = []


def step(images, labels):
    with tf.GradientTape() as tape:
        logits = model(images, training=True)
        loss = tf.nn.compute_average_loss(keras.losses.sparse_categorical_crossentropy(labels, logits, True))
    weights = model.trainable_variables
    model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    accuracy.update_state(labels, logits)
    return loss


if way == "bar":
    model.fit(dataset, steps_per_epoch=10**6, shuffle=False)
elif way == "fit":
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **_logs: ends.append(time.perf_counter()))
    model.fit(dataset, steps_per_epoch=STEPS, callbacks=[clock], shuffle=False, verbose=0)
else:
    run = tf.function(lambda batches: strategy.reduce("SUM", strategy.run(step, next(batches)), axis=None))
    batches = iter(strategy.experimental_distribute_dataset(dataset))
    for _ in range(STEPS):
        run(batches).numpy()
        ends.append(time.perf_counter())
print(np.median(np.diff(ends[4:])))
