"""The `tfcluster` command: finds the subcommand, and turns errors into exit statuses."""

import contextlib
import functools
import gc
import importlib
import logging
import os
import signal
import sys
import threading
from typing import Any, NoReturn

import click

import cluster
from cluster.errors import ClusterError, ConfigError, StartError, unknown
from cluster.installation import require_linux
from cluster.report.summary import printable

FAILED, BAD_INPUT, COULD_NOT_START = 1, 2, 3
# As a shell reports a command that a signal ended.
_SIGNALLED = 128
_REPEAT_SECONDS = 0.05
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
# Each module loads only when one of its commands is used.
_SECTIONS = {
    "Scenarios": {"run": "scenarios", "check": "scenarios", "chaos": "scenarios", "schema": "scenarios"},
    "Programs": {"launch": "programs", "drill": "drill", "exec": "programs"},
    "Clusters": {"up": "up", "ls": "running", "down": "running"},
    "Looking inside": {"ps": "watching", "top": "watching", "stack": "watching", "logs": "running"},
    # Any other name is looked for among the verbs, which come from the steps.
    "Membership and faults": {},
    "Definitions": {"spec": "definitions", "manifest": "definitions"},
    "This machine": {"doctor": "doctor", "completion": "doctor"},
}
_USUAL_WORDS = {"start": "up", "stop": "down", "status": "ps", "list": "ls"}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"tfcluster {record.relativeCreated / 1000:7.3f} s  {printable(super().format(record))}"


def _show_log(_context: click.Context, _option: click.Parameter, count: int) -> None:
    if count:
        (handler := logging.StreamHandler()).setFormatter(_Formatter())
        logger = logging.getLogger("cluster")
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO if count == 1 else logging.DEBUG)


_verbose = click.option(
    "-v",
    "--verbose",
    count=True,
    expose_value=False,
    callback=_show_log,
    help="Say on stderr what tfcluster is doing. With -vv, each call too.",
)


@functools.cache
def _commands_in(module: str) -> dict[str, click.Command]:
    commands = importlib.import_module(f"cluster.commands.{module}").COMMANDS
    return {command.name: _verbose(command) for command in commands}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_MODULES, *_commands_in("verbs")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("_", "-")
        command = _commands_in(_MODULES.get(name, "verbs")).get(name)
        if command or ctx.resilient_parsing or name.startswith("-"):
            return command
        choices = [_USUAL_WORDS[name]] if name in _USUAL_WORDS else self.list_commands(ctx)
        raise ConfigError(unknown("command", cmd_name, choices))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            return _SIGNALLED + signal.SIGPIPE

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names or _commands_in("verbs")))
            with formatter.section(title):
                formatter.write_dl([(str(command.name), command.get_short_help_str(100)) for command in commands])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(cluster.__version__, prog_name="tfcluster")
@_verbose
def tfcluster() -> None:
    """Start real TensorFlow clusters, run work on them, and break them on purpose."""


class _Interrupted(KeyboardInterrupt):
    signal_number = int(signal.SIGINT)
    is_under_way = False


def _interrupt(number: int, _frame: object) -> None:
    """Only Ctrl-C means more the second time. Wrappers and schedulers often send their signal twice."""
    if number == signal.SIGINT or not _Interrupted.is_under_way:
        _Interrupted.signal_number, _Interrupted.is_under_way = number, True
        raise _Interrupted


def _repeat_lost_interrupt(lost: Any) -> None:
    """Python drops an exception that is raised in a finalizer, as a tensor's."""
    if isinstance(lost.exc_value, _Interrupted):
        _Interrupted.is_under_way = False
        threading.Timer(_REPEAT_SECONDS, os.kill, (os.getpid(), _Interrupted.signal_number)).start()
    else:
        sys.__unraisablehook__(lost)


def complain(error: ClusterError) -> int:
    """Print the error, and return its exit status."""
    with contextlib.suppress(OSError):
        click.echo(f"{click.style('error:', fg='red')} {printable(str(error))}", err=True)
    return BAD_INPUT if isinstance(error, ConfigError) else COULD_NOT_START if isinstance(error, StartError) else FAILED


def _run() -> int:
    try:
        require_linux()
        if not sys.stdout:
            raise ClusterError("cannot write the output: stdout is closed")
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _interrupt)
        sys.unraisablehook = _repeat_lost_interrupt
        return tfcluster.main(prog_name="tfcluster", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except ClusterError as error:
        return complain(error)
    except OSError as error:
        return complain(ClusterError(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)))
    except click.Abort, KeyboardInterrupt:
        return _SIGNALLED + _Interrupted.signal_number


def main() -> NoReturn:
    # This process does no linear algebra, and NumPy's threads would spin while TensorFlow loads.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    # Most of a short command is imports, which make no garbage.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status = _run()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            status = status or FAILED
    # All is stopped by now, and tearing down the interpreter and TensorFlow would only take time.
    os._exit(status)
