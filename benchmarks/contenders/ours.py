"""tfcluster at its default settings. The argument is the keywords for Cluster, in JSON."""

import json
import sys

import numpy as np

import cluster
from benchmarks.measure import median_of, serve

with cluster.keep_warm(), cluster.Cluster({"worker": 2}, **json.loads(sys.argv[1])) as running:
    client = running.connect()
    matrix = client.tensor([[1.0, 2.0], [3.0, 4.0]], "worker:0")

    def chain(x):
        for _ in range(500):
            x = client.op("AddV2", x, matrix, task="worker:0")
        return x

    def one_by_one(asynchronous):
        with client.options(asynchronous=asynchronous):
            return median_of(2, lambda _: chain(matrix).numpy())

    def transfer(kind, size, times):
        array = np.ones(size // 4, np.float32)
        if kind == "upload":
            return median_of(times, lambda _: client.tensor(array, "worker:0"))
        move = (lambda tensor: tensor.numpy()) if kind == "download" else (lambda tensor: tensor.to("worker:1"))
        source = client.tensor(array, "worker:0")
        # Not an op's result, whose value may have come with the op's answer. No copy of this one is ever kept.
        return median_of(times, move, lambda: source)

    def restart(_):
        running.kill("worker:1")
        running.restart("worker:1")
        client.op("Neg", 1.0, task="worker:1").numpy()

    def fresh():
        clusters = []
        seconds = median_of(1, lambda _: clusters.append(new := cluster.Cluster({"worker": 4})) or new.connect())
        clusters[0].stop()
        return seconds

    serve(
        {
            "op": lambda: median_of(500, lambda _: client.op("MatMul", matrix, matrix).numpy()),
            "transfer": transfer,
            "one_by_one": one_by_one,
            "first_call": lambda: median_of(1, lambda _: client.function(chain)(matrix).numpy()),
            "restart": lambda: median_of(1, restart),
            "fresh": fresh,
        }
    )
