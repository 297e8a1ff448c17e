import contextlib
import gc
import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from cluster import RemoteError

ROOT = Path(__file__).parent.parent
CONFIGS = ROOT / "configs"
CLI = [sys.executable, str(ROOT / "cli.py")]
M = [[1.0, 2.0], [3.0, 4.0]]
MM = [[7, 10], [15, 22]]


def eventually(condition, seconds=20):
    give_up = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < give_up:
        time.sleep(0.01)
    return result


def run(command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=110, **options)
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def cli(*arguments, **options):
    return run([*CLI, *arguments], **options)


def python(source, *arguments, **options):
    return run([sys.executable, "-c", textwrap.dedent(source), *arguments], **options)


def write(path, text):
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


@contextlib.contextmanager
def background(command, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def up(*arguments):
    """A foreground `tfcluster up`, and what it printed."""
    with background([*CLI, "up", "--json", *arguments]) as process:
        yield process, json.loads(process.stdout.readline())


@contextlib.contextmanager
def raises(*codes, match=None):
    with pytest.raises(RemoteError, match=match) as caught:
        yield caught
    assert caught.value.code in codes, caught.value


def port_of(address):
    return int(address.rpartition(":")[2])


def listening_ports():
    return {entry.laddr.port for entry in psutil.net_connections("tcp") if entry.status == psutil.CONN_LISTEN}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def new_queue(client, task, **attrs):
    return client.op("FIFOQueueV2", task=task, attrs={"component_types": ["float32"], **attrs})


def dequeue(client, queue):
    return client.op("QueueDequeueV2", queue, attrs={"component_types": ["float32"]})


def enqueue(client, queue, value):
    client.op("QueueEnqueueV2", queue, [np.float32(value)])


def keeps_no_memory(pid, cycle, size, seconds=20):
    """Whether a process gives back, or uses again, the `size` bytes that each `cycle` has it take.

    With oneDNN on, TensorFlow keeps freed tensors in a pool, so only growth over many cycles shows a leak.
    """
    process = psutil.Process(pid)
    before = process.memory_info().rss
    for _ in range(10):
        cycle()
        gc.collect()
        # Frees follow within moments. The next cycle must not begin before them, or the pool would grow.
        time.sleep(0.12)
    return eventually(lambda: process.memory_info().rss < before + 5 * size, seconds)
