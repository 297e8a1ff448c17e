"""A whole drill: two clean runs, then runs under faults, and a scenario for the first that fails."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cluster.control.recording import File, Recording, check_writable, write_file
from cluster.errors import ConfigError, within
from cluster.events import History
from cluster.hosts.fork.forker import keep_warm
from cluster.report.junit import to_junit
from cluster.scenario.drill.result import DrillResult, DrillRun, Verdict
from cluster.scenario.drill.strikes import Plain, Planner, Strike
from cluster.scenario.drill.survey import Course
from cluster.scenario.drill.trials import Trials, describe_mismatch
from cluster.scenario.step import MismatchError
from cluster.topology.config import ClusterConfig, Network
from cluster.topology.fields import Duration, convert
from cluster.topology.roles import GRACE_SECONDS

MAX_RUNS = 10_000
_SCRATCH = "{scratch}"


def drill(
    program: File | None,
    jobs: Mapping[str, Any] | ClusterConfig,
    args: Sequence[Any] = (),
    *,
    runs: int = 12,
    seed: int | None = None,
    same: Sequence[str] | str = (),
    same_file: Sequence[File] | File = (),
    tolerance: float = 0,
    save: File | None = None,
    junit: File | None = None,
    report: File | None = None,
    trace: File | None = None,
    module: bool = False,
    fork: bool = True,
    keras_fixes: bool = True,
    serve: Sequence[str] | str = (),
    sidecar: Sequence[str] | str = (),
    data_service: int = 0,
    gpus: int | None = None,
    env: Mapping[str, Any] | None = None,
    max_restarts: int = 0,
    restart: str = "group",
    grace: float | str = GRACE_SECONDS,
    timeout: float | str | None = None,
    network: str | None = None,
    log_dir: File | None = None,
    on_progress: Callable[[DrillResult, DrillRun | None], None] = lambda *_: None,
    history: History | None = None,
) -> DrillResult:
    """Prove that a script recovers from faults with the result of a clean run. The result is true if it does.

    `{scratch}` in `args` and `env` is a new folder for each run. `same` has regular expressions, for which each task's
    last matching line must be the clean run's, and `same_file` paths. With neither, it is each task's last line of
    stdout. A run that takes longer than `timeout` hangs; by default that follows from the clean run's time. The first
    run that fails is saved as a scenario in `save`. The other options are those of `launch`. `on_progress` is called
    after the clean runs, and then with each run.
    """
    if callable(program):
        raise ConfigError("a drill takes a script, a module or a command, since it must be able to save a scenario")
    with within("runs"):
        if not 1 <= (runs := convert(runs, int)) <= MAX_RUNS:
            raise ConfigError(f"a drill has from 1 to {MAX_RUNS:,} runs; got {runs}")
    config = (jobs if isinstance(jobs, ClusterConfig) else ClusterConfig.from_options(jobs=jobs)).with_options(
        network=network
    )
    if config.hosts or config.slurm:
        raise ConfigError("a drill runs on this machine, where it can see the program's files; leave the hosts out")
    config = config.for_tracing() if trace else config
    kind = "module" if module else "script" if fork else "command"
    launch: Plain = {kind: program and os.fspath(program), "args": list(map(str, args))}
    launch |= {"env": convert(env or {}, dict[str, str]), "serve": convert(serve, list[str])}
    launch |= {"sidecar": convert(sidecar, list[str]), "data_service": data_service, "max_restarts": max_restarts}
    launch = {key: value for key, value in launch.items() if value} | {"grace": float(Duration.parse(grace))}
    launch |= {} if restart == "group" else {"restart": restart}
    launch |= ({} if keras_fixes else {"keras_fixes": False}) | ({} if gpus is None else {"gpus": gpus})
    keeps = [{"pattern": pattern} for pattern in convert(same, list[str])]
    keeps += [{"file": _in_scratch(path, launch)} for path in convert(same_file, list[str])]
    history, limit = history or History(), None if timeout is None else float(Duration.parse(timeout))
    trials = Trials(config, launch, keeps or [{}], tolerance, limit, history)
    trials.log_dir = None if log_dir is None else os.fspath(log_dir)
    check_writable(save, junit, report, trace, inputs=[program] if program else [])
    result, began = DrillResult(int.from_bytes(os.urandom(3)) if seed is None else convert(seed, int)), time.monotonic()
    with keep_warm(load=False), contextlib.ExitStack() as reports:
        reports.callback(Recording(history, report, trace).finish)
        if junit:
            reports.callback(write_file, junit, lambda: to_junit(history.events))
        if course := _run_cleanly(trials, result):
            on_progress(result, None)
            planner = Planner(course, result.seed, config.network is Network.PROXIED)
            if failed := _run_under_faults(trials, planner, runs, result, history, on_progress):
                strikes, result.shrunk = _shrink(trials, *failed, history)
                if save:
                    comment = f"Found by a drill with seed {result.seed}.\n{str(result.shrunk).splitlines()[0]}"
                    write_file(save, lambda: trials.to_yaml(strikes, comment, os.path.dirname(save)))
                    result.saved = os.fspath(save)
    result.seconds = time.monotonic() - began
    return result


def _in_scratch(path: str, launch: Plain) -> str:
    """A bare name means the run's own folder, if the program is given one."""
    is_bare = not (os.path.isabs(path) or _SCRATCH in path or path.startswith("./"))
    return f"{_SCRATCH}/{path}" if is_bare and _SCRATCH in str(launch) else path


