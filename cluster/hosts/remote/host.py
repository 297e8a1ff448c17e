"""A host that is reached by a command prefix, such as `ssh HOST` or `srun`."""

import contextlib
import logging
import os
import queue
import shlex
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, BinaryIO

from cluster import rpc
from cluster.errors import StartError
from cluster.faults.function_failure import FunctionFailure
from cluster.hosts.host import Activity, Loading, Notice, Notify, TaskSpec
from cluster.hosts.remote.lines import BEAT_SECONDS, Lines
from cluster.installation import versions
from cluster.network.plan import RelayKind
from cluster.spawn import StderrFile

_logger = logging.getLogger(__name__)
CONNECT_SECONDS = 30.0
SILENCE_SECONDS = 6.0
_CLOSE_SECONDS = 5.0


class RemoteHost:
    """Connects in the background. Once it is lost, its tasks count as dead and every request raises StartError."""

    def __init__(self, name: str, command: Sequence[str], notify: Notify) -> None:
        self.name = name
        self.loss: str | None = None
        self._notify = notify
        self._stderr = StderrFile()
        self._hello: Future[Any] = Future()
        self._answers: dict[int, Future[Any]] = {0: self._hello}
        # For each life under way, its open logs by name.
        self._logs: dict[int, dict[str, BinaryIO]] = {}
        self._lock = threading.Lock()
        self._outbox: queue.SimpleQueue[rpc.Request | None] = queue.SimpleQueue()
        self._silent_beats = 0
        _logger.info("reaching %s with: %s", name, shlex.join(command))
        try:
            # In a session of its own, Ctrl-C does not cut the connection before the tasks are stopped through it.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr.file, start_new_session=True
            )
        except OSError as error:
            self._stderr.take()
            raise StartError(f"{name} cannot be reached: cannot run {command[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._lines = Lines(self._process.stdout, self._process.stdin)
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._read, self._write, self._watch)]
        for thread in self._threads:
            thread.start()

    @property
    def has_answered(self) -> bool:
        """Or has failed to; `greet` would not wait."""
        return self._hello.done()

    def greet(self) -> tuple[str, str | None]:
        """Check the host's install. Returns its network's identity, and its address if it knows that."""
        theirs, network, address = self._hello.result()
        for part, ours in versions().items():
            if theirs.get(part) != ours:
                found = f"{part} {theirs[part]}" if theirs.get(part) else f"no {part}"
                raise StartError(f"{self.name} has {found}, and this machine has {ours}; they must match")
        return network, address

    def _read(self) -> None:
        try:
            for kind, *rest in self._lines:
                self._silent_beats = 0
                if kind == "hello":
                    self._answers.pop(0).set_result(rest)
                elif kind == "answer":
                    self._answers.pop(rest[0].number).set_result(rest[0])
                elif kind == "log":
                    life, name, chunk = rest
                    # A full disk shows when the run ends, and must not cost the connection.
                    with contextlib.suppress(OSError):
                        self._logs[life][name].write(chunk)
                elif kind == "notice":
                    if rest[0].kind in ("exited", "lost"):
                        self._forget(rest[0].life)
                    self._notify(rest[0])
        finally:
            self._on_loss()

    def _on_loss(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(BEAT_SECONDS)
        self._process.kill()
        self._process.wait()
        last_words = self._stderr.take(lines=3)
        if "No module named 'cluster" in last_words:
            last_words = (
                f"tfcluster is not installed for its Python. Install it, or set the host's python. ({last_words})"
            )
        with self._lock:
            self.loss = self.loss or last_words or "the connection ended"
        _logger.info("the host %s is gone: %s", self.name, self.loss)
        for life in list(self._logs):
            self._forget(life)
            self._notify(Notice(life, "lost", f"was lost with its host {self.name}: {self.loss}"))
        while self._answers:
            self._answers.popitem()[1].set_exception(self._error())
        self._outbox.put(None)

    def _forget(self, life: int) -> None:
        for log in self._logs.pop(life, {}).values():
            log.close()

    def _error(self) -> StartError:
        return StartError(f"the host {self.name} cannot be used: {self.loss}")

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin:
            while request := self._outbox.get():
                self._lines.send(request)

    def _watch(self) -> None:
        """Counts beats rather than seconds, so that a suspended owner does not blame its hosts."""
        while self._process.returncode is None and not self.loss:
            time.sleep(BEAT_SECONDS)
            self._outbox.put(rpc.Request.of("beat"))
            self._silent_beats += 1
            limit = SILENCE_SECONDS if self._hello.done() else CONNECT_SECONDS
            if self._silent_beats * BEAT_SECONDS > limit:
                self.loss = f"it was silent for {limit:g} s"
                self._process.kill()

    def _ask(self, method: str, *arguments: object) -> Any:
        request, answer = rpc.Request.of(method, *arguments), Future[rpc.Answer]()
        with self._lock:
            if self.loss:
                raise self._error()
            self._answers[request.number] = answer
        self._outbox.put(request)
        return answer.result().outcome()

    def _ask_if_there(self, method: str, *arguments: object) -> Any:
        """None if the host is lost, which shows as its tasks being dead."""
        with contextlib.suppress(StartError):
            return self._ask(method, *arguments)
        return None

    def prepare(self, loading: Loading) -> None:
        self._ask("prepare", loading)

    def reserve(self, port: int, exposed: bool) -> int:
        return int(self._ask("reserve", port, exposed))

    def release(self, port: int) -> None:
        self._ask_if_there("release", port)

    def start(self, spec: TaskSpec) -> None:
        paths = {spec.stdout, spec.stderr}
        self._logs[spec.life] = {os.path.basename(path): open(path, "ab", buffering=0) for path in paths}  # noqa: SIM115
        self._ask("start", spec)

    def await_ready(self, life: int) -> None:
        self._ask("await_ready", life)

    def signal(self, life: int, number: int) -> None:
        self._ask_if_there("signal", life, int(number))

    def warn(self, life: int, number: int) -> None:
        self._ask_if_there("warn", life, int(number))

    def activity(self, life: int) -> Activity:
        return self._ask_if_there("activity", life) or Activity()

    def memory(self, life: int) -> Any:
        return self._ask_if_there("memory", life)

    def snapshot(self, life: int) -> Any:
        return self._ask_if_there("snapshot", life)

    def type_into_debugger(self, life: int, token: str, line: str) -> bool:
        return bool(self._ask_if_there("type_into_debugger", life, token, line))

    def gpus(self) -> list[str]:
        return list(self._ask("gpus"))

    def unreachable(self, addresses: Sequence[str]) -> dict[str, str]:
        return dict(self._ask("unreachable", addresses))

    def takes_early_calls(self) -> bool:
        return bool(self._ask("takes_early_calls"))

    def arm(self, life: int, faults: Mapping[int, FunctionFailure], wait: bool) -> None:
        self._ask_if_there("arm", life, faults, wait)

    def graph_pass_obstacle(self) -> str | None:
        return self._ask("graph_pass_obstacle")  # type: ignore[no-any-return]

    def ask_relay(self, kind: RelayKind, request: rpc.Request) -> Any:
        return self._ask("ask_relay", kind, request)

    def begin_closing(self) -> None:
        self._outbox.put(rpc.Request.of("close"))
        self._outbox.put(None)

    def close(self) -> None:
        self.begin_closing()
        self._threads[0].join(_CLOSE_SECONDS if self._hello.done() else 0)
        self._process.kill()
        self._threads[0].join(_CLOSE_SECONDS)
        if self._process.stdout and not self._threads[0].is_alive():
            self._process.stdout.close()
