"""A chief that fits a line on workers, with its variable on a parameter server.

tfcluster launch -j chief=1 -j worker=2 -j ps=1 --serve worker --serve ps configs/programs/parameter_server.py
"""

import json
import sys
import time

import numpy as np
import tensorflow as tf

ROUNDS, CALLS, SLOPE = 20, 10, [3.0, -1.0]
pause = float(sys.argv[1]) if len(sys.argv) > 1 else 0

me = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if me.task_type != "chief":
    tf.distribute.Server(me.cluster_spec(), me.task_type, me.task_id, "grpc").join()

strategy = tf.distribute.ParameterServerStrategy(me)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
features = np.random.default_rng(7).normal(size=(32, 2))
with strategy.scope():
    slope = tf.Variable(np.zeros(2))


@tf.function
def descend():
    # A call may run twice if its worker dies, which does no harm here.
    error = tf.linalg.matvec(features, slope) - features @ SLOPE
    slope.assign_sub(0.2 * tf.linalg.matvec(features, error, transpose_a=True) / len(features))


for number in range(1, ROUNDS + 1):
    for _ in range(CALLS):
        coordinator.schedule(descend)
    coordinator.join()
    print(f"round {number}")
    time.sleep(pause)

ok = bool(np.allclose(slope.numpy(), SLOPE, atol=1e-4))
print(json.dumps({"ok": ok, "device": slope.device}))
raise SystemExit(not ok)
