"""A guard with one port of its own, for a server whose port a user's program would have TensorFlow pick."""

import os
import socket

from cluster.network.guard import port_filter
from cluster.network.guard.server import Guard


def main(descriptor: int, owner: int) -> None:
    """Answers with the port and its keeper, or with why there is none."""
    channel = socket.socket(fileno=descriptor)
    if obstacle := port_filter.obstacle():
        channel.send(port_filter.describe_refusal(obstacle).encode())
        return
    guard, keeper, secret = Guard(), port_filter.bind("", 0), os.urandom(port_filter.SECRET_BYTES)
    port_filter.listen(keeper, port_filter.only_with(secret))
    socket.send_fds(channel, [b"%d" % keeper.getsockname()[1]], [keeper.fileno()])
    guard.keep(keeper, secret)
    guard.serve(channel, owner)
