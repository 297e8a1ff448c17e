"""What a freshly forked task does: take on its environment, then serve or run its program."""

import contextlib
import ctypes
import os
import signal
import sys
from multiprocessing.connection import Connection

from cluster.hosts.host import Program, Server
from cluster.native.library import NativeError
from cluster.native.server import start_server
from cluster.network.guard.handover import offer_accepts

_TRIM_SECONDS = 3.0


def run(control_descriptor: int, stdout: int, stderr: int, keeper: int | None = None, guard: int | None = None) -> None:
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    os.set_inheritable(control_descriptor, False)
    if keeper is not None:
        # It stays open for life, even across exec: without its keeper, the server would be open to everyone.
        os.set_inheritable(keeper, True)
    if guard is not None:
        offer_accepts(guard)
    control = Connection(control_descriptor)
    work, env, directory = control.recv()
    os.environ.clear()
    os.environ.update(env)
    with contextlib.suppress(OSError):
        os.chdir(directory)
    if isinstance(work, Program):
        from cluster.hosts.fork import program_process

        program_process.run(work, control)
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        _serve(work, control) if isinstance(work, Server) else _test_graph_pass(control)
    finally:
        sys.stderr.flush()
        os._exit(1)


def _serve(server: Server, control: Connection) -> None:
    try:
        request_pool = start_server(server.server_def)
    except NativeError as error:
        control.send(str(error))
        return
    try:
        os.write(2, f"tfcluster: serving {server.title}, pid {os.getpid()}\n".encode())
    except OSError as error:
        control.send(f"its log cannot be written: {error.strerror}")
        return
    control.send(None)
    trim = ctypes.CDLL(None).malloc_trim
    while True:
        if not control.poll(_TRIM_SECONDS):
            # Freed tensors in the middle of the heap would otherwise stay with this process.
            trim(0)
            if request_pool:
                request_pool.shrink()
            continue
        life, faults = control.recv()
        from cluster.native.function_faults import arm

        arm(life, faults)
        control.send(None)


def _test_graph_pass(control: Connection) -> None:
    from cluster.native.function_faults import self_test

    try:
        self_test()
        control.send(None)
    except Exception as error:
        control.send(str(error))
