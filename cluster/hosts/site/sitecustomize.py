"""Guards the port that TensorFlow picks for a client's own server, as `connect_to_cluster` has it do.

Python imports this file at start from the PYTHONPATH that tfcluster gives a program. That may be any Python, with a
`cluster` of its own, so the file imports nothing of ours.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

GUARD_COMMAND = "TFCLUSTER_GUARD"
_kept_for_life: list[object] = []


def after_tensorflow_loads(callback: Callable[[], None]) -> None:
    if "tensorflow" in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportHook(callback))


class _ImportHook:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "tensorflow":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_tell(module: Any) -> None:
                load(module)
                self._callback()

            spec.loader.exec_module = load_and_tell
        return spec


def guard_picked_ports() -> None:
    if GUARD_COMMAND in os.environ and (bindings := sys.modules.get("tensorflow.python.pywrap_tfe")):
        command = os.environ[GUARD_COMMAND]
        vars(bindings)["TF_PickUnusedPortOrDie"] = lambda: _pick_guarded_port(command)


def _pick_guarded_port(command: str) -> int:
    import json
    import socket
    import subprocess

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        guard = subprocess.Popen(
            [*json.loads(command), str(theirs.fileno()), str(os.getpid())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    # The keeper comes with the answer and stays open here: without it, the server would be open to everyone.
    answer, keeper, _, _ = socket.recv_fds(ours, 1024, 1)
    if not keeper:
        raise RuntimeError(f"tfcluster: {answer.decode() or 'the guard did not start'}")
    _kept_for_life.append((ours, guard))
    return int(answer)


def _step_aside() -> None:
    """For the sitecustomize that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    _kept_for_life.append(this)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    after_tensorflow_loads(guard_picked_ports)
    _step_aside()
