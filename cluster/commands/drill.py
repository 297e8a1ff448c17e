"""drill."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from cluster.commands import options
from cluster.commands.main import FAILED
from cluster.control.recording import check_writable
from cluster.events import History
from cluster.report.summary import printable

if TYPE_CHECKING:
    from cluster.scenario.drill.result import DrillResult, DrillRun


@contextlib.contextmanager
def _progress_bar(runs: int) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that takes the number of runs done, and a line to print above the bar."""
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        yield lambda _, line: click.echo(line)
        return
    from rich.progress import MofNCompleteColumn, Progress
    from rich.text import Text

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True) as progress:
        bar = progress.add_task("two clean runs", total=runs)

        def show(done: int, line: str) -> None:
            progress.update(bar, completed=done, description="under faults")
            progress.console.print(Text.from_ansi(line), soft_wrap=True)

        yield show


def _line(result: DrillResult, run: DrillRun | None) -> str:
    if not run:
        return printable(f"Two clean runs agree on {', '.join(result.compared)}.")
    if run in result.missed:
        return f"{click.style('skip', fg='yellow')}       {printable(str(run).splitlines()[0])}"
    mark = click.style("  ok", fg="green") if run.ok else click.style("FAIL", fg="red")
    return f"{mark} {len(result.runs):>4}  {printable(str(run))}".replace("\n", "\n" + " " * 7)


@click.command(context_settings=options.PASS_ON_THE_REST)
@options.program_options
@click.option("--runs", type=int, default=12, show_default=True, help="How many runs get faults.")
@click.option("--seed", type=int, help="The same seed makes the same faults. Default: a random one.")
@click.option("--same", multiple=True, metavar="REGEX", help="Compare each task's last line that matches. Repeatable.")
@click.option("--same-file", multiple=True, metavar="PATH", help="Compare this file or folder. Repeatable.")
@click.option("--tolerance", type=click.FloatRange(0), default=0, metavar="X", help="Let numbers differ by this much.")
@click.option(
    "--timeout", metavar="DURATION", help="A run that takes longer hangs. Default: from the clean run's time."
)
@click.option(
    "--save", type=click.Path(), metavar="F.yaml", help="For the first run that fails. Default: drill-SEED.yaml."
)
@options.json_option
@options.junit_option
@options.report_option
@options.trace_option
@options.log_dir_option
@options.network_option
@click.argument("script", required=False, type=click.Path())
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def drill(
    jobs: tuple[str, ...],
    config: str | None,
    script: str | None,
    args: tuple[str, ...],
    no_fork: bool,
    as_json: bool,
    **settings: Any,
) -> int:
    """Prove that a script recovers from faults with the result of a clean run.

    {scratch} in its arguments is a new folder for each run, for its checkpoints. With no --same or --same-file, each
    task's last line of stdout is compared.
    """
    from cluster.report.json_report import to_plain
    from cluster.scenario.drill.drill import drill

    options.refuse_late_options(jobs or config, script, args)
    cluster_config, history = options.load_config(config, jobs), History()
    check_writable(*(settings[key] for key in ("save", "junit", "report", "trace")), inputs=[config] if config else [])
    settings["seed"] = int.from_bytes(os.urandom(3)) if settings["seed"] is None else settings["seed"]
    settings["save"] = settings["save"] or f"drill-{settings['seed']}.yaml"
    with contextlib.nullcontext(lambda *_: None) if as_json else _progress_bar(settings["runs"]) as show:
        settings["on_progress"] = lambda so_far, run: show(len(so_far.runs), _line(so_far, run))
        result = drill(script, cluster_config, args, fork=not no_fork, history=history, **settings)
    if as_json:
        click.echo(json.dumps(to_plain(history.events) | dataclasses.asdict(result) | {"ok": result.ok}))
    else:
        mark = click.style("PASSED", fg="green") if result.ok else click.style("FAILED", fg="red")
        click.echo(f"{mark} {printable(result.conclusion)}")
    return 0 if result.ok else FAILED


COMMANDS = (drill,)
