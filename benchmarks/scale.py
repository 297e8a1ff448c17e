"""How time and memory grow with workers and with calls."""

import statistics
import time

import psutil

import cluster
from benchmarks.contenders.whole import MATRIX
from benchmarks.measure import OURS, rows


def family_memory():
    me = psutil.Process()
    return sum(process.memory_full_info().pss for process in (me, *me.children(recursive=True)))


def start_and_measure(count):
    began = time.perf_counter()
    with cluster.Cluster({"worker": count}) as running:
        client = running.connect()
        for task in running.tasks:
            client.op("MatMul", MATRIX, MATRIX, task=task).numpy()
        return time.perf_counter() - began, family_memory()


def workers():
    with cluster.keep_warm():
        start_and_measure(1)
        rounds = [{count: start_and_measure(count) for count in (1, 4, 16, 64)} for _ in range(3)]
    seconds = {count: statistics.median(run[count][0] / count for run in rounds) for count in (4, 16, 64)}
    memory = {
        count: statistics.median((run[count][1] - run[1][1]) / (count - 1) for run in rounds) for count in seconds
    }
    yield from rows(
        "Start and first op, for each of 64 workers", {OURS: seconds[64], "Of 4": seconds[4], "Of 16": seconds[16]}
    )
    for count in (4, 16):
        sizes = [f"{memory[size] / 1e6:.1f} MB" for size in (64, count)]
        yield (
            "Memory (PSS) of an extra worker, of 64",
            sizes[0],
            f"Of {count}",
            sizes[1],
            f"{memory[count] / memory[64]:.2f}x",
        )


def memory():
    with cluster.Cluster({"worker": 1}) as running:
        client = running.connect()
        matrix = client.tensor(MATRIX, "worker:0")
        processes = {"Client": psutil.Process(), "Worker": psutil.Process(running.tasks["worker:0"].pid)}
        samples = []
        for count in (5000, 100_000):
            for _ in range(count):
                client.op("MatMul", matrix, matrix).numpy()
            samples.append({name: process.memory_info().rss / 1e6 for name, process in processes.items()})
    for name in processes:
        before, after = (sample[name] for sample in samples)
        yield (
            f"{name} memory (RSS) after 100,000 ops and fetches",
            f"{after:.1f} MB",
            "Before",
            f"{before:.1f} MB",
            f"{after - before:+.1f} MB",
        )
