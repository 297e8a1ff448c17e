"""Whole commands, timed from outside."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.contenders.whole import MATRIX, SQUARE
from benchmarks.measure import OURS, ROOT, TFCLUSTER, alternate, command, rows, show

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


def launch():
    script = os.environ.get("SCRIPT", ROOT / "configs/programs/mirrored.py")
    with tempfile.TemporaryDirectory() as logs:
        ours = command(*TFCLUSTER, "launch", "-j", "worker=4", "--log-dir", logs, script)
        medians = alternate({OURS: ours, "Four `python` processes": command(*WHOLE, script)}, 3)
    yield from rows("Mirrored training on 4 workers: `tfcluster launch`", medians)


def keras_fit():
    def step(*arguments, legacy=0):
        script = ROOT / "benchmarks/contenders/keras_step.py"
        words = [*TFCLUSTER, "launch", "-j", "worker=2", "-e", f"TF_USE_LEGACY_KERAS={legacy}", script, *arguments]
        return lambda: float(subprocess.run(words, check=True, capture_output=True, timeout=300).stdout.split()[-1])

    for kind, model in {"plain": "a CNN", "normalized": "a CNN with BatchNormalization"}.items():
        contenders = {OURS: step("fit", kind), "A hand-written loop": step("loop", kind)}
        if importlib.util.find_spec("tf_keras"):
            contenders["tf_keras"] = step("fit", kind, legacy=1)
        yield from rows(f"A `fit` step of {model}, on 2 workers", alternate(contenders, 3))


def drill():
    """Ours includes its two clean runs. The plain starts get as many kills as each of our runs had restarts."""
    script = ROOT / "configs/programs/resumable.py"
    words = [
        *TFCLUSTER,
        "drill",
        "-j",
        "worker=2",
        "--seed",
        "1",
        "--json",
        "--same",
        "weights .*",
        script,
        "{scratch}",
    ]
    began = time.perf_counter()
    runs = json.loads(subprocess.run(words, check=True, capture_output=True, timeout=300).stdout)["runs"]
    ours = time.perf_counter() - began
    kills = [len(run["recovery_seconds"]) for run in runs]
    plain = command(sys.executable, "-m", "benchmarks.contenders.plain_drill", script, *kills)()
    yield from rows("A drill of 12 runs on 2 workers", {OURS: ours, "Plain starts, killed as often": plain})


def watching():
    """Step times vary by more than all of this costs, so it counts the CPU time that the training does not get."""
    import psutil

    words = [*TFCLUSTER, "launch", "-j", "worker=2", ROOT / "benchmarks/contenders/keras_step.py", "bar", "plain"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as launch:
        launch.stdout.readline()
        family = [psutil.Process(launch.pid), *psutil.Process(launch.pid).children(recursive=True)]
        before = [sum(process.cpu_times()[:2]) for process in family]
        time.sleep(40)
        used = sorted(sum(process.cpu_times()[:2]) - start for process, start in zip(family, before, strict=True))
        launch.terminate()
    ours, training = sum(used[:-2]), sum(used[-2:])
    work = "CPU time of the launcher and its helpers, in 40 s of `fit` with a progress bar"
    yield work, show(ours), "Of the 2 workers", show(training), f"+{ours / training:.2%}"


def light_commands():
    name = ["--name", f"benchmark-{os.getpid()}"]
    subprocess.run([*TFCLUSTER, "up", "--detach", "-j", "worker=4", *name], check=True, capture_output=True)
    try:
        commands = {"--help": [], "ps": name, "spec": ["-j", "worker=4", "--format", "server-def"]}
        contenders = {word: command(*TFCLUSTER, word, *more) for word, more in commands.items()}
        medians = alternate(contenders | {"": command(sys.executable, "-c", "pass")}, 9)
    finally:
        subprocess.run([*TFCLUSTER, "down", *name], check=True, capture_output=True)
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
