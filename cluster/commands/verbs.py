"""A command for each membership and fault verb, made from the step of the same name."""

from typing import Any

import click

from cluster.commands import options
from cluster.control.cluster import Cluster
from cluster.control.task import Task
from cluster.scenario.cluster_steps import CLUSTER_STEPS, ClusterStep
from cluster.scenario.step import Group, Place
from cluster.topology.fields import fields_of


def _command(kind: type[ClusterStep]) -> click.Command:
    @options.name_option
    def act(name: str | None, **fields: Any) -> None:
        step = kind.parse(fields)
        with Cluster.attach(name) as cluster:
            if isinstance(result := step.apply(cluster), Task):
                click.echo(f"{result.name} {result.address}")
            elif remark := step.describe(result):
                click.echo(remark)

    for key, field in reversed(fields_of(kind).items()):
        if field.required:
            click.argument(key, shell_complete=options.complete_task if field.type in (Place, Group) else None)(act)
        elif key != "name":
            click.option(f"--{key.replace('_', '-')}", is_flag=field.type is bool, default=None, help=kind.help[key])(
                act
            )
    return click.command(kind.verb().replace("_", "-"), help=kind.__doc__)(act)


COMMANDS = tuple(map(_command, CLUSTER_STEPS))
