"""launch and exec."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import click

from cluster.commands import launch_logs, options
from cluster.commands.screen import LaunchScreen
from cluster.control.cluster import Cluster
from cluster.control.named.publication import ANY_NAME
from cluster.control.recording import check_writable
from cluster.errors import ConfigError
from cluster.report.summary import printable
from cluster.topology import definitions
from cluster.topology.config import ClusterConfig
from cluster.topology.job import LOOPBACK
from cluster.topology.names import TaskName, known_group
from cluster.topology.roles import STALL_SECONDS, without_sidecars

if TYPE_CHECKING:
    from cluster.control.programs.run import Run

_POLL_SECONDS = 0.25


def _follow(run: Run, now_and_then: Callable[[], None]) -> None:
    """Until the run has ended. One interrupt stops it with its grace, and Ctrl-C after that at once."""
    try:
        now_and_then()
        while not run._await_end(_POLL_SECONDS):
            now_and_then()
    except KeyboardInterrupt:
        run.stop()
        raise
    finally:
        now_and_then()


@contextlib.contextmanager
def _own_cluster(config: ClusterConfig, name: str | None, log_dir: str | None) -> Iterator[Cluster]:
    folder = log_dir or launch_logs.new_folder()
    cluster = Cluster(config, name=name or ANY_NAME, log_dir=folder)
    try:
        yield cluster
    finally:
        cluster.stop()
        if os.path.isdir(folder) and os.listdir(folder):
            click.echo(f"tfcluster: logs are in {folder}", err=True)
        elif not log_dir:
            shutil.rmtree(folder, ignore_errors=True)


@click.command(context_settings=options.PASS_ON_THE_REST)
@options.program_options
@click.option(
    "--stall",
    default=f"{STALL_SECONDS}s",
    show_default=True,
    metavar="DURATION",
    help="After so long without progress, say where each task is, and go on. 0 is never.",
)
@click.option("--timeout", metavar="DURATION", help="Then say where each task is, and fail.")
@click.option("--only", multiple=True, metavar="TASK", help="Show the output of this task or job alone. Repeatable.")
@click.option("--timestamps", is_flag=True, help="Begin each line with the time.")
@options.report_option
@options.trace_option
@click.option(
    "--cluster",
    "running",
    metavar="NAME",
    shell_complete=options.complete_name,
    help="Run on a cluster that is up. It keeps TensorFlow loaded for the next launch.",
)
@click.option("--name", help="The name by which other commands reach the cluster.")
@options.log_dir_option
@options.placement_options
@click.argument("script", required=False, type=click.Path())
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def launch(
    jobs: tuple[str, ...],
    config: str | None,
    script: str | None,
    args: tuple[str, ...],
    no_fork: bool,
    only: tuple[str, ...],
    timestamps: bool,
    running: str | None,
    name: str | None,
    log_dir: str | None,
    network: str | None,
    hosts: tuple[str, ...],
    slurm: bool | None,
    gateway_port: int | None,
    **settings: Any,
) -> None:
    """Run a script on each task, with its TF_CONFIG.

    A job in the config may name a program of its own. SCRIPT runs on the others.
    """
    options.refuse_late_options(jobs or config or running, script, args)
    check_writable(settings["report"], settings["trace"], inputs=list(filter(None, [config])))
    placement = {"network": network, "host": hosts, "slurm": slurm, "gateway-port": gateway_port}
    began, run = time.monotonic(), None
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda received, _: run and run.signal(received))
    if running is None:
        cluster_config = options.load_config(
            config, jobs, network=network, hosts=hosts, slurm=slurm, gateway_port=gateway_port
        )
        opened: AbstractContextManager[Cluster] = _own_cluster(cluster_config, name, log_dir)
    elif given := options.given({"job": jobs, "config": config, "name": name, "log-dir": log_dir, **placement}):
        raise ConfigError(f"--{next(iter(given))} is for a new cluster, and --cluster takes one as it is")
    else:
        opened = Cluster.attach(running)
    with opened as cluster:
        tasks = cluster.state.tasks if running else cluster.config.addresses
        # A job stays a job, so that a task which is added to it is shown too.
        shown = [one if one in {task.job for task in tasks} else known_group(one, tasks)[0] for one in only]
        run = cluster.launch(script, args, fork=not no_fork, output=LaunchScreen(shown, timestamps), **settings)
        _follow(run, (lambda: None) if running else launch_logs.recorder(cluster))
        finished = run.wait()
        lines = [f"{len(finished)} task{'s' * (len(finished) != 1)} finished in {time.monotonic() - began:.1f} s"]
        lines += [f"restarted because {setback}" for setback in run.setbacks]
        click.echo(printable("\n".join(f"tfcluster: {line}" for line in lines)), err=True)


@click.command("exec", context_settings=options.PASS_ON_THE_REST)
@options.name_option
@click.option("--as", "role", metavar="TASK", help="Default: chief:0 if the cluster has a ps job, else localhost:0.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def execute(name: str | None, role: str | None, command: tuple[str, ...]) -> None:
    """Run a command with the TF_CONFIG of a running cluster."""
    from cluster.hosts import environment
    from cluster.network.keeper import PortKeeper

    with Cluster.attach(name) as cluster:
        state = cluster.state
    addresses = without_sidecars(cluster.config, state.addresses, None)
    jobs = {task.job for task in addresses}
    task = TaskName.parse(role or ("chief:0" if "ps" in jobs and "chief" not in jobs else "localhost:0"))
    if task in state.tasks:
        raise ConfigError(f"the cluster serves {task} itself; give --as a name of the command's own")
    # TensorFlow starts a server in every client. Listed here, it gets a port that is guarded.
    keeper = PortKeeper()
    keeper.open(exposed=state.is_exposed)
    keeper.socket.set_inheritable(True)
    tf_config = definitions.tf_config({**addresses, task: f"{LOOPBACK}:{keeper.port}"}, task, cluster.config.passed_on)
    if keeper.guard:
        keeper.guard.channel.set_inheritable(True)
    env = environment.for_exec(task, tf_config, state.is_exposed, keeper.guard.pid if keeper.guard else None)
    sys.stdout.flush()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        raise ConfigError(f"cannot run {command[0]}: {error.strerror}") from None


COMMANDS = (launch, execute)
