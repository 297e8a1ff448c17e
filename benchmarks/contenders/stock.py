"""TensorFlow's Python client and `tf.distribute.Server`s. The argument lists each server's host and command prefix."""

import atexit
import json
import subprocess
import sys

import numpy as np
import portpicker

from benchmarks.measure import median_of, serve

own_host, places = json.loads(sys.argv[1])
addresses = [f"{host}:{portpicker.pick_unused_port()}" for host, _ in places]


def start_server(index):
    code = f"import tensorflow as tf; tf.distribute.Server({{'worker': {addresses}}}, task_index={index}).join()"
    server = subprocess.Popen([*places[index][1], sys.executable, "-c", code], stderr=subprocess.DEVNULL)
    atexit.register(server.wait)
    atexit.register(server.kill)
    return server


servers = [start_server(index) for index in range(len(addresses))]

import tensorflow as tf  # noqa: E402 - it loads while the servers do
from tensorflow.python.eager import context  # noqa: E402

jobs = {"worker": addresses, "localhost": [f"{own_host}:{portpicker.pick_unused_port()}"]}
tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(jobs))


def place(index, value):
    with tf.device(f"/job:worker/task:{index}"):
        placed = tf.identity(value)
    context.context().executor.wait()
    return placed


matrix = place(0, tf.constant([[1.0, 2.0], [3.0, 4.0]]))


def chain(x):
    with tf.device("/job:worker/task:0"):
        for _ in range(500):
            x = tf.add(x, matrix)
    return x


def one_by_one(_asynchronous=False):
    """The stock client waits for no remote op, whatever its mode."""
    return median_of(2, lambda _: chain(matrix).numpy())


def op():
    with tf.device("/job:worker/task:0"):
        return median_of(500, lambda _: tf.matmul(matrix, matrix).numpy())


def transfer(kind, size, times):
    array = np.ones(size // 4, np.float32)
    if kind == "upload":
        return median_of(times, lambda _: place(0, tf.constant(array)))
    move = (lambda tensor: tensor.numpy()) if kind == "download" else (lambda tensor: place(1, tensor))
    source = place(0, tf.constant(array))
    # A new handle each time, since TensorFlow keeps a mirror of what it has moved.
    return median_of(times, move, lambda: place(0, source))


def restart(_):
    servers[1].kill()
    servers[1].wait()
    servers[1] = start_server(1)
    context.update_server_def(context.get_server_def())
    with tf.device("/job:worker/task:1"):
        tf.negative(1.0).numpy()


def fresh(_):
    workers, _ = tf.test.create_local_cluster(4, 0)
    spec = tf.train.ClusterSpec({"worker": [worker.target.removeprefix("grpc://") for worker in workers]})
    tf.config.experimental_connect_to_cluster(spec)


serve(
    {
        "op": op,
        "transfer": transfer,
        "one_by_one": one_by_one,
        "first_call": lambda: median_of(1, lambda _: tf.function(lambda x: chain(x), autograph=False)(matrix).numpy()),
        "restart": lambda: median_of(1, restart),
        "fresh": lambda: median_of(1, fresh),
    }
)
