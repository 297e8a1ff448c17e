"""Keeps a server up while programs save, although Slurm's warnings go to every process."""

import os
import signal
import threading

from cluster.spawn import WARNINGS


def outlast_slurms_signals() -> None:
    """Before any thread starts. A `kill` still works, since that comes from the fork server."""
    if "SLURM_JOB_ID" in os.environ:
        signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)
        threading.Thread(target=_obey_only_the_parent, daemon=True).start()


def _obey_only_the_parent() -> None:
    while (received := signal.sigwaitinfo(WARNINGS)).si_pid != os.getppid():
        pass
    signal.pthread_sigmask(signal.SIG_UNBLOCK, WARNINGS)
    signal.raise_signal(received.si_signo)
