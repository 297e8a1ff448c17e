"""Two hosts, each a network namespace with its own sshd. It needs root, and what `make test-hosts` installs."""

import os
import shutil
import sys
import tempfile

from benchmarks.calls import SIZES, STOCK, TRANSFERS, ours, stock
from benchmarks.commands import scenario_file
from benchmarks.measure import OURS, ROOT, TFCLUSTER, alternate, command, rows, timed

NETWORKS = {"encrypted": "direct", "trusted": "trusted"}


def by_network(work, medians):
    for kind in NETWORKS:
        yield from rows(f"Two hosts, {kind}: {work}", {OURS: medians[kind], STOCK: medians[STOCK]})


def two_hosts():
    if not shutil.which("/usr/sbin/sshd") or open("/proc/self/uid_map").read().split()[2] == "1":  # noqa: SIM115
        print("hosts: left out, since it needs root and sshd", file=sys.stderr)
        return
    sys.path.insert(0, str(ROOT / "tests/machines"))
    from lab import HOSTS, OWNER, Lab

    with tempfile.TemporaryDirectory() as folder, Lab(folder) as lab:
        os.environ["TFCLUSTER_SSH"] = lab.start_ssh()
        names = ["alpha", "beta"]
        # Stock servers are spared ssh, and start straight in their namespaces.
        places = [(HOSTS[name], lab.on(name)) for name in names]

        def start_stock():
            with stock(OWNER, places):
                pass

        run = [*TFCLUSTER, "run", scenario_file(folder, 2, 2), *(f"--host={name}" for name in names)]
        starts = {kind: command(*run, "--network", network) for kind, network in NETWORKS.items()}
        yield from by_network("start, an op, stop", alternate(starts | {STOCK: timed(start_stock)}, 3))
        with (
            ours(hosts=names) as encrypted,
            ours(hosts=names, network="trusted") as trusted,
            stock(OWNER, places) as them,
        ):
            clients = {"encrypted": encrypted, "trusted": trusted, STOCK: them}
            for kind in TRANSFERS:
                contenders = {name: ask("transfer", kind, *SIZES["64 MB"]) for name, ask in clients.items()}
                yield from by_network(f"{kind} 64 MB", alternate(contenders, 3))
