"""A user's program, which runs in its task as `python` itself would run it."""

import builtins
import faulthandler
import importlib.machinery
import io
import linecache
import os
import runpy
import signal
import sys
import time
import traceback
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, ClassVar, Literal

import cloudpickle

from cluster.hosts.site.sitecustomize import adapt_python
from cluster.hosts.work.kind import Preload

# With this variable, a program stops before its first line, until a tripwire lets it go.
HOLD = "TFCLUSTER_HOLD"
_JUST_EDITED_SECONDS = 2.0


@dataclass(frozen=True)
class Program:
    """For a script or a module, `argv[0]` is its path or name.

    `content` is a script's source or a pickled function, so that other hosts need no copy of either.
    """

    is_program: ClassVar[bool] = True
    needs_scratch_folder: ClassVar[bool] = False

    kind: Literal["script", "module", "command", "function"]
    preload: Preload
    argv: tuple[str, ...] = ()
    content: bytes = field(default=b"", repr=False)
    import_path: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def may_need_setuid(self) -> bool:
        # A command may be sudo or a container runtime.
        return self.kind == "command"

    def run(self, control: Connection) -> None:
        _run(self, control)


def _run(program: Program, control: Connection) -> None:
    """Returns or raises SystemExit, so that the interpreter joins threads and runs exit handlers as usual."""
    if os.environ.pop(HOLD, None) and os.environ["TFCLUSTER_ATTEMPT"] == "0":
        os.kill(os.getpid(), signal.SIGSTOP)
    if program.kind == "command":
        _execute(program.argv)
    _start_afresh(program)
    pid = os.getpid()

    def tell(kind: str, value: object) -> None:
        """Before the exit, which can take long enough for a casualty's to be seen first."""
        if os.getpid() == pid:
            control.send((kind, value))

    try:
        tell("returned", _call(program))
    except SystemExit as request:
        if request.code in (None, 0):
            tell("returned", None)
        else:
            tell("failing", "" if isinstance(request.code, int) else f"SystemExit: {request.code}")
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        tell("failing", "".join(traceback.format_exception(error)))
        raise SystemExit(1) from None


def _call(program: Program) -> bytes | None:
    """A function's pickled result."""
    if program.kind == "function":
        call, sources = cloudpickle.loads(program.content)
        linecache.cache.update({name: (0, None, lines, name) for name, lines in sources.items()})
        function, arguments, keywords = cloudpickle.loads(call)
        return bytes(cloudpickle.dumps(function(*arguments, **keywords)))
    if program.kind == "module":
        runpy.run_module(program.argv[0], run_name="__main__", alter_sys=True)
    else:
        _run_script(program.argv[0], program.content)
    return None


def _execute(argv: Sequence[str]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(argv[0], list(argv))
    except OSError as error:
        print(f"{argv[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def _start_afresh(program: Program) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    _forget_the_fork_servers_surroundings()
    adapt_python()
    # The program may have a module of its own by that name.
    _OWN_MODULES.extend(sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "cluster")
    sys.argv = list(program.argv) or [""]
    sys.path[:0] = program.import_path
    sys.modules["__main__"] = types.ModuleType("__main__")


def _forget_the_fork_servers_surroundings() -> None:
    time.tzset()
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
    importlib.invalidate_caches()
    path_stats = importlib.machinery.SourceFileLoader.path_stats

    def unless_just_edited(loader: importlib.machinery.SourceFileLoader, path: str) -> Mapping[str, Any]:
        """A .pyc file knows its source's time only to the second, and a launch is quick enough to fall within one."""
        if abs(time.time() - (stats := path_stats(loader, path))["mtime"]) < _JUST_EDITED_SECONDS:
            raise OSError("its bytecode is neither read nor written")
        return stats

    importlib.machinery.SourceFileLoader.path_stats = unless_just_edited  # type: ignore[assignment,method-assign]


_OWN_MODULES: list[types.ModuleType] = []


def _run_script(path: str, source: bytes) -> None:
    main = vars(sys.modules["__main__"])
    path = os.path.abspath(path)
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    main.update(__file__=path, __cached__=None, __builtins__=builtins, __loader__=loader)
    exec(compile(source, path, "exec", dont_inherit=True), main)
