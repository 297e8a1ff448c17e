"""The chief of configs/job.yaml. Workers fit a line to batches from the data service, and it saves each round."""

import os
import time

import numpy as np
import tensorflow as tf

ROUNDS, CALLS, SLOPE = 12, 20, [3.0, -1.0]

strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    slope = tf.Variable(np.zeros(2))


def make_dataset():
    features = np.random.default_rng(7).normal(size=(256, 2))
    batches = tf.data.Dataset.from_tensor_slices((features, features @ SLOPE)).repeat().batch(32)
    service = os.environ["TFCLUSTER_DATA_SERVICE"]
    return batches.apply(tf.data.experimental.service.distribute("parallel_epochs", service))


@tf.function
def descend(batches):
    x, y = next(batches)
    slope.assign_sub(0.1 * tf.linalg.matvec(x, tf.linalg.matvec(x, slope) - y, transpose_a=True) / 32)


batches = iter(coordinator.create_per_worker_dataset(make_dataset))
is_last = tf.Variable(False)
checkpoints = tf.train.CheckpointManager(
    tf.train.Checkpoint(slope=slope, is_last=is_last), os.environ["CHECKPOINTS"], None
)
for number in range(1, ROUNDS + 1):
    for _ in range(CALLS):
        coordinator.schedule(descend, [batches])
    coordinator.join()
    is_last.assign(number == ROUNDS)
    checkpoints.save(number)
    print(f"round {number}")
    time.sleep(0.2)
