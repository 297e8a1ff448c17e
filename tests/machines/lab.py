"""Three hosts, each a network namespace, on one bridge with this process. It needs root and namespaces of its own."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

import psutil

OWNER = "10.78.0.1"
HOSTS = {"alpha": "10.78.0.11", "beta": "10.78.0.12", "gamma": "10.78.0.13"}


def sh(*command):
    subprocess.run(list(map(str, command)), check=True, timeout=60, stdout=subprocess.DEVNULL)


def await_port(address, port):
    give_up = time.monotonic() + 60
    while True:
        with socket.socket() as caller:
            if not caller.connect_ex((address, port)):
                return
        assert time.monotonic() < give_up, f"nothing listens on {address}:{port}"
        time.sleep(0.05)


class Lab(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        for kind in ("net", "mnt"):
            own, parents = (os.readlink(f"/proc/{pid}/ns/{kind}") for pid in (os.getpid(), os.getppid()))
            if own == parents:
                raise RuntimeError("run this under: unshare --net --mount")
        self.folder = Path(folder)
        self._holders = {}
        self._daemons = set()
        sh("mount", "-t", "tmpfs", "lab", "/run")
        self.set_names({name: [] for name in HOSTS})
        sh("mount", "--bind", self.folder / "hosts", "/etc/hosts")
        for command in (
            "link set lo up",
            "link add lab type bridge",
            f"addr add {OWNER}/24 dev lab",
            "link set lab up",
        ):
            sh("ip", *command.split())
        for name, address in HOSTS.items():
            self._add_host(name, address)

    def _add_host(self, name, address):
        holder = self.daemon(None, "unshare", "--net", "--uts", "sh", "-c", f"hostname {name}; exec sleep infinity")
        while psutil.Process(holder.pid).name() != "sleep":
            time.sleep(0.01)
        self._holders[name] = holder.pid
        sh(
            "ip",
            "link",
            "add",
            name,
            "master",
            "lab",
            "up",
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            holder.pid,
        )
        for command in ("link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up"):
            sh(*self.on(name), "ip", *command.split())

    def set_names(self, aliases):
        lines = ["127.0.0.1 localhost", f"{OWNER} owner {socket.gethostname()}"]
        lines += [" ".join([HOSTS[name], name, *more]) for name, more in aliases.items()]
        (self.folder / "hosts").write_text("\n".join(lines) + "\n")

    def on(self, host):
        return ["nsenter", f"--target={self._holders[host]}", "--net", "--uts"] if host else []

    def daemon(self, host, *command, **options):
        with open(self.folder / "daemons.log", "ab") as log:
            process = subprocess.Popen([*self.on(host), *map(str, command)], stdout=log, stderr=log, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        self._daemons.add(process.pid)
        return process

    def strays(self, host, ignoring=None):
        """The processes on a host that the lab did not start itself, less those with the name `ignoring`."""
        network, found = os.readlink(f"/proc/{self._holders[host]}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                is_here = os.readlink(f"/proc/{process.pid}/ns/net") == network
                if is_here and process.pid not in self._daemons and process.name() != ignoring:
                    found.append(process)
        return found

    def listeners(self, host):
        done = subprocess.run([*self.on(host), "ss", "-Hltn"], capture_output=True, text=True, check=True)
        return {int(line.split()[3].rpartition(":")[2]) for line in done.stdout.splitlines()}

    @contextlib.contextmanager
    def unplugged(self, host):
        sh("ip", "link", "set", host, "nomaster")
        try:
            yield
        finally:
            sh("ip", "link", "set", host, "master", "lab")

    @contextlib.contextmanager
    def blocked(self, host, address, port=None):
        """What the host sends to that address, or only to one port of it, goes nowhere."""
        rule = ["to", address, *(["ipproto", "tcp", "dport", port] if port else []), "blackhole"]
        sh(*self.on(host), "ip", "rule", "add", *rule)
        try:
            yield
        finally:
            sh(*self.on(host), "ip", "rule", "del", *rule)

    def start_ssh(self):
        """Serves ssh on every host, and returns a client command that knows the keys of alpha and beta."""
        folder = self.folder
        Path("/run/sshd").mkdir(exist_ok=True)
        for key in ("host_key", "user_key"):
            sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text("alpha,beta " + (folder / "host_key.pub").read_text())
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nPidFile none\n"
            "StrictModes no\nUsePAM no\nPasswordAuthentication no\nAcceptEnv TF_ENABLE_ONEDNN_OPTS\n"
        )
        (folder / "ssh_config").write_text(
            f"IdentityFile {folder}/user_key\nUserKnownHostsFile {folder}/known_hosts\nSendEnv TF_ENABLE_ONEDNN_OPTS\n"
        )
        for name, address in HOSTS.items():
            self.daemon(name, "/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config")
            await_port(address, 22)
        return f"ssh -F {folder}/ssh_config"
