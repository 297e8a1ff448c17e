"""What a freshly forked task does: take on its environment, then do its work."""

import contextlib
import os
from multiprocessing.connection import Connection

from cluster.network.guard.handover import offer_accepts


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
    work, env, directory, umask = control.recv()
    if umask is not None:
        os.umask(umask)
    os.environ.clear()
    os.environ.update(env)
    with contextlib.suppress(OSError):
        os.chdir(directory)
    work.run(control)
