"""Trains with momentum on every worker, and resumes from its checkpoint. It can be told to make a usual mistake.

tfcluster drill -j worker=2 --same 'weights .*' --same-file losses.txt configs/programs/resumable.py '{scratch}'
"""

import argparse
import os
from pathlib import Path

import numpy as np
import tensorflow as tf

STEPS, SAVE_EVERY, ROWS = 24, 4, 16
MISTAKES = {
    "optimizer": "does not save the momentum",
    "data": "starts again at the first batch",
    "in-place": "writes over its checkpoint",
    "from-scratch": "never resumes, and adds to its old output",
}

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path, help="one that all workers see, and that outlives a restart")
parser.add_argument("--mistake", choices=MISTAKES, help="; ".join(map(": ".join, MISTAKES.items())))
options = parser.parse_args()
checkpoint, losses_file = options.folder / "checkpoint.npz", options.folder / "losses.txt"

strategy = tf.distribute.MultiWorkerMirroredStrategy()
workers, rank = strategy.num_replicas_in_sync, strategy.cluster_resolver.task_id
features = np.random.default_rng(7).normal(size=(STEPS, ROWS, 3))
targets = features @ [3.0, -1.0, 0.5]


@tf.function
def add_up(values):
    return strategy.reduce("SUM", strategy.run(tf.identity, [values]), axis=None)


def save(state):
    # Written aside and then renamed, so that a kill leaves either the old checkpoint or the new one.
    path = checkpoint if options.mistake == "in-place" else options.folder / "next.npz"
    np.savez(path, **state)
    if path != checkpoint:
        os.replace(path, checkpoint)


state = {"step": 0, "batch": 0, "weights": np.zeros(3), "momentum": np.zeros(3), "losses": np.zeros(0)}
if checkpoint.exists() and options.mistake != "from-scratch":
    forgotten = {"optimizer": "momentum", "data": "batch"}.get(options.mistake)
    state |= {name: value for name, value in np.load(checkpoint).items() if name != forgotten}

while state["step"] < STEPS:
    x, y = features[state["batch"], rank::workers], targets[state["batch"], rank::workers]
    errors = x @ state["weights"] - y
    *gradient, loss = add_up(tf.constant([*(2 * errors @ x), errors @ errors])).numpy() / ROWS
    state["momentum"] = 0.8 * state["momentum"] + np.array(gradient)
    state["weights"] = state["weights"] - 0.02 * state["momentum"]
    state["losses"] = np.append(state["losses"], loss)
    state["step"], state["batch"] = state["step"] + 1, state["batch"] + 1
    print(f"step {state['step']}")
    if rank == 0 and state["step"] % SAVE_EVERY == 0:
        save(state)
        if options.mistake == "from-scratch":
            with open(losses_file, "a") as file:
                np.savetxt(file, state["losses"][-SAVE_EVERY:])

if rank == 0 and options.mistake != "from-scratch":
    np.savetxt(losses_file, state["losses"])
# Nobody leaves until everybody is done.
add_up(tf.zeros(4, tf.float64))
print("weights", *state["weights"].round(9))
