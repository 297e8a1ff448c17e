"""spec and manifest: print what describes a cluster, and start nothing."""

from __future__ import annotations

import json

import click

from cluster.commands import options
from cluster.topology import definitions
from cluster.topology.names import known_task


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
    from cluster.network.keeper import pick_port

    wanted = options.load_config(config, jobs).addresses
    name = known_task(task, wanted) if task else None
    taken, addresses = {address.port for address in wanted.values()} | {0}, {}
    for member, address in wanted.items():
        port = address.port
        while not address.port and port in taken:
            port = pick_port()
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


COMMANDS = (spec,)
