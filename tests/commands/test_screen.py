"""What a launch shows of its programs' output, and `breakpoint()`."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest
from support import CLI, background, cli, write

from cluster.control import logs

pytestmark = pytest.mark.slow

BAR = """
import os, sys, time
while not os.path.exists("stop"):
    print(f"\\rat {time.time()}", end="", file=sys.stderr, flush=True)
    time.sleep(0.05)
print("\\rdone", file=sys.stderr)
"""
BREAK = """
import os
mine = int(os.environ["TFCLUSTER_RANK"]) + 40
print("before", end="")
breakpoint()
mine += 1
print("ends with", mine)
"""


def test_a_bar_is_seen_in_a_pipe_while_it_runs(tmp_path):
    command = [*CLI, "launch", "-j", "a=1", "--no-fork", write(tmp_path / "bar.py", BAR)]
    with background(command, cwd=tmp_path, stderr=subprocess.STDOUT) as launch:
        assert re.fullmatch(r"\[a:0\] at [\d.]+\n", launch.stdout.readline())
        (tmp_path / "stop").touch()
        assert "[a:0] done\n" in launch.stdout.read()


def test_bars_are_redrawn_in_place_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [*CLI, "launch", "-j", "a=2", "--no-fork", write(tmp_path / "bar.py", BAR)]
    with open(ours, "rb", 0) as terminal, subprocess.Popen(command, cwd=tmp_path, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        while min(shown.count(b"[a:0] at"), shown.count(b"[a:1] at")) < 5:
            shown += terminal.read(4096)
        (tmp_path / "stop").touch()
        with contextlib.suppress(OSError):
            while True:
                shown += terminal.read(4096)
    screen = []
    for line in shown.decode().splitlines():
        del screen[len(screen) - line.count("\x1b[A\x1b[2K") :]
        screen.append(line.replace("\x1b[A\x1b[2K", ""))
    assert sorted(line for line in screen if line.startswith("[")) == ["[a:0] done", "[a:1] done"]


def test_timestamps_and_only_some_tasks():
    options = ["-j", "a=2,b=1,c=1", "--timestamps", "--only", "a:1", "--only", "b"]
    lines = sorted(line[13:] for line in cli("launch", *options, "--no-fork", "echo", "hi").stdout.splitlines())
    assert lines == ["[a:1] hi", "[b:0] hi"]
    assert "a:7" in cli("launch", "-j", "a=2", "--only", "a:7", "--no-fork", "true", status=2).stderr


def test_tensorflows_chatter_stays_in_the_log(tmp_path):
    source = "import sys, tensorflow as tf\ntf.distribute.MultiWorkerMirroredStrategy()\nprint('mine', file=sys.stderr)"
    said = cli("launch", "-j", "worker=2", "--log-dir", tmp_path, write(tmp_path / "job.py", source)).stderr
    assert sorted(line for line in said.splitlines() if line.startswith("[")) == ["[worker:0] mine", "[worker:1] mine"]
    assert len((tmp_path / "worker-0.1.log").read_text().splitlines()) > 1


@pytest.mark.parametrize(
    "line",
    [
        "E0000 00:00:1799074109.116735   29449 base_collective_executor.cc:203] BaseCollectiveExecutor::StartAbort",
        "E0000 00:00:1799074109.116735   29449 export.cc:57] failed",
        "CUDA out of memory",
    ],
)
def test_a_real_error_is_not_chatter(line):
    assert not logs.is_chatter(line)


@pytest.mark.parametrize(
    "program", [["--no-fork"], ["--only", "a:0", "--no-fork", sys.executable]], ids=["script", "command"]
)
def test_each_task_gets_its_turn_in_pdb(tmp_path, program):
    commands = "p mine\nmine = 100\nc\np mine\nn\nc\n"
    shown = cli("launch", "-j", "a=2", *program, write(tmp_path / "job.py", BREAK), input=commands).stdout
    turns = re.findall(r"\[(a:\d)\] \(Pdb\) (.*)", shown)
    first, second = turns[0][0], turns[-1][0]
    assert turns == list(zip([first] * 3 + [second] * 3, commands.splitlines(), strict=True)) and first != second
    assert "[a:0] 40\n" in shown and "[a:1] 41\n" in shown and f"[{first}] ends with 101\n" in shown
    assert "[a:0] before\n" in shown and "tfcluster: debugger" not in shown


def test_with_no_input_or_no_terminal_the_program_goes_on(start, tmp_path):
    script = write(tmp_path / "job.py", BREAK)
    assert "ends with 41" in cli("launch", "-j", "a=1", script, stdin=subprocess.DEVNULL).stdout
    running = start({"a": 1})
    running.launch(script, fork=False, output=None).wait()
    assert "breakpoint() is skipped" in running.logs("a:0")
