"""Runs one function or script on a cluster of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cluster.control.cluster import Cluster

_CLUSTER_OPTIONS = ("network", "hosts", "slurm", "name", "log_dir")


def launch(program: Any, jobs: Mapping[str, Any], args: Sequence[Any] = (), **options: Any) -> dict[str, Any]:
    """Call a function, or run a script, on every task with its TF_CONFIG. Returns each task's return value.

    Takes the options of `Cluster` and of `Cluster.launch`. Raises ProgramError, with the traceback of the task
    that failed first.
    """
    cluster = Cluster(jobs, **{key: options.pop(key) for key in _CLUSTER_OPTIONS if key in options})
    try:
        return cluster.launch(program, args, **options).wait()
    finally:
        cluster.stop()
