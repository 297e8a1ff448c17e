"""Two tunnels in this process, as on two hosts, with an echo server for a task."""

import contextlib
import os
import random
import socket
import ssl
import threading
from types import SimpleNamespace

import pytest

from cluster.network import tls
from cluster.network.identity import new_identity
from cluster.network.plan import TLS_NAME, Destination, RelayPlan
from cluster.network.tunnel import Tunnel


def echo(listener, served):
    def answer(connection):
        with connection, contextlib.suppress(OSError):
            while data := connection.recv(2**16):
                connection.sendall(data)
            connection.sendall(b"last words")

    with contextlib.suppress(OSError):
        while True:
            served.append(listener.accept()[0])
            threading.Thread(target=answer, args=(served[-1],), daemon=True).start()


@pytest.fixture
def link():
    identity, near, far, served = new_identity(), Tunnel(), Tunnel(), []
    with socket.create_server(("127.0.0.1", 0)) as task:
        threading.Thread(target=echo, args=(task, served), daemon=True).start()
        _, gateway = (tunnel.open_gateway(identity, 0) for tunnel in (near, far))
        # The task's own port is free on any other loopback address.
        front = ("127.0.0.9", task.getsockname()[1])
        address = "{}:{}".format(*front)
        near.listen(*front, os.open(os.devnull, os.O_RDONLY))

        def route(**changes):
            destination = Destination("worker:0", front[1], gateway=f"127.0.0.1:{gateway}")._replace(**changes)
            for tunnel in (near, far):
                tunnel.follow(RelayPlan({address: destination}))

        route()
        yield SimpleNamespace(**locals())
        near.unlisten(address)
        task.shutdown(socket.SHUT_RDWR)


def read_all(connection):
    with contextlib.suppress(ConnectionResetError), connection.makefile("rb") as stream:
        return stream.read()
    return b""


@pytest.mark.parametrize("seed", range(4))
def test_bytes_arrive_whole_both_ways_at_once(link, seed):
    chance = random.Random(seed)
    pieces = [chance.randbytes(chance.choice([1, 100, 2**14, 2**14 + 1, 2**18, 2**21])) for _ in range(30)]
    with socket.create_connection(link.front) as caller:

        def send():
            for piece in pieces:
                caller.sendall(piece)
            caller.shutdown(socket.SHUT_WR)

        threading.Thread(target=send).start()
        assert read_all(caller) == b"".join(pieces) + b"last words"


@pytest.mark.parametrize("change", [{"alive": False}, {"life": 2}])
def test_calls_end_with_the_life_that_they_are_for(link, change):
    with socket.create_connection(link.front) as caller:
        caller.sendall(b"!")
        assert caller.recv(1) == b"!"
        link.route(**change)
        assert read_all(caller) == b""


@pytest.mark.parametrize("key", ["none", "another", "plain text", "the cluster's"])
def test_only_the_clusters_key_opens_a_gateway(link, key):
    context = ssl.create_default_context(cadata=link.identity.certificate.decode())
    if key in ("another", "the cluster's"):
        context = tls.new_context(new_identity() if key == "another" else link.identity, is_server=False)
    context.check_hostname, context.verify_mode, answer = False, ssl.CERT_NONE, b""
    with (
        socket.create_connection(("127.0.0.1", link.gateway)) as raw,
        contextlib.suppress(OSError),
        raw if key == "plain text" else context.wrap_socket(raw, server_hostname=TLS_NAME) as caller,
    ):
        caller.sendall(link.address.encode().ljust(32) + b"hello")
        answer = caller.recv(5)
    assert (answer == b"hello", len(link.served)) == ((True, 1) if key == "the cluster's" else (False, 0))


def test_nothing_is_sent_to_a_gateway_without_the_key(link):
    impostor = Tunnel()
    port = impostor.open_gateway(new_identity(), 0)
    # It would take any caller.
    impostor._contexts[True].verify_mode = ssl.CERT_NONE
    impostor.follow(RelayPlan({link.address: Destination("worker:0", link.front[1])}))
    link.route(gateway=f"127.0.0.1:{port}")
    with socket.create_connection(link.front) as caller:
        caller.sendall(b"secret")
        assert (read_all(caller), link.served) == (b"", [])
