"""Runs in a network namespace of its own, and calls a cluster's ports from a second one throughout its life."""

import json
import socket
import subprocess
import sys
import time

OWNER, CALLER = ["10.77.0.1", "fd77::1"], ["10.77.0.2", "fd77::2"]
FIXED_PORTS, OPEN_PORT = [24001, 24002], 24003
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def bring_up(link, addresses):
    ip("link set lo up", f"addr add {addresses[0]}/24 dev {link}", f"link set {link} up")
    if socket.has_dualstack_ipv6():
        ip(f"addr add {addresses[1]}/64 dev {link} nodad")


def listening_ports(pid):
    lines = [line.split() for name in ("tcp", "tcp6") for line in open(f"/proc/{pid}/net/{name}")]  # noqa: SIM115
    return {int(fields[1].rpartition(":")[2], 16) for fields in lines if fields[3] == "0A"}


def call(owner_pid):
    import select

    print("here", flush=True)
    input()
    bring_up("outer", CALLER)
    print("calling", flush=True)
    ports, attempts, served = {*FIXED_PORTS}, 0, set()
    while not select.select([sys.stdin], [], [], 0.002)[0]:
        ports |= listening_ports(owner_pid)
        for port in ports:
            for host in OWNER[: 1 + socket.has_dualstack_ipv6()]:
                attempts += 1
                try:
                    with socket.create_connection((host, port), 1) as connection:
                        connection.sendall(PREFACE)
                        if connection.recv(1):
                            served.add(port)
                except OSError:
                    pass
    print(json.dumps({"attempts": attempts, "ports": len(ports), "served": sorted(served)}), flush=True)


def own(mode):
    import os

    from cluster import Cluster
    from cluster.native.server import start_server
    from cluster.topology import definitions, names

    command = ["unshare", "--net", sys.executable, __file__, "call", str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        caller.stdout.readline()
        ip(f"link add inner type veth peer name outer netns {caller.pid}")
        bring_up("inner", OWNER)
        print(file=caller.stdin, flush=True)
        caller.stdout.readline()
        options = {"in_process": mode == "in-process", "network": "proxied" if mode == "proxied" else None}
        with Cluster({"worker": FIXED_PORTS}, **options) as cluster:
            client = cluster.connect()
            for verb in (cluster.restart, cluster.restart, cluster.replace, cluster.restart):
                verb("worker:1")
                assert client.tensor(1, "worker:1").numpy() == 1
            if mode == "programs":
                cluster.launch(serve_as_a_program).wait()
        # A server with no keeper, which shows that the caller can tell when it is served.
        task = names.TaskName("open:0")
        start_server(definitions.server_def({task: f"localhost:{OPEN_PORT}"}, task).SerializeToString())
        time.sleep(1)
        print(caller.communicate("\n")[0])


def serve_as_a_program():
    import tensorflow as tf

    me = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    server = tf.distribute.Server(me.cluster_spec(), me.task_type, me.task_id, "grpc")
    # Here TensorFlow picks one more port by itself.
    tf.config.experimental_connect_to_host(server.target)
    time.sleep(1)


if __name__ == "__main__":
    call(sys.argv[2]) if sys.argv[1] == "call" else own(sys.argv[1])
