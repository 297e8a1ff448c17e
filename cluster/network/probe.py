"""A task is ready when it answers a real RPC."""

from cluster.errors import StartError

CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # A shared connection could still be backing off from an earlier server on the same port.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
)


def await_answer(port: int, timeout: float) -> None:
    import grpc

    with grpc.insecure_channel(f"ipv4:127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
        try:
            # An empty message is a valid request, so no generated stub is needed.
            channel.unary_unary("/tensorflow.WorkerService/GetStatus")(b"", timeout=timeout)
        except grpc.RpcError as error:
            raise StartError(f"it does not answer on port {port}: {error.details()}") from None
