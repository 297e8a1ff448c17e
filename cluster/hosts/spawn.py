"""Starts tfcluster's own helper processes."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping

import cluster

# The package is found where the owner found it, and its folder does not stay on the path of users' programs.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv[1]); import cluster; del sys.path[0]; "
    "from {module} import main; main(*map(int, sys.argv[2:]))"
)


class Helper:
    """Runs `module.main(channel descriptor, owner pid)` in a session of its own, where Ctrl-C does not reach."""

    def __init__(self, module: str, channel: socket.socket, env: Mapping[str, str]) -> None:
        root = os.path.dirname(os.path.dirname(os.path.abspath(cluster.__file__)))
        code = _BOOTSTRAP.format(module=module)
        self._stderr = open(os.memfd_create("stderr"), "rb")  # noqa: SIM115
        with channel:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, root, str(channel.fileno()), str(os.getpid())],
                env=env,
                pass_fds=[channel.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                start_new_session=True,
            )

    def reap(self) -> str:
        """Wait for the process to end, and return the last line that it wrote to stderr."""
        self.process.wait()
        with self._stderr:
            self._stderr.seek(0)
            return self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
