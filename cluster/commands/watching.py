"""ps, top and stack."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from cluster.commands import options
from cluster.commands.running import describe_cluster
from cluster.control.cluster import Cluster
from cluster.errors import ClusterError
from cluster.report.summary import in_units, printable
from cluster.report.terminal import table
from cluster.topology.names import TaskName
from cluster.topology.state import ClusterState, State, Usage

if TYPE_CHECKING:
    from rich.console import RenderableType

# To tell a straggler takes a few steps of a program. Plain servers have only their CPU to show.
_PROGRAM_SECONDS, _SERVER_SECONDS = 1.0, 0.03
_LAST_LINE_LENGTH, _MOST_LINKS = 80, 12
_SLOW = "STRAGGLER"
type Rows = list[list[str]]


def _task_rows(state: ClusterState, usage: Mapping[TaskName, Usage], with_addresses: bool) -> Rows:
    """A column that is empty for every task is left out."""
    rows = []
    for task in (task for task in state.tasks.values() if task.name in usage):
        used, ending = usage[task.name], [f"it {task.ending}"] * (task.state is State.DEAD)
        rows.append(
            {
                "TASK": task.name,
                "STATE": task.state + f", {_SLOW}" * used.is_straggler,
                "ADDRESS": task.address * with_addresses,
                "HOST": task.host or "",
                "PID": str(task.pid or "-") * with_addresses,
                "ATTEMPT": str(task.attempt) * task.is_program,
                "CPU": "-" if used.cpu is None else f"{used.cpu:.0f}%",
                "MEMORY": f"{used.memory / 1e6:.0f} MB" if used.memory else "-",
                "WAITING": "" if used.waiting is None else f"{used.waiting:.0%}",
                "AT": used.place,
                "FAULTS": "; ".join([*state.faults_on(task.name), *ending]) or "-",
                "LAST LINE": used.last_line.expandtabs(1)[:_LAST_LINE_LENGTH],
            }
        )
    columns = [name for name in rows[0] if any(row[name] for row in rows)] if rows else ["TASK"]
    return [columns, *([printable(row[name] or "-") for name in columns] for row in rows)]


def _link_rows(cluster: Cluster) -> Rows:
    """The busiest, if the proxy counts them."""
    links = {} if cluster.state.is_direct else cluster.traffic
    busiest = sorted(links.items(), key=lambda item: -item[1].bytes)[:_MOST_LINKS]
    rows = [[source, target, in_units(traffic.bytes), str(traffic.calls)] for (source, target), traffic in busiest]
    return [["FROM", "TO", "BYTES", "CALLS"], *rows] if rows else []


def _verdict(usage: Mapping[TaskName, Usage]) -> str:
    slow = [f"{name} (at {used.place})" if used.place else name for name, used in usage.items() if used.is_straggler]
    return printable(f"The others wait for {', '.join(slow)}.") if slow else ""


def _print_once(cluster: Cluster, usage: Mapping[TaskName, Usage], with_addresses: bool) -> None:
    tables = [_task_rows(cluster.state, usage, with_addresses), _link_rows(cluster)]
    click.echo("\n\n".join(filter(None, [*(table(rows) for rows in tables if rows), _verdict(usage)])))


@click.command()
@options.name_option
@options.json_option
def ps(name: str | None, as_json: bool) -> None:
    """Show each task's state, address, CPU, memory, faults and last line."""
    with Cluster.attach(name) as cluster:
        has_programs = any(task.is_program and task.state is State.RUNNING for task in cluster.state.tasks.values())
        usage = cluster.usage(_PROGRAM_SECONDS if has_programs else _SERVER_SECONDS)
        if not as_json:
            _print_once(cluster, usage, with_addresses=True)
            return
        description, state = describe_cluster(cluster), cluster.state
        for entry in description["tasks"]:
            if (task := state.tasks.get(entry["task"])) and task.name in usage:
                entry |= vars(usage[task.name]) | {"attempt": task.attempt, "faults": state.faults_on(task.name)}
        if not state.is_direct:
            links = cluster.traffic.items()
            description["links"] = [{"from": source, "to": to, **counts._asdict()} for (source, to), counts in links]
        click.echo(json.dumps(description))


@click.command()
@options.name_option
@click.option("--once", is_flag=True, help="Print one table and end, as in a pipe.")
def top(name: str | None, once: bool) -> None:
    """Watch the tasks, and see which one the others wait for."""
    with Cluster.attach(name) as cluster:
        usage = cluster.usage(2 * _PROGRAM_SECONDS if once or not sys.stdout.isatty() else _PROGRAM_SECONDS)
        if once or not sys.stdout.isatty():
            _print_once(cluster, usage, with_addresses=False)
            return
        from rich.live import Live

        # The cluster may stop at any moment.
        with Live(auto_refresh=False) as live, contextlib.suppress(ClusterError):
            while not cluster.state.stopped:
                live.update(_screen(cluster, usage), refresh=True)
                usage = cluster.usage(2 * _PROGRAM_SECONDS)


def _screen(cluster: Cluster, usage: Mapping[TaskName, Usage]) -> RenderableType:
    from rich.console import Group
    from rich.text import Text

    def styled(rows: Rows) -> list[Text]:
        styles = [
            "bold",
            *("bold red" if _SLOW in row[1] else "dim" if row[1] == State.DEAD else "" for row in rows[1:]),
        ]
        lines = zip(table(rows).split("\n"), styles, strict=True) if rows else ()
        return [*(Text(line, style, no_wrap=True, overflow="ellipsis") for line, style in lines), Text()]

    title = Text.assemble((f"{cluster.name}  ", "bold"), (_verdict(usage), "bold red"))
    return Group(title, *styled(_task_rows(cluster.state, usage, with_addresses=False)), *styled(_link_rows(cluster)))


@click.command()
@click.argument("tasks", nargs=-1, shell_complete=options.complete_task)
@options.name_option
def stack(tasks: tuple[str, ...], name: str | None) -> None:
    """Show where the programs of some tasks or jobs, or of all, are. They go on running."""
    with Cluster.attach(name) as cluster:
        click.echo(printable(str(cluster.stacks(*tasks))))


COMMANDS = (ps, top, stack)
