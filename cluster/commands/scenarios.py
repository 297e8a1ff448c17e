"""run, check, chaos and schema."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from cluster.commands import options
from cluster.commands.main import FAILED, complain
from cluster.control.preload import loading_client
from cluster.control.recording import Recording, check_writable, write_file
from cluster.errors import ConfigError, StartError
from cluster.events import History
from cluster.report.summary import printable
from cluster.report.terminal import ScenarioPrinter

if TYPE_CHECKING:
    from cluster.scenario.scenario import Scenario


_set_option = click.option(
    "--set",
    "variables",
    multiple=True,
    metavar="NAME=VALUE",
    callback=options.as_pairs,
    help="Set one of the file's vars.",
)


@contextlib.contextmanager
def _loading_tensorflow(forks: bool) -> Iterator[None]:
    """Load TensorFlow here and in the fork server at once, while this thread goes on importing."""
    from cluster.hosts.fork.forker import keep_warm

    with keep_warm(load=forks), loading_client():
        yield


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(), metavar="FILE...")
@options.in_process_option
@click.option("--async", "asynchronous", is_flag=True, help="Do not wait for a step until its result is needed.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as one JSON document.")
@options.junit_option
@options.report_option
@options.trace_option
@_set_option
@click.option(
    "--cluster", "name", shell_complete=options.complete_name, metavar="NAME", help="Use this running cluster."
)
@options.log_dir_option
@options.placement_options
def run(
    files: tuple[str, ...],
    asynchronous: bool,
    as_json: bool,
    junit: str | None,
    report: str | None,
    trace: str | None,
    variables: dict[str, str],
    name: str | None,
    log_dir: str | None,
    **settings: Any,
) -> int:
    """Run scenarios, each on a cluster of its own."""
    settings = options.given(settings)
    if name and (settings or log_dir or trace):
        raise ConfigError("--cluster uses a cluster as it is, so --trace and the options for starting one do not apply")
    with _loading_tensorflow(forks=not (name or settings.keys() - {"network"})), contextlib.ExitStack() as stack:
        from cluster.control.cluster import Cluster
        from cluster.scenario.runner import run_scenario

        cluster = stack.enter_context(Cluster.attach(name)) if name else None
        scenarios = [_load(path, cluster, variables=variables, **settings) for path in files]
        for scenario in scenarios:
            if not scenario.entries:
                raise ConfigError(f"{scenario.file}: it has no steps; to start its cluster, use: tfcluster up")
        if trace:
            scenarios = [dataclasses.replace(one, config=one.config.for_tracing()) for one in scenarios]
        check_writable(junit, report, trace, inputs=files)
        history, status = History(ScenarioPrinter(quiet=as_json)), 0
        stack.callback(Recording(history, report, trace).finish)
        try:
            for number, scenario in enumerate(scenarios, 1):
                logs = os.path.join(log_dir, str(number)) if log_dir and len(files) > 1 else log_dir
                try:
                    ok = run_scenario(scenario, history, asynchronous=asynchronous, cluster=cluster, log_dir=logs)
                    status = max(status, 0 if ok else FAILED)
                except StartError as error:
                    status = complain(error)
        finally:
            if junit:
                from cluster.report.junit import to_junit

                stack.callback(write_file, junit, lambda: to_junit(history.events))
            if as_json:
                from cluster.report.json_report import to_json

                click.echo(to_json(history.events))
    return status


def _load(path: str, *arguments: Any, **settings: Any) -> Scenario:
    from cluster.scenario.scenario import Scenario

    return Scenario.load(path, *arguments, **settings)


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(), metavar="FILE...")
@options.in_process_option
@_set_option
def check(files: tuple[str, ...], in_process: bool | None, variables: dict[str, str]) -> int:
    """Check configs and scenarios without starting anything."""
    status = 0
    for path in files:
        try:
            scenario = _load(path, strict=True, variables=variables, in_process=in_process or None)
        except ConfigError as error:
            status = complain(error)
        else:
            jobs = " ".join(f"{name}={len(job.tasks)}" for name, job in scenario.config.jobs.items())
            click.echo(printable(f"{path}: ok ({jobs}; {len(scenario.entries)} steps)"))
    return status


@click.command()
@options.config_argument
@options.jobs_option
@click.option("--seed", type=int, help="The same seed makes the same steps. Default: a random one.")
@click.option(
    "--steps", type=click.IntRange(1, 100_000), default=200, show_default=True, help="How many random steps to run."
)
@click.option(
    "--workloads",
    type=click.IntRange(0, 32),
    default=3,
    show_default=True,
    help="How many other client processes may work at once.",
)
@click.option(
    "--save", type=click.Path(), metavar="F", help="Write the run as a scenario. A violation is always saved."
)
@options.report_option
@options.in_process_option
@options.placement_options
def chaos(
    config: str | None,
    jobs: tuple[str, ...],
    seed: int | None,
    steps: int,
    workloads: int,
    save: str | None,
    report: str | None,
    **settings: Any,
) -> int:
    """Run random work under random faults, checked against a model."""
    cluster_config = options.load_config(config, jobs, "worker=2,ps=1", **settings)
    cluster_config.check_runnable()
    check_writable(save, report, inputs=[config] if config else [])
    seed = int.from_bytes(os.urandom(3)) if seed is None else seed
    with _loading_tensorflow(forks=not cluster_config.in_process):
        from cluster.scenario.chaos.explore import shrink, try_script
        from cluster.scenario.chaos.script import endless_script

        history = History(ScenarioPrinter(every_step=False))
        recording = Recording(history, report, None)
        try:
            trial = try_script(
                cluster_config, endless_script(cluster_config, seed, workloads), steps, f"chaos seed {seed}", history
            )
        finally:
            recording.finish()
        save = save or (None if trial.ok else f"chaos-{seed}.yaml")
        try:
            if not trial.ok:
                trial = shrink(trial, lambda length: click.echo(f"shrunk to {length} steps", err=True))
        finally:
            if save:
                write_file(save, trial.to_yaml)
                click.echo(f"Saved {len(trial.steps)} steps. Replay them with: tfcluster run {save}")
    return 0 if trial.ok else FAILED


@click.command()
def schema() -> None:
    """Print the JSON Schema of configs and scenarios, for editors."""
    from cluster.scenario.schema import schema

    click.echo(json.dumps(schema(), indent=1))


COMMANDS = (run, check, chaos, schema)
