"""Runs in a network namespace of its own, and calls every port there throughout a cluster's life.

The caller is in a second namespace, or is a second user. Usage: outsider.py MODE host|host-no-ipv6|user
"""

import json
import os
import select
import socket
import subprocess
import sys
import time
from pathlib import Path

OWNER, CALLER = ["10.77.0.1", "fd77::1"], ["10.77.0.2", "fd77::2"]
FIXED_PORTS, OPEN_PORT = [24001, 24002], 24003
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
NOBODY = 65534
SERVE_AND_CONNECT = """
import time, tensorflow as tf
me = tf.distribute.cluster_resolver.TFConfigClusterResolver()
server = tf.distribute.Server(me.cluster_spec(), me.task_type, me.task_id, "grpc")
# Here TensorFlow picks one more port by itself.
tf.config.experimental_connect_to_host(server.target)
time.sleep(0.5)
"""


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def has_ipv6():
    path = Path("/proc/sys/net/ipv6/conf/lo/disable_ipv6")
    return path.exists() and path.read_text() == "0\n"


def bring_up(link, addresses):
    ip("link set lo up", f"addr add {addresses[0]}/24 dev {link}", f"link set {link} up")
    if has_ipv6():
        ip(f"addr add {addresses[1]}/64 dev {link} nodad")


def listening_ports(tables):
    lines = [line.split() for table in tables for line in (table.seek(0), table)[1]]
    return {int(fields[1].rpartition(":")[2], 16) for fields in lines if fields[3] == "0A"}


def is_served(host, port, seconds):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as connection:
        connection.settimeout(seconds)
        try:
            connection.connect((host, port))
            # With nobody listening, a call can reach its own socket.
            if connection.getsockname() == connection.getpeername():
                return False
            connection.sendall(PREFACE)
            return bool(connection.recv(1))
        except OSError:
            return False


def call(owner_pid, who):
    tables = [path.open() for path in Path(f"/proc/{owner_pid}/net").glob("tcp*")]
    print("here", flush=True)
    families = int(input())
    if who == "user":
        "".encode("idna")
        os.setuid(NOBODY)
    else:
        bring_up("outer", CALLER)
    hosts = (["127.0.0.1", "::1"] if who == "user" else OWNER)[:families]
    print("calling", flush=True)
    ports, attempts, served = {*FIXED_PORTS}, 0, set()
    while not select.select([sys.stdin], [], [], 0.002)[0]:
        listening = listening_ports(tables)
        ports |= listening
        for port in listening | {*FIXED_PORTS}:
            attempts += len(hosts)
            served |= {port for host in hosts if is_served(host, port, 1 if port == OPEN_PORT else 0.1)}
    print(json.dumps({"attempts": attempts, "ports": len(ports), "served": sorted(served)}), flush=True)


def use_a_cluster(mode):
    from cluster import Cluster

    options = {"in_process": mode == "in-process", "network": mode if mode in ("proxied", "trusted") else None}
    with Cluster({"worker": FIXED_PORTS}, name="outsider", **options) as cluster:
        client = cluster.connect()
        for verb in (cluster.restart, cluster.restart, cluster.replace, cluster.restart):
            verb("worker:1")
            assert client.tensor([1] * 10**5, "worker:1").numpy().sum() == 10**5
        if mode == "programs":
            cluster.launch(lambda: exec(SERVE_AND_CONNECT)).wait()
        elif mode == "commands":
            cluster.launch("sh", ["-c", '"$0" -c "$1"; true', sys.executable, SERVE_AND_CONNECT], fork=False).wait()
        elif mode == "data-service":
            run = cluster.launch("sleep", [300], fork=False, data_service=1)
            for task in ("data_dispatcher:0", "data_worker:0"):
                cluster.wait_for_log(task, "serving")
                assert is_served("127.0.0.1", int(cluster.tasks[task].address.rpartition(":")[2]), 30)
            time.sleep(0.5)
            run.stop()
        elif mode == "exec":
            subprocess.run(
                [sys.executable, "-m", "cluster", "exec", sys.executable, "-c", SERVE_AND_CONNECT], check=True
            )


def own(mode, who):
    from cluster.native.server import start_server
    from cluster.topology import definitions, names

    if who == "host-no-ipv6":
        for path in Path("/proc/sys/net/ipv6/conf").glob("*/disable_ipv6"):
            path.write_text("1")
    command = [
        *([] if who == "user" else ["unshare", "--net"]),
        sys.executable,
        __file__,
        "call",
        str(os.getpid()),
        who,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        caller.stdout.readline()
        ip("link set lo up")
        if who != "user":
            ip(f"link add inner type veth peer name outer netns {caller.pid}")
            bring_up("inner", OWNER)
        print(1 + has_ipv6(), file=caller.stdin, flush=True)
        caller.stdout.readline()
        use_a_cluster(mode)
        # A server with no keeper, which shows that the caller can tell when it is served.
        task = names.TaskName("open:0")
        start_server(definitions.server_def({task: f"localhost:{OPEN_PORT}"}, task).SerializeToString())
        time.sleep(1)
        print(caller.communicate("\n")[0])


if __name__ == "__main__":
    call(*sys.argv[2:]) if sys.argv[1] == "call" else own(*sys.argv[1:])
