"""A worker's script: the time of a mirrored training step that moves many gradients, and what it learnt."""

import hashlib
import json
import resource
import sys
import time

import numpy as np
import tensorflow as tf

STEPS, BATCH = 14, 32
# The shapes of the weights. Those with four axes are convolutions.
MODELS = {
    "wide": [(3072, 3000), (3000, 5000), (5000, 10)],
    "deep": [(3072, 500), *[(500, 500)] * 30, (500, 10)],
    "convolutional": [(3, 3, 3, 32), (3, 3, 32, 64), (4096, 1300), (1300, 10)],
}

strategy = tf.distribute.MultiWorkerMirroredStrategy()
random = np.random.default_rng(0)
with strategy.scope():
    weights = [
        tf.Variable(random.standard_normal(shape, "float32") * np.float32(2 / np.prod(shape[:-1])) ** 0.5)
        for shape in MODELS[sys.argv[1]]
    ]
random = np.random.default_rng(strategy.cluster_resolver.task_id)
batch = tf.constant(random.random((BATCH, 32, 32, 3), "float32")), tf.constant(random.integers(10, size=BATCH))


def gradients_of(x, labels):
    with tf.GradientTape() as tape:
        for weight in weights:
            x = tf.nn.relu(x)
            is_convolution = len(weight.shape) == 4
            x = tf.nn.conv2d(x, weight, 2, "SAME") if is_convolution else tf.reshape(x, (BATCH, -1)) @ weight
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x))
    return tf.distribute.get_replica_context().all_reduce("MEAN", tape.gradient(loss, weights))


@tf.function
def step():
    for weight, gradient in zip(weights, strategy.run(gradients_of, batch), strict=True):
        weight.assign_sub(0.001 * gradient)


ends = []
for _ in range(STEPS):
    step()
    ends.append(time.perf_counter())
learnt = hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in weights)).hexdigest()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
strategy.reduce("SUM", strategy.run(tf.function(lambda: tf.constant(1))), axis=None)
print(json.dumps({"seconds": np.median(np.diff(ends[3:])), "peak": peak, "weights": learnt}))
