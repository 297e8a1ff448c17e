"""A scenario's side of a workload, which is a client in a process of its own."""

import contextlib
import socket
from multiprocessing.connection import Connection
from typing import Any

from cluster.control.cluster import Cluster
from cluster.errors import ClusterError
from cluster.hosts.host import describe_exit
from cluster.spawn import Helper, helper_command


class WorkloadProcess:
    def __init__(self, cluster: Cluster, cleanup: contextlib.ExitStack, *order: object) -> None:
        self.cluster = cluster
        ours, theirs = socket.socketpair()
        ours.settimeout(None)
        self._helper = Helper(helper_command("cluster.scenario.workload"), theirs)
        self._channel = cleanup.enter_context(Connection(ours.detach()))
        cleanup.callback(self.kill)
        self.ask((self.cluster.name, *order))

    def ask(self, request: object) -> Any:
        with contextlib.suppress(ConnectionError, EOFError):
            self._channel.send(request)
            return self._channel.recv()
        last_words = self._helper.reap()
        raise ClusterError(f"The workload's process {describe_exit(self._helper.process.returncode)}. {last_words}")

    def kill(self) -> None:
        if self._helper.process.returncode is None:
            self._helper.process.kill()
            self._helper.reap()
