"""A set of addressed tasks as TensorFlow reads it: ClusterDef, ServerDef and TF_CONFIG."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cluster.topology.names import TaskName

if TYPE_CHECKING:
    from cluster.protos import Proto

type Addresses = Mapping[TaskName, str]


def by_job(addresses: Addresses) -> dict[str, dict[int, str]]:
    jobs: dict[str, dict[int, str]] = {}
    for task, address in addresses.items():
        jobs.setdefault(task.job, {})[task.number] = address
    return {job: dict(sorted(tasks.items())) for job, tasks in jobs.items()}


def cluster_dict(addresses: Addresses) -> dict[str, Any]:
    """The `cluster` of a TF_CONFIG: a list for each job, or a mapping where its indices have gaps."""
    return {
        job: list(tasks.values()) if max(tasks) == len(tasks) - 1 else {str(i): a for i, a in tasks.items()}
        for job, tasks in by_job(addresses).items()
    }


def tf_config(addresses: Addresses, task: TaskName | None, passed_on: Mapping[str, Any] = {}) -> dict[str, Any]:
    """`passed_on` is what the user's own TF_CONFIG says beside its cluster."""
    config = {"cluster": cluster_dict(addresses), **passed_on}
    given = config.pop("task", None)
    if task:
        config["task"] = {**(given if isinstance(given, dict) else {}), "type": task.job, "index": task.number}
    return config


def cluster_def(addresses: Addresses) -> Proto:
    from cluster import protos

    return protos.new("ClusterDef", job=[{"name": job, "tasks": tasks} for job, tasks in by_job(addresses).items()])


def server_def(addresses: Addresses, task: TaskName, config: Proto | None = None) -> Proto:
    from cluster import protos

    return protos.new(
        "ServerDef",
        cluster=cluster_def(addresses),
        job_name=task.job,
        task_index=task.number,
        protocol="grpc",
        default_session_config=config,
    )


def session_config(threads: int | None = None, gpus: int = 0, inter_op_threads: int | None = None) -> Proto:
    from cluster import protos

    return protos.new(
        "ConfigProto",
        device_count={"GPU": gpus},
        gpu_options={"allow_growth": True} if gpus else None,
        intra_op_parallelism_threads=threads,
        inter_op_parallelism_threads=inter_op_threads,
    )


def private_container(context_id: int) -> str:
    """Where tasks keep the resources that one client made without a shared name."""
    return f"tfcluster-{context_id}"


# A plain server for the task of a TF_CONFIG. It needs only TensorFlow.
SERVER_SCRIPT = """\
import tensorflow as tf
me = tf.distribute.cluster_resolver.TFConfigClusterResolver()
tf.distribute.Server(me.cluster_spec(), me.task_type, me.task_id, "grpc").join()
"""
