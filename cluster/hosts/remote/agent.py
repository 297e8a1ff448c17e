"""Serves this machine as a host to an owner elsewhere. It ends every task when the owner goes or falls silent."""

import contextlib
import dataclasses
import os
import shutil
import signal
import sys
import tempfile
import threading
import time

from cluster import rpc
from cluster.hosts.host import Host, Notice, TaskSpec
from cluster.hosts.local import LocalHost
from cluster.hosts.remote.lines import BEAT_SECONDS, Lines
from cluster.installation import network_identity, versions
from cluster.spawn import WARNINGS

# Longer than the owner's own limit, so that a host which the owner still counts on has not given up.
SILENCE_SECONDS = 20.0
# For the owner to stop its run, beyond the grace.
_STOP_SECONDS = 3.0
_LOG_POLL_SECONDS = 0.02
_LOG_CHUNK_BYTES = 2**18


class _Agent:
    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._folder = tempfile.mkdtemp(prefix="tfcluster-logs-")
        self._host = LocalHost(self._on_notice, self._folder)
        # For each life, how much of each log the owner has.
        self._sent: dict[int, dict[str, int]] = {}
        self._logs_lock = threading.Lock()
        self._heard_at = time.monotonic()
        self._done = threading.Event()
        # For each life that may need time after SIGTERM, its grace.
        self._graces: dict[int, float] = {}
        self._grace = 0.0
        self._terminated_at: float | None = None

    def serve(self) -> None:
        for number in (signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: self._done.set())
        for warning in WARNINGS:
            signal.signal(warning, self._on_warning)
        # Writing can block on a dead link, so the thread that keeps the time does none.
        for job in (self._listen, self._report):
            threading.Thread(target=job, daemon=True).start()
        while not self._done.wait(BEAT_SECONDS) and time.monotonic() - self._heard_at < SILENCE_SECONDS:
            if self._terminated_at and time.monotonic() - self._terminated_at > self._grace + _STOP_SECONDS:
                break
        self._done.set()
        if self._terminated_at:
            self._let_programs_save(self._terminated_at)
        closing = threading.Thread(target=self._host.close, daemon=True)
        closing.start()
        closing.join(SILENCE_SECONDS / 4)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _on_warning(self, number: int, _frame: object) -> None:
        """At SIGTERM the owner stops the run. Servers stay meanwhile, since a save on another host may need them."""
        if number == signal.SIGTERM and not self._terminated_at:
            self._terminated_at = time.monotonic()
            for life in list(self._graces):
                threading.Thread(target=self._on_notice, args=(Notice(life, "preempted"),), daemon=True).start()

    def _let_programs_save(self, since: float) -> None:
        """Slurm may have ended the owner first."""
        for life in list(self._graces):
            self._host.warn(life, signal.SIGTERM)
        while time.monotonic() - since < max(self._graces.copy().values(), default=0):
            time.sleep(_LOG_POLL_SECONDS)

    def _listen(self) -> None:
        try:
            for (request,) in self._lines:
                self._heard_at = time.monotonic()
                if request.method == "close":
                    return
                if request.method != "beat":
                    threading.Thread(target=self._answer, args=(request,), daemon=True).start()
        finally:
            self._done.set()

    def _answer(self, request: rpc.Request) -> None:
        answer = rpc.perform(request, Host, rpc.on(self if request.method == "start" else self._host))
        with contextlib.suppress(OSError):
            self._lines.send("answer", answer)

    def start(self, spec: TaskSpec) -> None:
        stdout, stderr = (os.path.join(self._folder, os.path.basename(path)) for path in (spec.stdout, spec.stderr))
        with self._logs_lock:
            self._sent[spec.life] = {stdout: 0, stderr: 0}
        self._grace = spec.grace
        if spec.work.is_program:
            self._graces[spec.life] = spec.grace
        self._host.start(dataclasses.replace(spec, stdout=stdout, stderr=stderr))

    def _on_notice(self, notice: Notice) -> None:
        if notice.kind in ("exited", "lost") or (notice.kind == "saving" and not notice.value):
            self._graces.pop(notice.life, None)
        with contextlib.suppress(OSError):
            if not self._done.is_set():
                self._send_logs(notice.life, is_last=notice.kind in ("exited", "lost"))
                self._lines.send("notice", notice)

    def _report(self) -> None:
        beat_at = 0.0
        with contextlib.suppress(OSError):
            while not self._done.wait(_LOG_POLL_SECONDS):
                for life in list(self._sent):
                    self._send_logs(life, is_last=False)
                if time.monotonic() - beat_at > BEAT_SECONDS:
                    beat_at = time.monotonic()
                    self._lines.send("beat")

    def _send_logs(self, life: int, is_last: bool) -> None:
        with self._logs_lock:
            offsets = self._sent.pop(life, {}) if is_last else self._sent.get(life, {})
            for path in offsets:
                with contextlib.suppress(FileNotFoundError), open(path, "rb") as log:
                    end = os.fstat(log.fileno()).st_size
                    log.seek(offsets[path])
                    while offsets[path] < end and (chunk := log.read(_LOG_CHUNK_BYTES)):
                        self._lines.send("log", life, os.path.basename(path), chunk)
                        offsets[path] += len(chunk)


def main() -> None:
    lines = Lines(sys.stdin.buffer, sys.stdout.buffer)
    # The third word of SSH_CONNECTION is the address at which the owner reached this machine.
    address = [*os.environ.get("SSH_CONNECTION", "").split(), None, None, None][2]
    lines.send("hello", versions(), network_identity(), address)
    _Agent(lines).serve()
    os._exit(0)


if __name__ == "__main__":
    main()
