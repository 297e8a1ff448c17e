"""What to launch, where, and what to do when it fails."""

from __future__ import annotations

import dataclasses
import enum
import io
import linecache
import marshal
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

from cluster.control.programs.output import Output
from cluster.errors import ConfigError, unknown, within
from cluster.hosts.work.kind import Preload
from cluster.hosts.work.program import Program
from cluster.topology.config import ClusterConfig, check_environment
from cluster.topology.fields import Duration, convert

# A script that sets one of these before its own import would find TensorFlow loaded already, and be ignored.
_SETS_IMPORT_TIME_VARIABLE = re.compile(
    rb"""["'](TF_CPP_\w+|TF_ENABLE_ONEDNN_OPTS|TF_USE_LEGACY_KERAS|KERAS_\w+|(OPENBLAS|OMP|MKL)_NUM_THREADS)["']"""
)


class Restart(enum.StrEnum):
    GROUP = "group"
    TASK = "task"


@dataclass(frozen=True)
class LaunchPlan:
    program: Program
    serve: tuple[str, ...]
    max_restarts: int
    restart: Restart
    timeout: float | None
    output: Output | None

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
        serve: Sequence[str] | str,
        env: Mapping[str, Any] | None,
        max_restarts: int,
        restart: str,
        timeout: object,
        output: Output | None,
    ) -> LaunchPlan:
        if config.in_process:
            raise ConfigError("programs need processes of their own, and this cluster is in-process")
        served = tuple(convert(serve, list[str]))
        for job in served:
            if job not in config.jobs:
                raise ConfigError(unknown("job", job, config.jobs), "serve")
        if config.jobs.keys() <= set(served):
            raise ConfigError("every job is served, so no task is left to run the program", "serve")
        if convert(max_restarts, int) < 0:
            raise ConfigError(f"max_restarts is at least 0; got {max_restarts}", "max_restarts")
        if callable(program):
            work = _pickle(program, args, kwargs or {})
        else:
            with within("module" if module else "script"):
                argv = (os.fspath(program), *map(str, args))
                work = _locate(argv, module, fork, is_local=not (config.hosts or config.slurm))
        return cls(
            dataclasses.replace(work, environment=check_environment(convert(env or {}, dict[str, str]))),
            served,
            int(max_restarts),
            convert(restart, Restart),
            None if timeout is None else Duration.parse(timeout),
            output,
        )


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


def _locate(argv: tuple[str, ...], module: bool, fork: bool, is_local: bool) -> Program:
    if any("\0" in word for word in argv):
        raise ConfigError("a program's name and arguments cannot hold a NUL character")
    if module:
        return Program("module", "tensorflow" if fork else "nothing", argv, import_path=(os.getcwd(),))
    if not fork and not argv[0].endswith(".py"):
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
