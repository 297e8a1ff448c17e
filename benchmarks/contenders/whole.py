"""Whole programs that start four worker processes, multiply a matrix on each, and stop."""

import sys

MATRIX, SQUARE = [[1.0, 2.0], [3.0, 4.0]], [[7, 10], [15, 22]]


def square():
    import numpy as np

    return (np.array(MATRIX) @ MATRIX).tolist()


def with_tfcluster():
    from cluster import Cluster

    with Cluster({"worker": 4}) as cluster:
        client = cluster.connect()
        return [client.op("MatMul", MATRIX, MATRIX, task=task).numpy().tolist() for task in cluster.tasks]


def with_tensorflow():
    import tensorflow as tf
    from tensorflow.python.distribute import multi_process_lib, multi_worker_test_base

    multi_process_lib._test_main_called = True
    cluster = multi_worker_test_base.create_multi_process_cluster(num_workers=4, num_ps=0, rpc_layer="grpc")
    tf.config.experimental_connect_to_cluster(cluster.cluster_resolver.cluster_spec())
    results = []
    for index in range(4):
        with tf.device(f"/job:worker/task:{index}"):
            results.append(tf.matmul(MATRIX, MATRIX).numpy().tolist())
    cluster.stop()
    return results


def with_dask():
    from distributed import Client, LocalCluster

    with LocalCluster(n_workers=4, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster) as client:
        return client.gather([client.submit(square, workers=[name], pure=False) for name in cluster.workers])


def with_ray():
    import ray

    @ray.remote
    class Worker:
        def square(self):
            return square()

    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
    results = ray.get([worker.square.remote() for worker in [Worker.remote() for _ in range(4)]])
    ray.shutdown()
    return results


if __name__ == "__main__":
    ways = {"tfcluster": with_tfcluster, "tensorflow": with_tensorflow, "distributed": with_dask, "ray": with_ray}
    assert ways[sys.argv[1]]() == [SQUARE] * 4
