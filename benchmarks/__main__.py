"""python -m benchmarks [NAME...] prints a Markdown table of medians and their ratios, with oneDNN off and on."""

import json
import os
import subprocess
import sys

from benchmarks import calls, commands, hosts, programs, scale
from benchmarks.measure import ROOT

USUAL = {
    "start": commands.whole_command,
    "launch": programs.launch,
    "recovery": programs.recovery,
    "step": programs.training_step,
    "calls": calls.ops_and_transfers,
    "hosts": hosts.two_hosts,
}
SUITES = USUAL | {
    "keras": programs.keras_fit,
    "drill": programs.drill,
    "watching": programs.watching,
    "light": commands.light_commands,
    "scenario": commands.long_scenario,
    "fixture": calls.fresh_cluster,
    "restart": calls.restart,
    "proxy": calls.proxy,
    "scale": scale.workers,
    "memory": scale.memory,
}
INSIDE = "TFCLUSTER_BENCHMARK_NAMESPACE"


def measure(name, has_onednn):
    """In namespaces of its own: the peers' servers listen on every interface, and some would report home."""
    quiet = {INSIDE: "1", "RAY_USAGE_STATS_ENABLED": "0", "DO_NOT_TRACK": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    unshare = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "--net", "--mount"]
    env = os.environ | quiet | {"TF_ENABLE_ONEDNN_OPTS": str(int(has_onednn))}
    command = [*unshare, sys.executable, "-m", "benchmarks", name]
    return json.loads(subprocess.check_output(command, env=env, cwd=ROOT).splitlines()[-1])


def main(names):
    if unknown := set(names) - SUITES.keys():
        sys.exit(f"unknown suite {unknown}; choose from {', '.join(SUITES)}")
    if INSIDE in os.environ:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        print(json.dumps(list(SUITES[names[0]]())))
        return
    print("| Work | Beside | oneDNN off: ours, theirs | Ratio | On: ours, theirs | Ratio |\n|---|---|---|---|---|---|")
    for name in names or USUAL:
        for off, on in zip(measure(name, False), measure(name, True), strict=True):
            cells = [off[0], off[2], *(cell for row in (off, on) for cell in (f"{row[1]}, {row[3]}", row[4]))]
            print("| " + " | ".join(cells) + " |", flush=True)


main(sys.argv[1:])
