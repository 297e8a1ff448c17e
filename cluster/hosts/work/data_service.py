"""The dispatcher and the workers of a tf.data service."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, ClassVar

from cluster.hosts.work.kind import SCRATCH_FOLDER, Preload
from cluster.hosts.work.slurm_signals import outlast_slurms_signals

# TensorFlow's defaults, 30 s and 10 min, would leave readers waiting that long for a worker that has gone.
_HEARTBEAT_MS, _WORKER_TIMEOUT_MS = 1000, 10_000


@dataclass(frozen=True)
class DataServer:
    """A dispatcher if it has a `journal`, from which it carries on after a restart. Otherwise a worker."""

    is_program: ClassVar[bool] = True
    needs_scratch_folder: ClassVar[bool] = True
    may_need_setuid: ClassVar[bool] = False

    environment: Mapping[str, str]
    journal: str | None = None
    preload: Preload = "tensorflow"

    def run(self, control: Connection) -> None:
        outlast_slurms_signals()
        task, tf_config = os.environ["TFCLUSTER_TASK"], json.loads(os.environ["TF_CONFIG"])
        job, _, index = task.partition(":")
        # Behind a proxy, it listens on another port than the one that others call.
        port = int(tf_config["cluster"][job][tf_config["task"]["index"]].rpartition(":")[2])
        addresses = json.loads(os.environ["TFCLUSTER_CLUSTER"])[job]
        address = addresses[int(index) if isinstance(addresses, list) else index]
        server = self._start(port, address)
        print(f"tfcluster: serving {task} at {address}, pid {os.getpid()}", file=sys.stderr, flush=True)
        server.join()

    def _start(self, port: int, address: str) -> Any:
        service = __import__("tensorflow").data.experimental.service
        if self.journal:
            folder = os.path.join(os.environ[SCRATCH_FOLDER], self.journal)
            return service.DispatchServer(
                service.DispatcherConfig(
                    port, "grpc", work_dir=folder, fault_tolerant_mode=True, worker_timeout_ms=_WORKER_TIMEOUT_MS
                )
            )
        dispatcher = os.environ["TFCLUSTER_DATA_SERVICE"].removeprefix("grpc://")
        return service.WorkerServer(
            service.WorkerConfig(dispatcher, address, port, "grpc", heartbeat_interval_ms=_HEARTBEAT_MS)
        )
