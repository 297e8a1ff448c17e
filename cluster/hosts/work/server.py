"""A plain TensorFlow server, which runs what clients send."""

import ctypes
import os
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import ClassVar

from cluster.hosts.work.kind import Preload
from cluster.hosts.work.slurm_signals import outlast_slurms_signals
from cluster.native import function_table
from cluster.native.library import NativeError
from cluster.native.server import start_server

_TRIM_SECONDS = 3.0


class OwnWork:
    """Work of tfcluster's own, which needs only TensorFlow's library. It answers None, or what went wrong."""

    is_program: ClassVar[bool] = False
    needs_scratch_folder: ClassVar[bool] = False
    preload: Preload = "library"
    environment: Mapping[str, str] = {}
    may_need_setuid = False

    def run(self, control: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        outlast_slurms_signals()
        try:
            self._work(control)
        finally:
            sys.stderr.flush()
            os._exit(1)

    def _work(self, control: Connection) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Server(OwnWork):
    server_def: bytes = b""
    title: str = ""

    @function_table.reserving()
    def _work(self, control: Connection) -> None:
        try:
            request_pool = start_server(self.server_def)
        except NativeError as error:
            control.send(str(error))
            return
        try:
            os.write(2, f"tfcluster: serving {self.title}, pid {os.getpid()}\n".encode())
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
