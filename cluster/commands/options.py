"""Options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from cluster.control.named import registry
from cluster.errors import ConfigError
from cluster.topology.config import ClusterConfig
from cluster.topology.roles import GRACE_SECONDS

F = TypeVar("F", bound=Callable[..., Any])


def complete_name(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return [name for name in registry.running() if name.startswith(prefix)]


def complete_task(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    from cluster.control.cluster import Cluster

    try:
        return [task for task in Cluster.attach(context.params.get("name")).tasks if task.startswith(prefix)]
    except ConfigError:
        return []


config_argument = click.argument("config", required=False, type=click.Path())
jobs_option = click.option(
    "-j", "--job", "jobs", multiple=True, metavar="JOB=COUNT", help="A job and its size. Repeatable."
)
name_option = click.option("--name", shell_complete=complete_name, help="Which cluster, if several are running.")
in_process_option = click.option(
    "--in-process", is_flag=True, default=None, help="Run the servers as threads of this process."
)
log_dir_option = click.option(
    "--log-dir", type=click.Path(file_okay=False), help="Keep the tasks' logs in this folder."
)
sidecar_option = click.option(
    "--sidecar", multiple=True, metavar="JOB", help="Hide this job from the others, and do not wait for it. Repeatable."
)
grace_option = click.option(
    "--grace", default=f"{GRACE_SECONDS}s", show_default=True, metavar="DURATION", help="From SIGTERM to SIGKILL."
)
report_option = click.option("--report", type=click.Path(), metavar="F.html", help="Write a page with the timeline.")
trace_option = click.option(
    "--trace", type=click.Path(), metavar="F.json", help="Write every RPC for Perfetto. It turns the proxy on."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_PLACEMENT_OPTIONS = (
    click.option(
        "--network", metavar="KIND", help="direct, proxied (for network faults) or trusted (open to everyone)."
    ),
    click.option("--host", "hosts", multiple=True, metavar="HOST", help="Run tasks there, through ssh. Repeatable."),
    click.option("--slurm", is_flag=True, default=None, help="Run tasks on the nodes of this Slurm allocation."),
    click.option(
        "--gateway-port", type=click.IntRange(1, 65535), metavar="PORT", help="The port at which hosts call each other."
    ),
)


def placement_options(command: F) -> F:
    for option in reversed(_PLACEMENT_OPTIONS):
        option(command)
    return command


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def load_config(path: str | None, jobs: tuple[str, ...], default: str | None = None, **options: Any) -> ClusterConfig:
    """From a file, -j, or else TF_CONFIG. Beside a file, -j replaces or adds jobs."""
    config = ClusterConfig.from_file(path) if path else None
    if jobs and config:
        config = config.resized(ClusterConfig.from_job_options(jobs))
    elif jobs or (default and not config):
        config = ClusterConfig.from_job_options(jobs or [str(default)])
    elif not config:
        if not os.environ.get("TF_CONFIG"):
            raise ConfigError("say which jobs to start: -j worker=2, a config file, or TF_CONFIG in the environment")
        config = ClusterConfig.from_tf_config(os.environ["TF_CONFIG"])
    return config.with_options(**given(options))
