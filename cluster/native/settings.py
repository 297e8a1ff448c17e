"""The environment variables that TensorFlow's gRPC runtime is steered by."""

import functools
import os
from collections.abc import Mapping

from cluster.topology.names import TaskName

USER_AGENT_PREFIX = "tfcluster-task/"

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


@functools.cache
def configure_this_process() -> None:
    """Prepare for a client or an in-process server.

    `putenv` leaves `os.environ` alone, so the tasks and programs that we start do not inherit these values.
    """
    for name, value in (server_variables(os.environ) | {"GRPC_FAIL_FAST": "true"}).items():
        os.putenv(name, value)
