"""A drill by hand: for each of its runs, start the workers, kill them at a line, and start them again."""

import json
import os
import subprocess
import sys
import tempfile

import portpicker


def start(script, folder):
    cluster = {"worker": [f"127.0.0.1:{portpicker.pick_unused_port()}" for _ in range(2)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)]
    words = [sys.executable, "-u", script, folder]
    return [subprocess.Popen(words, env=os.environ | {"TF_CONFIG": text}, stdout=subprocess.PIPE) for text in configs]


script, *kills_by_run = sys.argv[1:]
for kills in map(int, kills_by_run):
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(kills):
            workers = start(script, folder)
            for _ in range(6):
                workers[0].stdout.readline()
            for worker in workers:
                worker.kill()
                worker.communicate()
        for worker in start(script, folder):
            worker.communicate()
            assert worker.returncode == 0
