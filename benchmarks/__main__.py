"""python -m benchmarks [NAME...] prints a Markdown table of medians and their ratios."""

import os
import subprocess
import sys

from benchmarks import calls, commands, hosts, scale
from benchmarks.measure import ROOT

SUITES = {
    "start": commands.whole_command,
    "launch": commands.launch,
    "keras": commands.keras_fit,
    "drill": commands.drill,
    "watching": commands.watching,
    "light": commands.light_commands,
    "scenario": commands.long_scenario,
    "fixture": calls.fresh_cluster,
    "calls": calls.ops_and_transfers,
    "restart": calls.restart,
    "proxy": calls.proxy,
    "scale": scale.workers,
    "memory": scale.memory,
    "hosts": hosts.two_hosts,
}
INSIDE = "TFCLUSTER_BENCHMARK_NAMESPACE"


def main(names):
    if unknown := set(names) - SUITES.keys():
        sys.exit(f"unknown suite {unknown}; choose from {', '.join(SUITES)}")
    if INSIDE not in os.environ:
        # The peers' servers listen on every interface, and some would report home.
        quiet = {INSIDE: "1", "RAY_USAGE_STATS_ENABLED": "0", "DO_NOT_TRACK": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
        unshare = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "--net", "--mount"]
        sys.exit(
            subprocess.call([*unshare, sys.executable, "-m", "benchmarks", *names], env=os.environ | quiet, cwd=ROOT)
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print("| Work | tfcluster | Beside | Theirs | Ratio |\n|---|---|---|---|---|")
    for name in names or SUITES:
        for row in SUITES[name]():
            print("| " + " | ".join(row) + " |", flush=True)


main(sys.argv[1:])
