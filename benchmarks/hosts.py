"""Two hosts, each a network namespace with its own sshd. It needs root, and what `make test-hosts` installs."""

import os
import shutil
import sys
import tempfile

from benchmarks.calls import SIZES, STOCK, TRANSFERS, ours, stock
from benchmarks.commands import scenario_file
from benchmarks.measure import OURS, ROOT, TFCLUSTER, alternate, command, rows, timed
from benchmarks.programs import compare_steps


def encrypted(work, medians):
    return rows(f"Two hosts, encrypted: {work}", {OURS: medians.pop("encrypted"), **medians})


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
        starts = {"encrypted": command(*run), STOCK: timed(start_stock)}
        yield from encrypted("start, an op, stop", alternate(starts, 3, 0))
        with ours(hosts=names) as us, ours(hosts=names, network="trusted") as trusted, stock(OWNER, places) as them:
            for kind in TRANSFERS:
                clients = {"encrypted": us, STOCK: them} | ({"`network: trusted`": trusted} if kind == "copy" else {})
                contenders = {name: ask("transfer", kind, *SIZES["48 MB"]) for name, ask in clients.items()}
                yield from encrypted(f"{kind} 48 MB", alternate(contenders, 5))
        work = "Two hosts, encrypted: a step of 32 narrow layers, 36 MB"
        yield next(compare_steps(work, "deep", places, *(f"--host={name}" for name in names)))
