"""Workers as plain `python` processes, each with a TF_CONFIG written by hand."""

import contextlib
import json
import os
import subprocess
import sys

import portpicker

HERE = ("127.0.0.1", [])


@contextlib.contextmanager
def workers(places, *words):
    """A place is a host and a command prefix. What still runs at the end is killed."""
    cluster = {"worker": [f"{host}:{portpicker.pick_unused_port()}" for host, _ in places]}
    processes = []
    try:
        for index, (_, prefix) in enumerate(places):
            tf_config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            processes.append(
                subprocess.Popen(
                    [*prefix, sys.executable, "-u", *map(str, words)],
                    env=os.environ | {"TF_CONFIG": tf_config},
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    text=True,
                )
            )
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
            process.stdout.close()


def run(places, *words):
    """Returns the first one's output."""
    with workers(places, *words) as processes:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
        assert not any(process.returncode for process in processes)
    return outputs[0]
