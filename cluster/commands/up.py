"""up: start a cluster and keep it."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import click

from cluster.commands import options
from cluster.commands.feed import Feed
from cluster.commands.running import describe_cluster, task_table
from cluster.control.cluster import Cluster
from cluster.control.named.publication import ANY_NAME
from cluster.report import terminal
from cluster.report.summary import printable


@click.command()
@options.config_argument
@options.jobs_option
@options.in_process_option
@click.option("--name", help='Default: "default", or the first free of cluster-2, cluster-3, ...')
@click.option("--detach", "-d", is_flag=True, help="Return once every task answers, and keep running.")
@click.option("--json", "as_json", is_flag=True, help="Print the cluster as one line of JSON.")
@options.log_dir_option
@options.placement_options
def up(
    config: str | None,
    jobs: tuple[str, ...],
    name: str | None,
    detach: bool,
    as_json: bool,
    log_dir: str | None,
    **settings: Any,
) -> int:
    """Start a cluster, and wait until Ctrl-C or `down`."""
    feed = Feed()
    cluster_config = options.load_config(config, jobs, **settings)
    cluster = Cluster(cluster_config, name=name or ANY_NAME, log_dir=log_dir, history=feed.history)
    let_go = _detach() if detach else None
    if isinstance(let_go, int):
        return let_go
    with cluster.start(for_clients=False):
        up_at = time.time()
        click.echo(json.dumps(describe_cluster(cluster)) if as_json else task_table(cluster))
        ending = f"tfcluster down --name {cluster.name}" if detach else "Ctrl-C"
        if not as_json:
            click.echo(f"The cluster {cluster.name!r} is up. Stop it with {ending}", err=True)
        if let_go:
            let_go()
        for event in feed.until(lambda: cluster.state.stopped):
            if event.time >= up_at and (text := terminal.describe(event)):
                click.echo(printable(text), err=True)
    return 0


def _detach() -> Callable[[], None] | int:
    """Fork. The parent gets its exit status once the child is up or has failed, and the child a way to say so."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        try:
            if os.read(reader, 1):
                return 0
        except KeyboardInterrupt:
            os.kill(child, signal.SIGTERM)
        return abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(reader)
    os.setsid()

    def let_go() -> None:
        sys.stdout.flush()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)
        os.chdir("/")
        os.write(writer, b"!")
        os.close(writer)

    return let_go


COMMANDS = (up,)
