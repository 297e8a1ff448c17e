"""Runs one function or script on a cluster of its own."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cluster.control.cluster import Cluster
from cluster.control.programs.output import Output, print_prefixed
from cluster.topology.roles import GRACE_SECONDS, STALL_SECONDS


def launch(
    program: str | os.PathLike[str] | Callable[..., Any] | None,
    jobs: Mapping[str, Any],
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    module: bool = False,
    fork: bool = True,
    keras_fixes: bool = True,
    serve: Sequence[str] | str = (),
    sidecar: Sequence[str] | str = (),
    data_service: int = 0,
    gpus: int | None = None,
    env: Mapping[str, Any] | None = None,
    max_restarts: int = 0,
    restart: str = "group",
    grace: float | str = GRACE_SECONDS,
    stall: float | str = STALL_SECONDS,
    report: str | os.PathLike[str] | None = None,
    trace: str | os.PathLike[str] | None = None,
    timeout: float | str | None = None,
    output: Output | None = print_prefixed,
    network: str | None = None,
    hosts: Sequence[Any] | None = None,
    slurm: bool | None = None,
    gateway_port: int | None = None,
    name: str | None = None,
    log_dir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Call a function, or run a script, on every task with its TF_CONFIG. Returns each task's return value.

        ranks = launch(lambda: os.environ["TFCLUSTER_RANK"], {"worker": 2})
        assert ranks == {"worker:0": "0", "worker:1": "1"}

    The options are those of `Cluster.launch` and of `Cluster`. Raises ProgramError, with the traceback of the task
    that failed first.
    """
    cluster = Cluster(
        jobs, network=network, hosts=hosts, slurm=slurm, gateway_port=gateway_port, name=name, log_dir=log_dir
    )
    try:
        return cluster.launch(
            program,
            args,
            kwargs=kwargs,
            module=module,
            fork=fork,
            keras_fixes=keras_fixes,
            serve=serve,
            sidecar=sidecar,
            data_service=data_service,
            gpus=gpus,
            env=env,
            max_restarts=max_restarts,
            restart=restart,
            grace=grace,
            stall=stall,
            report=report,
            trace=trace,
            timeout=timeout,
            output=output,
        ).wait()
    finally:
        cluster.stop()
