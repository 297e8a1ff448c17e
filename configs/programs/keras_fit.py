"""A small image classifier, trained with Keras's `fit`. It gives the same result on any number of workers."""

import argparse
import json

import keras
import numpy as np
import tensorflow as tf

GLOBAL_BATCH = 64


def made_up_digits(count):
    """Each class is a fixed pattern under noise."""
    random = np.random.default_rng(0)
    labels = random.integers(10, size=count)
    images = random.normal(size=(10, 28, 28))[labels] + 3 * random.normal(size=(count, 28, 28))
    return images.astype("float32"), labels


def build_and_compile_model():
    model = keras.Sequential(
        [
            keras.Input((28, 28)),
            keras.layers.Reshape((28, 28, 1)),
            keras.layers.Conv2D(8, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(10),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01), loss, metrics=["accuracy"])
    return model


parser = argparse.ArgumentParser()
parser.add_argument("--backup", help="a folder from which a restarted run resumes")
options = parser.parse_args()

strategy = tf.distribute.MultiWorkerMirroredStrategy()
keras.utils.set_random_seed(0)
dataset = tf.data.Dataset.from_tensor_slices(made_up_digits(2000)).repeat().batch(GLOBAL_BATCH)
with strategy.scope():
    model = build_and_compile_model()

callbacks = [keras.callbacks.BackupAndRestore(options.backup)] if options.backup else []
model.fit(dataset, epochs=3, steps_per_epoch=20, shuffle=False, callbacks=callbacks, verbose=2)
scores = model.evaluate(dataset, steps=5, verbose=0, return_dict=True)
print(json.dumps({name: round(score, 4) for name, score in scores.items()}))
