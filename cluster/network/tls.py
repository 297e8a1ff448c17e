"""A connection under mutual TLS, which one thread may read while another writes."""

import contextlib
import socket
import ssl
import threading
import time

from cluster.network.plan import TLS_NAME, Identity
from cluster.spawn import memory_file

BUFFER_BYTES = 2**19
_HANDSHAKE_SECONDS = 10.0


def new_context(identity: Identity, *, is_server: bool) -> ssl.SSLContext:
    """It shows the cluster's certificate, and accepts no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=identity.certificate.decode())
    # OpenSSL takes a key only from a file, and this one is never on a disk.
    with open(memory_file("key"), "wb", buffering=0) as file:
        file.write(identity.key + identity.certificate)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


class TlsConnection:
    """Unlike an `ssl.SSLSocket`, which also makes a system call or two for each 16 KiB."""

    def __init__(self, raw: socket.socket, context: ssl.SSLContext) -> None:
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._raw = raw
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server, None if is_server else TLS_NAME)
        self._lock = threading.Lock()
        self._shake_hands()

    def _shake_hands(self) -> None:
        give_up = time.monotonic() + _HANDSHAKE_SECONDS
        while True:
            self._raw.settimeout(max(give_up - time.monotonic(), 0.001))
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                pass
            finally:
                self._raw.sendall(self._outgoing.read())
            if not self._incoming.write(self._raw.recv(BUFFER_BYTES)):
                raise ConnectionResetError
        self._raw.settimeout(None)

    def sendall(self, data: bytes | memoryview) -> None:
        with self._lock:
            self._tls.write(data)
            sealed = self._outgoing.read()
        self._raw.sendall(sealed)

    def recv_into(self, buffer: memoryview) -> int:
        while not (count := self._unseal_into(buffer)):
            if not (received := self._raw.recv_into(buffer)):
                return 0
            with self._lock:
                self._incoming.write(buffer[:received])
        return count

    def _unseal_into(self, buffer: memoryview) -> int:
        count = 0
        with self._lock, contextlib.suppress(ssl.SSLWantReadError):
            while count < len(buffer) and (self._incoming.pending or self._tls.pending()):
                # Given a buffer, it returns a count.
                more: int = self._tls.read(len(buffer) - count, buffer[count:])  # type: ignore[assignment]
                if not more:
                    raise ConnectionResetError
                count += more
        return count

    def shutdown(self, how: int) -> None:
        # gRPC notices a message that is cut short, so TLS need not vouch for the end.
        self._raw.shutdown(how)
