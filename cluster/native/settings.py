"""The environment variables that TensorFlow's gRPC runtime is steered by."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Mapping

from cluster.forks import Runtime
from cluster.topology.names import TaskName

USER_AGENT_PREFIX = "tfcluster-task/"

_FAIL_FAST = "GRPC_FAIL_FAST"
_updates: list[None] = []
_updates_lock = threading.Lock()
_CHANNEL_OPTIONS = (
    # A dead http_proxy would hang a loopback cluster, and a live one would see its tensors.
    "grpc.enable_http_proxy=0",
    "grpc.initial_reconnect_backoff_ms=100",
    # Despite its name this is the time allowed for a handshake, which a paused task must not use up.
    "grpc.min_reconnect_backoff_ms=3600000",
)


def server_variables(inherited: Mapping[str, str], task: TaskName | None = None) -> dict[str, str]:
    """What every process with a server needs. `task` lets the proxy tell who is calling."""
    options = [*_CHANNEL_OPTIONS, inherited.get("TF_GRPC_DEFAULT_OPTIONS", "")]
    if task:
        options.append(f'grpc.primary_user_agent="{USER_AGENT_PREFIX}{task}"')
    return {
        # The server binds beside its port keeper.
        "TF_GRPC_REUSE_PORT": "true",
        "TF_GRPC_DEFAULT_OPTIONS": ",".join(filter(None, options)),
        # The defaults cost 62 more threads for each server.
        "TF_GRPC_WORKER_CACHE_QUEUES": inherited.get("TF_GRPC_WORKER_CACHE_QUEUES", "2"),
        "TF_GRPC_WORKER_CACHE_THREADS": inherited.get("TF_GRPC_WORKER_CACHE_THREADS", "2"),
    }


def configure_this_process() -> None:
    """Prepare for a client or an in-process server."""
    Runtime.start()
    _set_variables()


@functools.cache
def _set_variables() -> None:
    """`putenv` leaves `os.environ` alone, so the tasks and programs that we start do not inherit these values."""
    for name, value in (server_variables(os.environ) | {_FAIL_FAST: "use_caller"}).items():
        os.putenv(name, value)
    allow_streaming(True)


def allow_streaming(allowed: bool) -> None:
    """TensorFlow reads this at each request. It is first set early, as adding a variable races with readers."""
    name = "TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE"
    os.putenv(name, os.environ.get(name, "true") if allowed else "false")


@contextlib.contextmanager
def failing_fast() -> Iterator[None]:
    """Otherwise an update waits for ever for a task that has just died.

    Only inside the block, since a program that this process starts meanwhile would inherit it.
    """
    with _updates_lock:
        _updates.append(None)
        os.putenv(_FAIL_FAST, "true")
    try:
        yield
    finally:
        with _updates_lock:
            _updates.pop()
            os.putenv(_FAIL_FAST, "true" if _updates else "use_caller")
