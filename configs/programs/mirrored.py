"""Fits a line on every worker with MultiWorkerMirroredStrategy, and resumes from its last checkpoint.

tfcluster launch -j worker=2 configs/programs/mirrored.py [--checkpoints FOLDER] [--crash-at STEP]
"""

import argparse
import json
import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

STEPS, ROWS, RATE, SAVE_EVERY = 20, 48, 0.1, 5

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoints", type=Path, help="a folder that all workers see, and that outlives a restart")
parser.add_argument("--crash-at", type=int, help="the last worker kills itself after this step, on a first attempt")
parser.add_argument("--pause", type=float, default=0, help="seconds to sleep after each step")
options = parser.parse_args()

strategy = tf.distribute.MultiWorkerMirroredStrategy()
workers, rank = strategy.num_replicas_in_sync, strategy.cluster_resolver.task_id
generator = np.random.default_rng(7)
features = generator.normal(size=(STEPS, ROWS, 2))
targets = features @ [3.0, -1.0] + generator.normal(scale=0.05, size=(STEPS, ROWS))

with strategy.scope():
    slope = tf.Variable(np.zeros(2), aggregation=tf.VariableAggregation.SUM)


@tf.function
def descend(x, y):
    def on_replica():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(tf.linalg.matvec(x, slope) - y)) / ROWS
        slope.assign_sub(RATE * tape.gradient(loss, slope))

    strategy.run(on_replica)


with tempfile.TemporaryDirectory() as private:
    checkpoint = tf.train.Checkpoint(slope=slope)
    # All workers must take part in saving, but only one may write where the next attempt will look.
    folder = options.checkpoints if options.checkpoints and strategy.extended.should_checkpoint else private
    manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=2)
    first = 0
    if options.checkpoints and (latest := tf.train.latest_checkpoint(options.checkpoints)):
        checkpoint.restore(latest)
        first = int(latest.rpartition("-")[2])
    for step in range(first + 1, STEPS + 1):
        descend(features[step - 1, rank::workers], targets[step - 1, rank::workers])
        if step % SAVE_EVERY == 0:
            manager.save(step)
        print(f"step {step}")
        time.sleep(options.pause)
        if step == options.crash_at and rank == workers - 1 and not first:
            os.kill(os.getpid(), signal.SIGKILL)

# Nobody leaves until everybody is done.
strategy.reduce("SUM", strategy.run(tf.function(lambda: tf.constant(1))), axis=None)

expected = np.zeros(2)
for x, y in zip(features, targets, strict=True):
    expected += RATE * 2 / ROWS * (y - x @ expected) @ x
ok = bool(np.allclose(slope.numpy(), expected, rtol=1e-9))
print(json.dumps({"ok": ok, "workers": workers, "resumed_from": first, "slope": slope.numpy().round(6).tolist()}))
raise SystemExit(not ok)
