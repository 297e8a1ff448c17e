"""The evaluator of configs/job.yaml. It reads each new checkpoint, and ends after the last."""

import json
import os
import time

import numpy as np
import tensorflow as tf

SLOPE = [3.0, -1.0]

slope, is_last, seen = tf.Variable(np.zeros(2)), tf.Variable(False), None
while not is_last:
    time.sleep(0.1)
    if (latest := tf.train.latest_checkpoint(os.environ["CHECKPOINTS"])) != seen:
        tf.train.Checkpoint(slope=slope, is_last=is_last).restore(seen := latest).expect_partial()
        print(f"{os.path.basename(latest)} is off by {np.abs(slope.numpy() - SLOPE).max():.1e}")

ok = bool(np.allclose(slope.numpy(), SLOPE, atol=1e-4))
print(json.dumps({"ok": ok}))
raise SystemExit(not ok)
