"""What to launch, where, and what to do when it fails."""

import dataclasses
import enum
import io
import linecache
import marshal
import math
import os
import pickle
import re
import shutil
import sys
import types
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from cluster.control.programs.output import Output, Screen
from cluster.errors import ConfigError, within
from cluster.hosts.shell import Shell
from cluster.hosts.site.sitecustomize import DEBUGGER, KERAS_FIXES
from cluster.hosts.work.data_service import DataServer
from cluster.hosts.work.kind import Preload, Work
from cluster.hosts.work.program import Program
from cluster.topology.config import ClusterConfig
from cluster.topology.definitions import SERVER_SCRIPT
from cluster.topology.fields import Duration, convert
from cluster.topology.job import MAX_GPUS, MAX_TASKS, Job, check_environment
from cluster.topology.names import TaskName
from cluster.topology.roles import DISPATCHER, Roles

# A script that sets one of these before its own import would find TensorFlow loaded already, and be ignored.
_SETS_IMPORT_TIME_VARIABLE = re.compile(
    rb"""["'](TF_CPP_\w+|TF_ENABLE_ONEDNN_OPTS|TF_USE_LEGACY_KERAS|KERAS_\w+|(OPENBLAS|OMP|MKL)_NUM_THREADS)["']"""
)


class Restart(enum.StrEnum):
    GROUP = "group"
    TASK = "task"


@dataclass(frozen=True)
class LaunchPlan:
    """`programs` has those that jobs name, and `default` runs on any other job that is not served.

    There is a `shell` if another process than the cluster's owner launches.
    """

    roles: Roles
    programs: Mapping[str, Program]
    default: Program | None
    env: Mapping[str, str]
    max_restarts: int
    restart: Restart
    grace: float
    stall: float
    timeout: float | None
    output: Output | None
    shell: Shell | None = None

    @classmethod
    def make(
        cls,
        config: ClusterConfig,
        program: Any,
        args: Sequence[Any],
        *,
        kwargs: Mapping[str, Any] | None,
        module: bool,
        fork: bool,
        keras_fixes: bool,
        serve: Sequence[str] | str,
        sidecar: Sequence[str] | str,
        data_service: int,
        gpus: int | None,
        env: Mapping[str, Any] | None,
        max_restarts: int,
        restart: str,
        grace: object,
        stall: object,
        timeout: object,
        output: Output | None,
    ) -> LaunchPlan:
        if config.in_process:
            raise ConfigError("programs need processes of their own, and this cluster is in-process")
        roles = Roles.of(
            config,
            convert(serve, list[str]),
            convert(sidecar, list[str]),
            _count("data_service", data_service, MAX_TASKS - len(config.addresses) - 1),
            None if gpus is None else _count("gpus", gpus, MAX_GPUS),
        )
        if not any(map(roles.does_work, config.jobs)):
            raise ConfigError("every job is served or a side-car, so no task is left to run the program", "serve")
        variables = check_environment(convert(env or {}, dict[str, str]))
        if not keras_fixes:
            variables = {**variables, KERAS_FIXES: "0"}
        if isinstance(output, Screen):
            variables = {**variables, DEBUGGER: "1"}
        is_local = not (config.hosts or config.slurm)
        default = None
        if callable(program):
            default = _pickle(program, args, kwargs or {})
        elif program is not None:
            with within("module" if module else "script"):
                kind = "module" if module else "script" if fork or os.fspath(program).endswith(".py") else "command"
                default = _locate(kind, (os.fspath(program), *map(str, args)), fork, is_local)
        elif args or kwargs:
            raise ConfigError("there are arguments, but no script to take them", "args")
        jobs = {name: job for name, job in config.jobs.items() if roles.runs_program(name)}
        if default and all(job.has_program for job in jobs.values()):
            raise ConfigError("every job names its own program, so the one given here would not run")
        programs = {name: _of_job(name, job, default, config.folder, fork, is_local) for name, job in jobs.items()}
        return cls(
            roles,
            {name: dataclasses.replace(work, environment=variables) for name, work in programs.items()},
            default and dataclasses.replace(default, environment=variables),
            variables,
            _count("max_restarts", max_restarts),
            convert(restart, Restart),
            Duration.parse(grace),
            Duration.parse(stall),
            None if timeout is None else Duration.parse(timeout),
            output,
        )

    def work_for(self, task: TaskName, is_renumbered: bool, journal: str) -> Work | None:
        """None for a plain server. That knows itself by its own index, so it does not do for one that has moved up."""
        if self.roles.is_data_service(task.job):
            return DataServer(self.env, journal if task.job == DISPATCHER.job else None)
        if task.job in self.roles.served:
            server = Program("script", "tensorflow", ("server.py",), SERVER_SCRIPT.encode(), environment=self.env)
            return server if is_renumbered else None
        if not (program := self.programs.get(task.job, self.default)):
            raise ConfigError(f"the program that is running names nothing for a job {task.job!r} to run")
        return program


