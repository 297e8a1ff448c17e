"""This process's side of its guard, which runs for as long as any port needs it."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from cluster.forks import closed_in_children
from cluster.spawn import Helper, helper_command


class GuardProcess:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.settimeout(None)
        self.channel = closed_in_children(ours)
        self._helper = Helper(helper_command("cluster.network.guard.server", standard_library_only=True), theirs)
        self._holders = 0
        self.pid = self._helper.process.pid
        # Called if it is killed while it is needed.
        self.on_death: list[Callable[[], None]] = []
        threading.Thread(target=self._await_death, name="tfcluster-guard", daemon=True).start()

    def _await_death(self) -> None:
        self._helper.process.wait()
        for tell in list(self.on_death):
            with contextlib.suppress(OSError):
                tell()

    @classmethod
    def hold(cls) -> GuardProcess:
        with _shared.lock:
            if not (_shared.guard and _shared.guard.is_running):
                _shared.guard = cls()
            _shared.guard._holders += 1
            return _shared.guard

    @property
    def is_running(self) -> bool:
        return self._helper.process.poll() is None

    def watch(self, keeper: socket.socket, secret: bytes) -> None:
        """Until the keeper is shut down."""
        socket.send_fds(self.channel, [secret], [keeper.fileno()])

    def release(self) -> None:
        with _shared.lock:
            self._holders -= 1
            if not self._holders:
                self._helper.process.kill()
                self._helper.reap()
                self.channel.close()


class _Shared:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.guard: GuardProcess | None = None
        self.lock = threading.Lock()


_shared = _Shared()
os.register_at_fork(after_in_child=_shared.reset)
