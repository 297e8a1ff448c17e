"""Tasks whose servers are threads of this process."""

import os
import signal
from collections.abc import Mapping

from cluster.errors import ConfigError, StartError
from cluster.faults.function_failure import FunctionFailure
from cluster.hosts.host import Loading, Notice, Notify, TaskSpec
from cluster.hosts.local import LocalHost
from cluster.hosts.work.server import Server
from cluster.native.library import NativeError
from cluster.native.server import start_server
from cluster.native.settings import configure_this_process


class InProcessHost(LocalHost):
    """A server cannot be stopped, so killing one cuts its sockets. Its threads and memory stay."""

    def __init__(self, notify: Notify) -> None:
        super().__init__(notify)
        self._ports: dict[int, int] = {}
        self._armed: set[int] = set()

    def prepare(self, loading: Loading) -> None:
        configure_this_process()

    def start(self, spec: TaskSpec) -> None:
        if not isinstance(spec.work, Server):
            raise ConfigError("programs need processes of their own, and this cluster is in-process")
        self._ports[spec.life] = spec.port
        try:
            start_server(spec.work.server_def)
        except NativeError as error:
            raise StartError(str(error)) from None
        self._notify(Notice(spec.life, "spawned", os.getpid()))

    def await_ready(self, life: int) -> None:
        self._await_guarded(self._ports[life])

    def signal(self, life: int, number: int) -> None:
        if number == signal.SIGCONT or (port := self._ports.pop(life, None)) is None:
            return
        self._keepers[port].cut_off_server()
        self._keepers[port].open(exposed=self._is_exposed)
        if life in self._armed:
            self.arm(life, {}, True)
        self._notify(Notice(life, "exited", -number))

    def memory(self, life: int) -> int | None:
        import psutil

        from cluster.hosts import processes

        return processes.memory([psutil.Process()]) if life in self._ports else None

    def arm(self, life: int, faults: Mapping[int, FunctionFailure], wait: bool) -> None:
        from cluster.native.function_faults import arm

        self._armed.add(life)
        arm(life, faults)

    def close(self) -> None:
        for life in list(self._ports):
            self.signal(life, signal.SIGKILL)
        super().close()
