"""The owner's side of the fork servers."""

import contextlib
import logging
import marshal
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from cluster.hosts import environment
from cluster.hosts.fork.sources import changed_at
from cluster.hosts.host import Loading, Notice, Notify, describe_exit
from cluster.hosts.shell import working_folder
from cluster.hosts.work.kind import Preload
from cluster.installation import tensorflow_directory
from cluster.spawn import Helper, allocator_settings, helper_command

_logger = logging.getLogger(__name__)
# Variables that may be read while Python or TensorFlow loads, so a fork server is of no use if they differ.
_READ_AT_LOAD = (
    *("TF_", "XLA_", "GRPC_", "KERAS_", "CUDA_", "ONEDNN_", "DNNL_", "OMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMPY_"),
    *("PROTOCOL_BUFFERS_", "JAX_", "HDF5_", "MPL", "GCS_", "GOOGLE_", "TCMALLOC_", "KMP_", "NCCL_"),
    *("PYTHON", "LD_", "GLIBC_", "MALLOC_", "LC_", "LANG", "HOME"),
)
# Each takes hundreds of megabytes. Beyond so many, one that has lain idle for this long is closed.
_KEPT, _IDLE_SECONDS = 4, 10.0


class Forker:
    def __init__(self, preload: Preload, env: Mapping[str, str], folder: str | None) -> None:
        tensorflow_directory()
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.settimeout(None)
        self._channel.send(preload.encode())
        # Tasks inherit the allocator but not its variable, so what they start in turn is left alone.
        env = {**env, **allocator_settings(env)}
        self._helper = Helper(helper_command("cluster.hosts.fork.server"), theirs, env, folder)
        _logger.info("the fork server %d is loading: %s", self._helper.process.pid, preload)
        self._listeners: dict[int, Notify] = {}
        self._lock = threading.Lock()
        self._has_forked = False
        # When each file that it has loaded, and that its user may change, was last changed.
        self._sources: dict[str, int | None] = {}
        self.asked_at = time.monotonic()
        self.ending: str | None = None
        self._reader = threading.Thread(target=self._read, name="tfcluster-forker", daemon=True)
        self._reader.start()

    @property
    def is_idle(self) -> bool:
        return not self._listeners and time.monotonic() - self.asked_at > _IDLE_SECONDS

    @property
    def is_outdated(self) -> bool:
        return any(changed_at(path) != then for path, then in self._sources.copy().items())

    def fork(self, life: int, descriptors: Sequence[int], notify: Notify) -> None:
        with self._lock:
            if not (ending := self.ending):
                self._listeners[life] = notify
        if ending:
            notify(Notice(life, "lost", ending))
        self._send(("fork", life, 0), descriptors)

    def signal(self, life: int, number: int) -> None:
        self._send(("signal", life, int(number)))

    def warn(self, life: int, number: int) -> None:
        self._send(("warn", life, int(number)))

    def mind_folder(self, folder: str, in_use: bool) -> None:
        """A folder in use is removed by the fork server if the owner dies."""
        self._send(("scratch", folder, int(in_use)))

    def retire(self) -> None:
        """Close it while its clusters go on, and so still need their folders."""
        self._send(("retire", 0, 0))
        self.close()

    def close(self) -> None:
        """Returns once the fork server and all below it are gone."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        if not self._has_forked:
            # It may have seconds of loading ahead of it. A child forked just now dies with it.
            self._helper.process.kill()
        self._reader.join()
        self._channel.close()

    def _send(self, message: tuple[str, int | str, int], descriptors: Sequence[int] = ()) -> None:
        # If the fork server is gone, the reader tells every task's listener.
        with contextlib.suppress(OSError):
            socket.send_fds(self._channel, [marshal.dumps(message)], descriptors)

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while message := self._channel.recv(8192):
                notice = Notice(*marshal.loads(message))
                if notice.kind == "loaded":
                    self._sources.update([notice.value])
                    continue
                self._has_forked = True
                over = notice.kind in ("exited", "lost")
                (self._listeners.pop(notice.life) if over else self._listeners[notice.life])(notice)
        last_words = self._helper.reap()
        ending = f"lost its fork server, which {describe_exit(self._helper.process.returncode)}"
        with self._lock:
            self.ending = ending + (f": {last_words}" if last_words and self._helper.process.returncode > 0 else "")
        while self._listeners:
            life, notify = self._listeners.popitem()
            notify(Notice(life, "lost", self.ending))


class Forkers:
    """One fork server for each preload and environment, for as long as anyone holds the set."""

    def __init__(self) -> None:
        self._forkers: dict[object, Forker] = {}
        self._lock = threading.Lock()
        self._holders = 1

    def get(self, loading: Loading) -> Forker:
        env, folder = environment.for_loading(loading), loading.shell.folder if loading.shell else None
        relevant = {item for item in env.items() if item[0].startswith(_READ_AT_LOAD) or item[0] in loading.job_env}
        # Python makes these absolute as it starts.
        entries = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
        path = tuple(os.path.join(folder or working_folder(), entry) for entry in entries)
        key = (loading.preload, frozenset(relevant), path)
        with self._lock:
            forker = self._forkers.pop(key, None)
            if forker and (forker.ending or forker.is_outdated):
                # Its tasks may still run, so it stays under a key that nobody asks for.
                self._forkers, forker = {forker: forker, **self._forkers}, None
            forker = self._forkers[key] = forker or Forker(loading.preload, env, folder)
            forker.asked_at = time.monotonic()
            for old_key, old in list(self._forkers.items()):
                if old.ending or (old.is_idle and (old_key is old or len(self._forkers) > _KEPT)):
                    self._forkers.pop(old_key).retire()
            return forker

    def hold(self) -> Forkers:
        with self._lock:
            self._holders += 1
        return self

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            while self._forkers and not self._holders:
                self._forkers.popitem()[1].close()


_kept_warm: list[Forkers] = []
os.register_at_fork(after_in_child=_kept_warm.clear)


def hold_forkers() -> Forkers:
    return _kept_warm[-1].hold() if _kept_warm else Forkers()


@contextlib.contextmanager
def keep_warm(*, load: bool = True) -> Iterator[None]:
    """Share fork servers between the clusters started inside, so that only the first waits for TensorFlow to load.

    With `load`, the loading begins at once, beside whatever this process does next.
    """
    forkers = hold_forkers()
    _kept_warm.append(forkers)
    try:
        if load:
            forkers.get(Loading("library"))
        yield
    finally:
        _kept_warm.remove(forkers)
        forkers.release()
