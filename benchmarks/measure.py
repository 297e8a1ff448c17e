"""Takes turns between contenders, and formats what they took."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
TFCLUSTER = [sys.executable, str(ROOT / "cli.py")]
OURS = "tfcluster"


def timed(action):
    def measure():
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    return measure


def command(*words):
    return timed(lambda: subprocess.run(list(map(str, words)), check=True, capture_output=True, timeout=300, cwd=ROOT))


def alternate(contenders, rounds, warm_ups=1):
    """Each contender returns seconds. The first rounds are thrown away, to warm the caches of all alike."""
    samples = [{name: measure() for name, measure in contenders.items()} for _ in range(warm_ups + rounds)][warm_ups:]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}


def show(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def rows(work, medians):
    """The ratio is their time over ours, so above 1 tfcluster is faster."""
    for name, seconds in medians.items():
        if name != OURS:
            yield work, show(medians[OURS]), name, show(seconds), f"{seconds / medians[OURS]:.2f}x"


@contextlib.contextmanager
def contender(module, *arguments):
    """A client in a process of its own, so that no contender's settings or memory affect another."""
    words = [sys.executable, "-m", f"benchmarks.contenders.{module}", *map(str, arguments)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:

        def ask(*request):
            def measure():
                print(json.dumps(request), file=process.stdin, flush=True)
                return float(process.stdout.readline())

            return measure

        process.stdout.readline()
        yield ask


def serve(measurements):
    """The other end of `contender`. Each measurement returns seconds."""
    print("ready", flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(measurements[name](*arguments), flush=True)


def median_of(times, action, prepare=lambda: None):
    samples = []
    for _ in range(times):
        prepared = prepare()
        began = time.perf_counter()
        result = action(prepared)
        samples.append(time.perf_counter() - began)
        del result, prepared
    return statistics.median(samples)
