"""What tfcluster adds to Python and TensorFlow inside a user's program.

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
GPUS = "TFCLUSTER_GPUS"
KERAS_FIXES = "TFCLUSTER_KERAS_FIXES"
# A process shows each of these as the name of an open file. So its host sees it whatever wrappers lie between the two,
# and like a signal handler it lasts through fork and ends at exec.
SERVES, THREAD_SERVES, SWALLOWS_SIGTERM = "tfcluster-serves", "tfcluster-thread-serves", "tfcluster-swallows-sigterm"
STACKS, DEBUGS = "tfcluster-stacks", "tfcluster-debugs"
# SIGURG, which does nothing to a process that has no handler for it.
STACK_SIGNAL = 23
# Set if the launcher has a terminal or pipes for pdb. A line of stdout with this prefix is a word to it.
DEBUGGER, DEBUGGER_SAYS = "TFCLUSTER_DEBUGGER", "tfcluster: debugger "
_kept_for_life: list[object] = []


def after_import(module: str, callback: Callable[[], None]) -> None:
    if module in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportHook(module, callback))


class _ImportHook:
    def __init__(self, module: str, callback: Callable[[], None]) -> None:
        self._module = module
        self._callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._module:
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


def _new_mark(name: str) -> int:
    """Not by `os.memfd_create`, which conda's Pythons lack. The flag closes it at exec."""
    import ctypes

    return int(ctypes.CDLL(None).memfd_create(name.encode(), 1))


def adapt_python() -> None:
    if "TFCLUSTER_TASK" in os.environ:
        import faulthandler

        with open(_new_mark(STACKS)) as stacks:
            # To append, since the host empties it.
            descriptor = os.open(f"/proc/self/fd/{stacks.fileno()}", os.O_WRONLY | os.O_APPEND)
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=False)
        sys.breakpointhook = _breakpoint
    after_import("tensorflow", adapt_tensorflow)


def _breakpoint(*arguments: Any, **keywords: Any) -> None:
    if os.environ.get("PYTHONBREAKPOINT"):
        sys.__breakpointhook__(*arguments, **keywords)
    elif DEBUGGER in os.environ:
        _load("_tfcluster_debugger", "debugger.py").stop_at(
            sys._getframe(1), lambda token: _new_mark(f"{DEBUGS}-{token}"), DEBUGGER_SAYS
        )
    else:
        print("tfcluster: breakpoint() is skipped, since this launch has no terminal", file=sys.stderr)


def _load(name: str, path: str) -> Any:
    import importlib.util

    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, os.path.normpath(os.path.join(__file__, "..", path)))
        spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
    return sys.modules[name]


def adapt_tensorflow() -> None:
    if not (bindings := sys.modules.get("tensorflow.python.pywrap_tfe")):
        return
    if command := os.environ.get(GUARD_COMMAND):
        # As `connect_to_cluster` does for its own server.
        vars(bindings)["TF_PickUnusedPortOrDie"] = lambda: _pick_guarded_port(command)
    if "TFCLUSTER_TASK" in os.environ:
        tensorflow = sys.modules["tensorflow"]
        data_service = tensorflow.data.experimental.service
        for server in (tensorflow.distribute.Server, data_service.DispatchServer, data_service.WorkerServer):
            _wrap(server, "join", _show_serving)
        _wrap(bindings, "TFE_EnableCollectiveOps", _keep_sigterm_handler)
        _wrap(bindings, "TF_ListPhysicalDevices", _insist_on_gpus)
        _wrap(sys.modules["tensorflow.python.distribute.mirrored_run"]._MirroredReplicaThread, "is_alive", _is_working)
    if os.environ.get(KERAS_FIXES) != "0":
        for strategy in ("MultiWorkerMirroredStrategy", "ParameterServerStrategy"):
            _wrap(getattr(sys.modules["tensorflow"].distribute, strategy), "__init__", _fix_keras_too)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))


def _show_serving(join: Callable[[object], None], server: object) -> None:
    import signal
    import threading

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and "SLURM_JOB_ID" in os.environ:
        # Slurm signals every process, and the chief needs its servers while it saves.
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda *_: None)
    if is_main:
        with open(_new_mark(SERVES)):
            return join(server)
    threading.Thread(target=_show_thread_serving, args=(threading.current_thread(),), daemon=True).start()
    join(server)


def _show_thread_serving(joiner: Any) -> None:
    """Only while the main thread has ended or waits for a thread. If it sleeps or reads, it may have work left."""
    import threading
    import time

    def main_waits() -> bool:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        waits = ("join", "_shutdown", "_wait_for_tstate_lock")
        return not frame or (frame.f_code.co_filename == threading.__file__ and frame.f_code.co_name in waits)

    while joiner.is_alive():
        time.sleep(0.2)
        if main_waits():
            with open(_new_mark(THREAD_SERVES)):
                while joiner.is_alive() and main_waits():
                    time.sleep(0.2)


def _keep_sigterm_handler(enable: Callable[..., None], *arguments: object) -> None:
    """MultiWorkerMirroredStrategy puts a handler that does nothing in place of the program's."""
    import ctypes
    import signal

    sigaction, before = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(256)
    sigaction(signal.SIGTERM, None, before)
    mark = open(_new_mark(SWALLOWS_SIGTERM))  # noqa: SIM115

    def set_handler(original: Callable[..., Any], number: int, handler: object) -> Any:
        previous = original(number, handler)
        if number == signal.SIGTERM:
            mark.close()
        return previous

    try:
        enable(*arguments)
    finally:
        # The handler's address comes first, and is 0 if there is none.
        if ctypes.c_void_p.from_buffer(before).value:
            sigaction(signal.SIGTERM, before, None)
            mark.close()
        else:
            _wrap(sys.modules["_signal"], "signal", set_handler)


def _is_working(is_alive: Callable[[Any], bool], replica: Any) -> bool:
    """`strategy.run` sleeps for a second if a replica's thread is done but has yet to exit, which is a race."""
    return not replica.done and is_alive(replica)


def _insist_on_gpus(list_devices: Callable[[], list[bytes]]) -> list[bytes]:
    devices, given = list_devices(), os.environ.get(GPUS)
    # A program may hide its GPUs on purpose.
    if given and given == os.environ.get("CUDA_VISIBLE_DEVICES") and not any(b":GPU:" in name for name in devices):
        raise RuntimeError(
            f"this task was given the GPU {given}, but TensorFlow finds none, and would run on the CPU. "
            "Check the driver, and install tensorflow[and-cuda]."
        )
    return devices


def _fix_keras_too(make: Callable[..., None], strategy: Any, *arguments: object, **keywords: object) -> None:
    make(strategy, *arguments, **keywords)
    if strategy.extended._num_workers > 1 or hasattr(strategy.extended, "_num_ps"):
        after_import("keras", lambda: _load("_tfcluster_keras", "../../keras/__init__.py").enable())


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
    adapt_python()
    _step_aside()
