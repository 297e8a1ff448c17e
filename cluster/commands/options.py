"""Options that several commands share."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import click

from cluster.control.named import registry
from cluster.errors import ConfigError
from cluster.topology.config import ClusterConfig
from cluster.topology.roles import GRACE_SECONDS


def complete_name(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return [name for name in registry.running() if name.startswith(prefix)]


def complete_task(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    from cluster.control.cluster import Cluster

    try:
        return [task for task in Cluster.attach(context.params.get("name")).tasks if task.startswith(prefix)]
    except ConfigError:
        return []


def as_pairs(_context: click.Context, option: click.Parameter, settings: tuple[str, ...]) -> dict[str, str]:
    for setting in settings:
        if not setting.find("=") > 0:
            raise ConfigError(f"{option.opts[-1]} {setting}: write NAME=VALUE")
    return dict(setting.split("=", 1) for setting in settings)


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
network_option = click.option(
    "--network", metavar="KIND", help="direct, proxied (for network faults) or trusted (open to everyone)."
)
junit_option = click.option("--junit", type=click.Path(), metavar="F", help="Write JUnit XML.")
PASS_ON_THE_REST = {"allow_interspersed_args": False}
_PROGRAM_OPTIONS = (
    jobs_option,
    click.option("--config", type=click.Path(), help="Take the jobs from a file."),
    click.option("--serve", multiple=True, metavar="JOB", help="Give this job plain servers instead. Repeatable."),
    sidecar_option,
    click.option("--data-service", type=click.IntRange(0), default=0, metavar="N", help="Add N tf.data workers."),
    click.option("--gpus", type=click.IntRange(0), metavar="N", help="GPUs for each task that runs the program."),
    click.option("-m", "module", is_flag=True, help="SCRIPT is a module, as in python -m."),
    click.option(
        "-e",
        "--env",
        multiple=True,
        metavar="NAME=VALUE",
        callback=as_pairs,
        help="Set a variable for the program. Repeatable.",
    ),
    click.option("--no-fork", is_flag=True, help="Load TensorFlow in each task, and allow any command as SCRIPT."),
    click.option(
        "--no-keras-fixes",
        "keras_fixes",
        flag_value=False,
        default=True,
        help="Leave Keras 3 as it is under a strategy.",
    ),
    click.option(
        "--max-restarts", type=click.IntRange(0), default=0, metavar="N", help="Restart after up to N failures."
    ),
    click.option(
        "--restart", default="group", metavar="WHAT", help="group (the default) or task: what a failure restarts."
    ),
    grace_option,
)
_PLACEMENT_OPTIONS = (
    network_option,
    click.option("--host", "hosts", multiple=True, metavar="HOST", help="Run tasks there, through ssh. Repeatable."),
    click.option("--slurm", is_flag=True, default=None, help="Run tasks on the nodes of this Slurm allocation."),
    click.option(
        "--gateway-port", type=click.IntRange(1, 65535), metavar="PORT", help="The port at which hosts call each other."
    ),
)


def _all_of[F: Callable[..., Any]](group: Sequence[Callable[[Any], Any]], command: F) -> F:
    for option in reversed(group):
        option(command)
    return command


def placement_options[F: Callable[..., Any]](command: F) -> F:
    return _all_of(_PLACEMENT_OPTIONS, command)


def program_options[F: Callable[..., Any]](command: F) -> F:
    return _all_of(_PROGRAM_OPTIONS, command)


def refuse_late_options(has_jobs: object, script: str | None, args: Sequence[str]) -> None:
    if not has_jobs and any(word.startswith(("-j", "--job")) for word in args):
        raise ConfigError(f"options go before the script; what follows {script} is passed to it")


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
