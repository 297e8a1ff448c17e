"""spec and manifest: print what describes a cluster, and start nothing."""

import json
import re
import socket
from typing import Any

import click

from cluster.commands import options
from cluster.topology import definitions, kubernetes
from cluster.topology.config import ClusterConfig
from cluster.topology.fields import Duration
from cluster.topology.job import check_requests
from cluster.topology.names import known_task
from cluster.topology.roles import Roles, without_sidecars


def _unused_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


@click.command()
@options.config_argument
@options.jobs_option
@click.option(
    "--format",
    "form",
    type=click.Choice(["tf-config", "cluster-def", "server-def"], case_sensitive=False),
    default="tf-config",
    show_default=True,
    help="What to print.",
)
@click.option("--task", help="Whose definition. For server-def, the default is the first task.")
def spec(config: str | None, jobs: tuple[str, ...], form: str, task: str | None) -> None:
    """Print a TF_CONFIG, ClusterDef or ServerDef, with unused ports."""
    cluster_config = options.load_config(config, jobs)
    wanted = cluster_config.addresses
    name = known_task(task, wanted) if task else None
    taken, addresses = {address.port for address in wanted.values()} | {0}, {}
    for member, address in wanted.items():
        port = address.port
        while not address.port and port in taken:
            port = _unused_port()
        taken.add(port)
        addresses[member] = f"{address.host}:{port}"
    if form == "tf-config":
        listed = without_sidecars(cluster_config, addresses, name)
        click.echo(json.dumps(definitions.tf_config(listed, name, cluster_config.passed_on)))
    elif form == "cluster-def":
        click.echo(definitions.cluster_def(addresses), nl=False)
    else:
        click.echo(definitions.server_def(addresses, name or next(iter(addresses))), nl=False)


@click.command()
@click.argument("config", type=click.Path())
@click.option("--image", required=True, help="An image with Python and TensorFlow.")
@click.option("--name", default="tfcluster", show_default=True, help="Begins the name of every object.")
@click.option("--serve", multiple=True, metavar="JOB", help="Give this job plain servers, not COMMAND. Repeatable.")
@options.sidecar_option
@options.grace_option
@click.option(
    "--max-restarts",
    type=click.IntRange(0, 10**6),
    default=3,
    show_default=True,
    metavar="N",
    help="How often each pod may fail, as it does when a peer is evicted.",
)
@click.option("--cpu", metavar="CPUS", help="What each pod requests. Default: its job's threads, or 1.")
@click.option("--memory", default=kubernetes.DEFAULT_MEMORY, show_default=True, help="What each pod requests.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND]")
def manifest(config: str, serve: tuple[str, ...], sidecar: tuple[str, ...], grace: str, **settings: Any) -> None:
    """Print Kubernetes objects whose pods run their job's program, COMMAND or a server."""
    import yaml

    check_requests(settings["cpu"], settings["memory"])
    cluster_config = ClusterConfig.from_file(config)
    roles = Roles.of(cluster_config, serve, sidecar)
    objects = kubernetes.Manifest(cluster_config, roles, grace=Duration.parse(grace), **settings).objects()

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

        def represent_text(self, text: str) -> yaml.Node:
            """Kubernetes takes more words for booleans and numbers than PyYAML does, such as y and 1e3."""
            is_plain = len(text) > 1 and re.fullmatch(r"[A-Za-z][\w./-]*", text)
            return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')

    Dumper.add_representer(str, Dumper.represent_text)
    click.echo(yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=10**6), nl=False)


COMMANDS = (spec, manifest)
