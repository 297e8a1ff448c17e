"""No test has a real GPU. A stand-in for nvidia-smi lists four, and the tests look at what each task is given."""

import os

import pytest
from support import cli, write

from cluster import ProgramError, StartError

SHOW = ["-c", 'echo "$CUDA_VISIBLE_DEVICES/$TF_FORCE_GPU_ALLOW_GROWTH"']


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(count):
        lines = "".join(f"echo 'GPU {index}: Model (UUID: GPU-{index}abc)'\n" for index in range(count))
        write(tmp_path / "nvidia-smi", f"#!/bin/sh\n{lines}").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    install(4)
    return install


def given(running, **options):
    running.launch("sh", SHOW, fork=False, output=None, **options).wait()
    return [running.logs(task).splitlines()[-1] for task in running.tasks]


def test_own_gpus_are_nobody_elses_and_shared_ones_grow(install, start):
    running = start({"worker": {"tasks": 2, "gpus": 1}, "ps": {"tasks": 2, "gpus": [0, "GPU-2abc"]}})
    assert given(running) == ["1/", "3/", "0,GPU-2abc/true", "0,GPU-2abc/true"]
    with pytest.raises(StartError, match="worker:2 wants 1 GPU of its own, but this machine has 4 GPUs, of which"):
        running.add("worker")
    assert running.replace("worker:0").state == "running"


def test_the_option_is_for_tasks_that_do_the_work_and_for_one_launch(install, start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
    running = start({"worker": 2, "ps": 1})
    with pytest.raises(StartError, match="worker:1 wants 2 GPUs"):
        running.launch("true", fork=False, gpus=2, serve="ps")
    assert {task.state for task in running.tasks.values()} == {"running"}
    assert given(running, gpus=1, serve="ps")[:2] == ["3/", "1/"]
    assert given(running) == ["/"] * 3


def test_unused_gpus_are_mentioned_and_absent_ones_refused(install):
    launch = ["launch", "-j", "worker=2", "--no-fork"]
    assert "unused: 4 of the 4 GPUs on this machine; --gpus" in cli(*launch, "true").stderr
    assert "GPU" not in cli(*launch, "--gpus", 2, "true").stderr
    install(0)
    assert "GPU" not in cli(*launch, "true").stderr
    assert "this machine has no GPU" in cli(*launch, "--gpus", 1, "true", status=3).stderr


def test_a_program_does_not_fall_back_to_the_cpu(install, start, monkeypatch):
    def compute():
        import tensorflow as tf

        return float(tf.constant(1.0))

    # No driver knows this one.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-0abc")
    with pytest.raises(ProgramError, match="TensorFlow finds none, and would run on the CPU"):
        start({"worker": 1}).launch(compute, gpus=1, output=None).wait()


def test_in_process_tasks_cannot_have_different_gpus(install, start):
    with pytest.raises(StartError, match="worker:0 and worker:1 cannot have different GPUs"):
        start({"worker": {"tasks": 2, "gpus": 1}}, in_process=True)
