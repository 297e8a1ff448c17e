"""The owner's side of the proxy, which has its own process because TensorFlow can hold the owner's GIL."""

import os
import socket
import threading
from multiprocessing.connection import Connection
from typing import Any

from cluster.errors import ClusterError
from cluster.hosts.spawn import Helper, allocator_settings

_ANSWER_SECONDS = 30.0


class ProxyProcess:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(None)
        theirs.settimeout(None)
        self._helper = Helper("cluster.network.proxy", theirs, {**os.environ, **allocator_settings(os.environ)})
        self._control = Connection(ours.detach())
        self._lock = threading.Lock()
        self._unanswered = 0

    def ask(self, command: str, arguments: tuple[object, ...]) -> Any:
        with self._lock:
            try:
                self._control.send((command, arguments))
                self._unanswered += 1
                # An earlier caller may have been interrupted before it read its answer.
                while self._control.poll(_ANSWER_SECONDS):
                    answer = self._control.recv()
                    self._unanswered -= 1
                    if not self._unanswered:
                        return answer
            except (OSError, EOFError):
                raise ClusterError("the network proxy is gone") from None
        raise ClusterError(f"the network proxy gave no answer in {_ANSWER_SECONDS:g} s")

    def close(self) -> None:
        self._helper.process.kill()
        self._helper.reap()
        with self._lock:
            self._control.close()
