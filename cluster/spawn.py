"""Starts tfcluster's own helper processes."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping

# How a scheduler warns a job. Slurm sends them to every process, and helpers must stay while programs save.
WARNINGS: tuple[int, ...] = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_CLOSE_ON_EXEC = 1
# The package is found where the owner found it, and its folder does not stay on the path of users' programs.
_BOOTSTRAP = (
    "import _signal, sys; "
    + "".join(f"_signal.signal({number:d}, _signal.SIG_IGN); " for number in WARNINGS)
    + "sys.path.insert(0, sys.argv[1]); import cluster; del sys.path[0]; "
    "from {module} import main; main(*map(int, sys.argv[2:]))"
)


def allocator_settings(env: Mapping[str, str]) -> dict[str, str]:
    """For the processes that we start. Page faults dominate a server's start, its transfers and a training step."""
    ours = {
        "hugetlb": 1,
        "arena_max": max(1, len(os.sched_getaffinity(0)) // 2),
        # Freed buffers are used again. With higher limits, holes in the heap raised the peak by a quarter.
        "mmap_threshold": 32 * 2**20,
        "trim_threshold": 128 * 2**20,
    }
    # The user's own win: tunables by coming last, and variables such as MALLOC_ARENA_MAX by having no rival.
    taken = {name.removeprefix("MALLOC_").rstrip("_").lower() for name in env if name.startswith("MALLOC_")}
    tunables = [f"glibc.malloc.{name}={value}" for name, value in ours.items() if name not in taken]
    return {"GLIBC_TUNABLES": ":".join(filter(None, [*tunables, env.get("GLIBC_TUNABLES")]))}


def memory_file(name: str) -> int:
    """The descriptor of a file that is on no disk. Not by `os.memfd_create`, which conda's Pythons lack."""
    import ctypes

    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


class StderrFile:
    """Takes a child's stderr, so that it neither reaches the user's nor blocks on a full pipe."""

    def __init__(self) -> None:
        self.file = open(memory_file("stderr"), "rb")  # noqa: SIM115

    def take(self, lines: int = 1) -> str:
        """The last lines, as one. The file is closed."""
        with self.file:
            self.file.seek(0)
            return " ".join(self.file.read().decode(errors="replace").strip().splitlines()[-lines:])


def helper_command(module: str, standard_library_only: bool = False) -> list[str]:
    """Runs `module.main` with the numbers that are added to it. Without site packages it starts sooner."""
    root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    flags = ["-I", "-S"] if standard_library_only else ["-P"]
    return [sys.executable, *flags, "-c", _BOOTSTRAP.format(module=module), root]


class Helper:
    """Runs `command` with its channel's descriptor and this pid, in a session where Ctrl-C does not reach."""

    def __init__(
        self,
        command: list[str],
        channel: socket.socket,
        env: Mapping[str, str] | None = None,
        folder: str | None = None,
    ) -> None:
        self._stderr = StderrFile()
        with channel:
            self.process = subprocess.Popen(
                [*command, str(channel.fileno()), str(os.getpid())],
                env=env,
                cwd=folder,
                pass_fds=[channel.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr.file,
                start_new_session=True,
            )

    def reap(self) -> str:
        """Wait for the process to end, and return the last line that it wrote to stderr."""
        self.process.wait()
        return self._stderr.take()
