"""The owner's side of a proxy or a tunnel. Each has its own process, because TensorFlow can hold the owner's GIL."""

import os
import socket
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from cluster import rpc
from cluster.errors import ClusterError, StartError
from cluster.network.guard_process import GuardProcess
from cluster.network.keeper import PortKeeper
from cluster.network.plan import RelayKind
from cluster.spawn import Helper, allocator_settings, helper_command
from cluster.topology.job import LOOPBACK

_ANSWER_SECONDS = 30.0


class RelayProcess:
    def __init__(self, kind: RelayKind) -> None:
        self._kind = kind
        ours, theirs = socket.socketpair()
        ours.settimeout(None)
        theirs.settimeout(None)
        env = {**os.environ, **allocator_settings(os.environ)}
        self._helper = Helper(helper_command(f"cluster.network.{kind}"), theirs, env)
        self._control = Connection(ours.detach())
        self._guard = GuardProcess.hold()
        self._send_descriptor(self._guard.channel.fileno())
        # Its accepts wait for this very guard, so it could serve nobody any more.
        self._guard.on_death.append(self._helper.process.kill)
        self._keepers: dict[str, PortKeeper] = {}
        self._lock = threading.Lock()

    def ask(self, request: rpc.Request) -> Any:
        """The keepers of its ports are here, with this process's guard."""
        if request.method == "listen":
            return self._listen(*request.arguments)
        answer = self._send(request)
        if request.method == "unlisten" and (keeper := self._keepers.pop(request.arguments[0], None)):
            keeper.close()
        return answer

    def _listen(self, host: str, port: int) -> int:
        try:
            # A host other than 127.0.0.1 is this cluster's own, and may sit beside a task's keeper for all hosts.
            keeper = PortKeeper(port, host, beside_others=host != LOOPBACK and bool(port))
        except StartError:
            return 0
        self._keepers[f"{host}:{keeper.port}"] = keeper
        keeper.open()
        self._send(rpc.Request.of("listen", host, keeper.port), keeper.socket.fileno())
        keeper.prove()
        return keeper.port

    def _send(self, request: rpc.Request, keeper: int | None = None) -> Any:
        with self._lock:
            try:
                self._control.send(request)
                if keeper is not None:
                    self._send_descriptor(keeper)
                answer = rpc.await_answer(self._control, request, _ANSWER_SECONDS)
            except OSError, EOFError:
                raise ClusterError(f"the network {self._kind} is gone") from None
        if not answer:
            raise ClusterError(f"the network {self._kind} gave no answer in {_ANSWER_SECONDS:g} s")
        return answer.outcome()

    def _send_descriptor(self, descriptor: int) -> None:
        send_handle(self._control, descriptor, None)
        # Under a default socket timeout, that has made it non-blocking.
        os.set_blocking(self._control.fileno(), True)

    def close(self) -> None:
        self._helper.process.kill()
        self._helper.reap()
        with self._lock:
            self._control.close()
        while self._keepers:
            self._keepers.popitem()[1].close()
        self._guard.on_death.remove(self._helper.process.kill)
        self._guard.release()
