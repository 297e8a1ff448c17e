"""ls, logs and down."""

import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

import click

from cluster.commands import options
from cluster.control.cluster import Cluster
from cluster.control.logs import LogReader
from cluster.control.named import registry
from cluster.errors import ClusterError
from cluster.report.summary import printable
from cluster.report.terminal import table
from cluster.topology import definitions
from cluster.topology.names import TaskName, known_group
from cluster.topology.state import State

_FOLLOW_SECONDS = 0.05


def describe_cluster(cluster: Cluster) -> dict[str, Any]:
    state = cluster.state
    tasks = [
        {"task": task.name, "address": task.address, "pid": task.pid, "state": task.state}
        | ({"host": task.host} if task.host else {})
        for task in state.tasks.values()
    ]
    return {"name": cluster.name, "cluster": definitions.cluster_dict(state.addresses), "tasks": tasks}


def task_table(cluster: Cluster) -> str:
    tasks = cluster.state.tasks.values()
    has_hosts = any(task.host for task in tasks)
    rows = [
        [task.name, task.state, task.address, *[task.host or "-"] * has_hosts, str(task.pid or "-")] for task in tasks
    ]
    return table([["TASK", "STATE", "ADDRESS", *["HOST"] * has_hosts, "PID"], *rows])


@click.command()
@options.json_option
def ls(as_json: bool) -> None:
    """List your running clusters."""
    found = []
    for name in registry.running():
        # It may have stopped since it was listed.
        with contextlib.suppress(ClusterError), Cluster.attach(name) as cluster:
            found.append(describe_cluster(cluster))
    rows = [["NAME", "JOBS", "RUNNING"]]
    for entry in found:
        running = sum(task["state"] == State.RUNNING for task in entry["tasks"])
        jobs = " ".join(f"{job}={len(tasks)}" for job, tasks in entry["cluster"].items())
        rows.append([entry["name"], jobs, f"{running} of {len(entry['tasks'])}"])
    if as_json or found:
        click.echo(json.dumps(found) if as_json else table(rows))
    else:
        click.echo("No cluster is running.", err=True)


@click.command()
@click.argument("tasks", nargs=-1, shell_complete=options.complete_task)
@options.name_option
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the cluster stops.")
def logs(tasks: tuple[str, ...], name: str | None, follow: bool) -> None:
    """Print the logs of some tasks or jobs, or of all. With no cluster running, those of the last launch."""
    from cluster.commands import launch_logs

    running, reader = registry.running(), LogReader()
    if (name not in running if name else not running) and (files := launch_logs.of_last_launch(name)):
        _print_logs(reader, files, known_group(tasks, files) if tasks else None, complete=True)
        if reader.missing:
            raise ClusterError(f"{min(reader.missing)} has been removed")
        return
    with Cluster.attach(name) as cluster:
        chosen = known_group(tasks, cluster.state.tasks) if tasks else None
        while not (state := cluster.state).stopped:
            _print_logs(reader, {task.name: task.log_files for task in state.tasks.values()}, chosen, not follow)
            if not follow:
                return
            time.sleep(_FOLLOW_SECONDS)
        # What was written last, if the folder is one that stays.
        _print_logs(reader, {task.name: task.log_files for task in state.tasks.values()}, chosen, complete=True)


def _print_logs(
    reader: LogReader, files: Mapping[TaskName, Sequence[str]], chosen: tuple[TaskName, ...] | None, complete: bool
) -> None:
    for task in [task for task in files if chosen is None or task in chosen]:
        prefix = "" if chosen == (task,) else f"[{task}] "
        for _, line in reader.new_lines(files[task], complete=complete):
            click.echo(prefix + printable(line))


@click.command()
@options.name_option
def down(name: str | None) -> None:
    """Stop a cluster, and wait until it is gone."""
    cluster = Cluster.attach(name)
    cluster.down()
    click.echo(f"The cluster {cluster.name!r} is down.", err=True)


COMMANDS = (ls, logs, down)
