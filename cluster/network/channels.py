"""tfcluster's own gRPC channels to tasks."""

import contextlib
from typing import Any

from cluster.errors import StartError
from cluster.forks import kept_in_children
from cluster.native.settings import USER_AGENT_PREFIX

ANY_SIZE = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.absolute_max_metadata_size", 2**20),
)
CHANNEL_OPTIONS = (
    *ANY_SIZE,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    # A shared connection could still be backing off from an earlier server on the same port.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    # Despite its name this is the time allowed for a handshake, which a paused task must not use up.
    ("grpc.min_reconnect_backoff_ms", 3_600_000),
)
# The caller of requests that only tidy up. No fault applies to them.
BOOKKEEPER = "bookkeeper"


def open_channel(address: str, for_bookkeeping: bool = False) -> Any:
    import grpc

    agent = [("grpc.primary_user_agent", USER_AGENT_PREFIX + BOOKKEEPER)] if for_bookkeeping else []
    channel = grpc.insecure_channel(address, (*CHANNEL_OPTIONS, *agent))
    kept_in_children(channel)
    return channel


def await_answer(port: int, timeout: float) -> None:
    """A task is ready when it answers a real RPC."""
    import grpc

    with open_channel(f"ipv4:127.0.0.1:{port}") as channel:
        try:
            # An empty message is a valid request, so no generated stub is needed.
            channel.unary_unary("/tensorflow.WorkerService/GetStatus")(b"", timeout=timeout)
        except grpc.RpcError as error:
            raise StartError(f"it does not answer on port {port}: {error.details()}") from None
        # A server ignores the cancellation of its very first request of each of these kinds, so they are used up.
        for method in ("Enqueue", "RunComponentFunction"):
            with contextlib.suppress(grpc.RpcError):
                channel.unary_unary(f"/tensorflow.eager.EagerService/{method}")(b"", timeout=timeout)
