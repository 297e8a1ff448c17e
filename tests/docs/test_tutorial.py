"""Follows the tutorial in an empty folder, and compares what it shows with what comes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, run

pytestmark = [pytest.mark.docs, pytest.mark.timeout(300)]
BLOCK = re.compile(r"(?:as `([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.S | re.M)
# Ports, pids, times, sizes, the names of log folders, and the moments of a drill.
VARYING = re.compile(
    r"[\d.]+ ?(?:ms|s|MB|%)(?!\w)|(?<=logs are in ).*|(?<=recovered:).*|(?<=pid )\d+|(?<=127.0.0.1:)\d+( +\d+)?"
)


def steady(text):
    return [line.split() for line in VARYING.sub("", text).strip().splitlines()]


def test_the_tutorial(tmp_path):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    blocks = BLOCK.findall((ROOT / "docs/tutorial.md").read_text())
    session = "".join(text for _, language, text in blocks if language == "pycon")
    for file, language, text in blocks:
        if file:
            (tmp_path / file).write_text(text)
        elif language == "pycon" and session:
            (tmp_path / "session.txt").write_text(session)
            run([sys.executable, "-m", "doctest", "-o", "ELLIPSIS", "session.txt"], cwd=tmp_path)
            session = ""
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$\n].*\n|\n)*)", text, re.M):
                done = subprocess.run(
                    command,
                    shell=True,
                    cwd=tmp_path,
                    env=env,
                    text=True,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                )
                assert (done.returncode, steady(done.stdout)) == (0, steady(shown)), done.stdout
    alone = run([sys.executable, "train.py", "backup"], cwd=tmp_path).stdout.splitlines()[-1]
    assert f"[worker:0] {alone}\n" in (ROOT / "docs/tutorial.md").read_text()
