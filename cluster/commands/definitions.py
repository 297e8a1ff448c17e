"""spec and manifest: print what describes a cluster, and start nothing."""

from __future__ import annotations

import json
import re
import socket

import click

from cluster.commands import options
from cluster.topology import definitions
from cluster.topology.config import ClusterConfig
from cluster.topology.names import known_task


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
)
@click.option("--task", help="Whose definition. For server-def, the default is the first task.")
def spec(config: str | None, jobs: tuple[str, ...], form: str, task: str | None) -> None:
    """Print a TF_CONFIG, ClusterDef or ServerDef, with unused ports."""
    wanted = options.load_config(config, jobs).addresses
    name = known_task(task, wanted) if task else None
    taken, addresses = {address.port for address in wanted.values()} | {0}, {}
    for member, address in wanted.items():
        port = address.port
        while not address.port and port in taken:
            port = _unused_port()
        taken.add(port)
        addresses[member] = f"{address.host}:{port}"
    if form == "tf-config":
        click.echo(
            json.dumps(
                definitions.tf_config(addresses, name) if name else {"cluster": definitions.cluster_dict(addresses)}
            )
        )
    elif form == "cluster-def":
        click.echo(definitions.cluster_def(addresses), nl=False)
    else:
        click.echo(definitions.server_def(addresses, name or next(iter(addresses))), nl=False)


@click.command()
@click.argument("config", type=click.Path())
@click.option("--image", required=True, help="An image with Python and TensorFlow.")
@click.option("--name", default="tfcluster", show_default=True, help="Begins the name of every object.")
@click.option("--serve", multiple=True, metavar="JOB", help="Give this job plain servers, not COMMAND. Repeatable.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND]")
def manifest(config: str, image: str, name: str, serve: tuple[str, ...], command: tuple[str, ...]) -> None:
    """Print Kubernetes objects whose pods run servers, or COMMAND."""
    import yaml

    from cluster.topology import kubernetes

    objects = kubernetes.manifest(ClusterConfig.from_file(config), name, image, command, serve)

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
