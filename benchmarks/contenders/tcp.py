"""Plain loopback TCP into a buffer that is used again: the limit for any transfer."""

import socket
import threading

from benchmarks.measure import median_of, serve


def transfer(_kind, size, times):
    sent, received = bytes(size), bytearray(size)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as sender:

        def receive():
            with listener.accept()[0] as connection:
                while connection.recv_into(received, size, socket.MSG_WAITALL):
                    connection.send(b"!")

        threading.Thread(target=receive).start()
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return median_of(times, lambda _: (sender.sendall(sent), sender.recv(1)))


serve({"transfer": transfer})