def _count(name: str, value: object, limit: float = math.inf) -> int:
    with within(name):
        if not 0 <= (count := convert(value, int)) <= limit:
            raise ConfigError(f"{name} is at {'least 0' if count < 0 else f'most {limit}'}; got {count}")
    return count


def _of_job(name: str, job: Job, default: Program | None, folder: str, fork: bool, is_local: bool) -> Program:
    try:
        if job.script:
            return _locate("script", (os.path.join(folder, job.script), *job.args), fork, is_local)
        if job.module:
            found = _locate("module", (job.module, *job.args), fork, is_local)
            return dataclasses.replace(found, import_path=(os.path.abspath(folder), *found.import_path))
        if job.command:
            return _locate("command", (*job.command, *job.args), fork, is_local)
    except ConfigError as error:
        raise ConfigError(f"the job {name!r}: {error}") from None
    if not default:
        raise ConfigError(f"the job {name!r} has nothing to run: give a script, or serve the job")
    return dataclasses.replace(default, argv=(*default.argv, *job.args))


def _pickle(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
    sources: dict[str, list[str]] = {}

    def keep_code_whole(code: types.CodeType) -> tuple[object, ...]:
        """cloudpickle drops the file's name, and a notebook's cells are in no file. A traceback needs both."""
        sources[code.co_filename] = linecache.getlines(code.co_filename)
        return marshal.loads, (marshal.dumps(code),)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        dispatch_table = ChainMap({types.CodeType: keep_code_whole}, cloudpickle.Pickler.dispatch_table)

    try:
        Pickler(call := io.BytesIO()).dump((function, tuple(args), dict(kwargs)))
    except Exception as error:
        raise ConfigError(f"the function, or something that it uses, cannot be sent to a task: {error}") from error
    content = pickle.dumps((call.getvalue(), sources))
    return Program("function", "tensorflow", tuple(sys.argv[:1]), content, tuple(map(os.path.abspath, sys.path)))


def _locate(kind: str, argv: tuple[str, ...], fork: bool, is_local: bool) -> Program:
    if any("\0" in word for word in argv):
        raise ConfigError("a program's name and arguments cannot hold a NUL character")
    if kind == "module":
        return Program("module", "tensorflow" if fork else "nothing", argv, import_path=(os.getcwd(),))
    if kind == "command":
        if is_local and not shutil.which(argv[0]):
            raise ConfigError(f"{argv[0]}: no such command")
        return Program("command", "nothing", argv)
    try:
        source = Path(argv[0]).read_bytes()
    except OSError as error:
        hint = "; to run a command, add --no-fork" if shutil.which(argv[0]) else ""
        raise ConfigError(f"cannot read the script {argv[0]}: {error.strerror}{hint}") from None
    preload: Preload = "tensorflow" if fork and not _SETS_IMPORT_TIME_VARIABLE.search(source) else "nothing"
    return Program("script", preload, argv, source, (os.path.dirname(os.path.realpath(argv[0])),))
