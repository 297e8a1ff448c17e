"""Users' training programs, under `launch` and as plain processes."""

import functools
import importlib.util
import json
import os
import queue
import signal
import subprocess
import tempfile
import time

import cluster
from benchmarks.commands import cluster_that_is_up
from benchmarks.contenders import plain
from benchmarks.contenders.plain import HERE
from benchmarks.measure import OURS, ROOT, TFCLUSTER, alternate, command, rows, show, timed

PLAIN = "Plain processes"
MIRRORED = ROOT / "configs/programs/mirrored.py"
BIG_STEP = ROOT / "benchmarks/contenders/big_step.py"


def launch():
    script = os.environ.get("SCRIPT", MIRRORED)
    with tempfile.TemporaryDirectory() as logs, cluster_that_is_up() as name:
        contenders = {
            OURS: command(*TFCLUSTER, "launch", "-j", "worker=4", "--log-dir", logs, script),
            "warm": command(*TFCLUSTER, "launch", "--cluster", name, script),
            PLAIN: timed(lambda: plain.run([HERE] * 4, script)),
        }
        medians = alternate(contenders, 3)
    warm = medians.pop("warm")
    yield from rows("Mirrored training on 4 workers: `launch`", medians)
    yield from rows("The same with `--cluster`, from the second time", medians | {OURS: warm})


def recovery():
    """A worker is killed after step 7. The checkpoint is from step 5, so step 6 is the first of the new group."""

    def ours(count):
        lines = queue.SimpleQueue()
        with tempfile.TemporaryDirectory() as folder, cluster.Cluster({"worker": count}) as running:
            arguments = ["--checkpoints", folder, "--pause", 0.2]
            running.launch(MIRRORED, arguments, max_restarts=1, output=lambda *said: lines.put(said[:2]))
            next(filter(("worker:0", "step 7").__eq__, iter(lines.get, None)))
            began = time.perf_counter()
            os.kill(running.tasks["worker:1"].pid, signal.SIGKILL)
            next(filter(("worker:0", "step 6").__eq__, iter(lines.get, None)))
            return time.perf_counter() - began

    def theirs(count):
        with tempfile.TemporaryDirectory() as folder:
            start = functools.partial(plain.workers, [HERE] * count, MIRRORED, "--checkpoints", folder, "--pause", 0.2)
            with start() as (first, *_):
                next(filter("step 7\n".__eq__, first.stdout))
                began = time.perf_counter()
            with start() as (first, *_):
                next(filter("step 6\n".__eq__, first.stdout))
                return time.perf_counter() - began

    for count in (2, 4):
        medians = alternate({OURS: functools.partial(ours, count), PLAIN: functools.partial(theirs, count)}, 3, 0)
        yield from rows(f"From a kill to the restarted group's first step, {count} workers", medians)


def compare_steps(work, model, places, *options):
    """Both must learn the very same weights."""
    results = {OURS: [], PLAIN: []}

    def note(name, output):
        results[name].append(json.loads(output[output.index("{") :]))
        return results[name][-1]["seconds"]

    words = [*TFCLUSTER, "launch", "-j", f"worker={len(places)}", "--only", "worker:0", *options, BIG_STEP, model]
    contenders = {
        OURS: lambda: note(OURS, subprocess.check_output(words, stderr=subprocess.DEVNULL, text=True, timeout=300)),
        PLAIN: lambda: note(PLAIN, plain.run(places, BIG_STEP, model)),
    }
    medians = alternate(contenders, 3, 0)
    assert len({result["weights"] for each in results.values() for result in each}) == 1
    yield from rows(work, medians)
    ours, theirs = (max(result["peak"] for result in each) for each in results.values())
    yield (
        "A worker's peak memory in that",
        f"{ours / 1e6:.0f} MB",
        PLAIN,
        f"{theirs / 1e6:.0f} MB",
        f"{ours / theirs - 1:+.0%}",
    )


def training_step():
    yield from compare_steps("A step of 3 wide layers, 97 MB, 2 workers", "wide", [HERE] * 2)
    yield from compare_steps("A step of 32 narrow layers, 36 MB, 4 workers", "deep", [HERE] * 4)
    yield from compare_steps("A step of a CNN, 21 MB, 3 workers", "convolutional", [HERE] * 3)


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

    def by_hand():
        for run in runs:
            with tempfile.TemporaryDirectory() as folder:
                for _ in run["recovery_seconds"]:
                    with plain.workers([HERE] * 2, script, folder) as (first, _):
                        for _ in range(6):
                            first.stdout.readline()
                plain.run([HERE] * 2, script, folder)

    yield from rows("A drill of 12 runs on 2 workers", {OURS: ours, "Plain starts, killed as often": timed(by_hand)()})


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