def _run_cleanly(trials: Trials, result: DrillResult) -> Course | None:
    course, error = trials.clean("clean run 1")
    if isinstance(error, MismatchError):
        raise ConfigError(f"there is nothing to compare: the clean run left no {error.wanted.removeprefix('a ')}")
    result.compared = trials.compared
    if not error:
        again, error = trials.clean("clean run 2")
        course.keep_what_recurs(again)
    if isinstance(error, MismatchError):
        result.problem = (
            "Two clean runs, with no fault, differ from each other, so a recovery cannot be told from a mistake: "
            f"{describe_mismatch(error, ' first', 'second')}\n"
            "Seed the program, or compare less with --same, or allow for it with --tolerance."
        )
    elif error:
        result.problem = f"The program fails with no fault at all. {error}"
    return None if error else course


def _run_under_faults(
    trials: Trials,
    planner: Planner,
    runs: int,
    result: DrillResult,
    history: History,
    on_progress: Callable[[DrillResult, DrillRun], None],
) -> tuple[list[Strike], DrillRun] | None:
    """Returns the first failure. A run whose fault does not land gives way to the next."""
    failed = None
    for strikes in planner.runs():
        if len(result.runs) == runs:
            break
        if len(result.missed) > runs + 10:
            result.problem = f"Only {len(result.runs)} of {runs} runs count, since the other faults did not land."
            break
        first_event = len(history.events)
        run = trials.strike(f"run {len(result.runs) + 1}: {'; then '.join(map(str, strikes))}", strikes)
        if run.verdict is Verdict.MISSED:
            del history.events[first_event:]
        (result.missed if run.verdict is Verdict.MISSED else result.runs).append(run)
        if not (failed or run.ok or run.verdict is Verdict.MISSED):
            failed = strikes, run
        on_progress(result, run)
    return failed


def _shrink(trials: Trials, strikes: list[Strike], run: DrillRun, history: History) -> tuple[list[Strike], DrillRun]:
    """A later fault waits for the attempt that an earlier one began, so faults are dropped from the end."""
    first_event = len(history.events)
    for fewer in itertools.accumulate([strike] for strike in strikes[:-1]):
        if (shorter := trials.strike("shrinking", fewer)).verdict is run.verdict:
            strikes, run = fewer, shorter
            break
    del history.events[first_event:]
    return strikes, run
