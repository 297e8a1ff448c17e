"""Whole commands, timed from outside."""

import contextlib
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.contenders.whole import MATRIX, SQUARE
from benchmarks.measure import OURS, TFCLUSTER, alternate, command, rows, show

WHOLE = [sys.executable, "-m", "benchmarks.contenders.whole"]
PEERS = {"TensorFlow's multi-process cluster": "tensorflow", "Dask `LocalCluster`": "distributed", "Ray": "ray"}


def scenario_file(folder, workers, pairs):
    steps = []
    for number in range(pairs):
        steps.append(
            {"op": {"name": "p", "type": "MatMul", "inputs": [MATRIX, MATRIX], "task": f"worker:{number % workers}"}}
        )
        steps.append({"expect": {"name": "p", "value": SQUARE}})
    path = Path(folder, f"{workers}-{pairs}.json")
    path.write_text(json.dumps({"cluster": {"jobs": {"worker": workers}}, "steps": steps}))
    return path


def whole_command():
    with tempfile.TemporaryDirectory() as folder:
        peers = {name: command(*WHOLE, module) for name, module in PEERS.items() if importlib.util.find_spec(module)}
        ours = {OURS: command(*TFCLUSTER, "run", scenario_file(folder, 4, 4)), "Python": command(*WHOLE, "tfcluster")}
        medians = alternate(ours | peers, 3)
    from_python = medians.pop("Python")
    yield from rows("Start 4 workers, a MatMul on each, stop: `tfcluster run`", medians)
    yield from rows("The same from Python", medians | {OURS: from_python})


@contextlib.contextmanager
def cluster_that_is_up():
    name = f"benchmark-{os.getpid()}"
    command(*TFCLUSTER, "up", "--detach", "-j", "worker=4", "--name", name)()
    try:
        yield name
    finally:
        command(*TFCLUSTER, "down", "--name", name)()


def light_commands():
    with cluster_that_is_up() as name:
        commands = {"--help": [], "ps": ["--name", name], "spec": ["-j", "worker=4", "--format", "server-def"]}
        contenders = {word: command(*TFCLUSTER, word, *more) for word, more in commands.items()}
        medians = alternate(contenders | {"": command(sys.executable, "-c", "pass")}, 9)
    for word in commands:
        yield (
            f"`{word}`",
            show(medians[word]),
            "`python -c pass`",
            show(medians[""]),
            f"+{show(medians[word] - medians[''])}",
        )


def long_scenario():
    with tempfile.TemporaryDirectory() as folder:
        runs = {steps: command(*TFCLUSTER, "run", scenario_file(folder, 2, steps // 2)) for steps in (2, 1000, 10_000)}
        medians = alternate(runs, 1)
    short, long = ((medians[steps] - medians[2]) / steps for steps in (1000, 10_000))
    yield from rows("A step, in a scenario of 10,000", {OURS: long, "In one of 1,000": short})
