import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from lab import HOSTS, OWNER, await_port
from support import CLI, CONFIGS, cli, eventually, run, write

SIZES = {"alpha": 4, "beta": 2}
SHOW = ["--no-fork", "sh", "-c", "echo $(hostname) gpu=$CUDA_VISIBLE_DEVICES cpus=$SLURM_CPUS_ON_NODE"]
TRAIN = """
import os, pathlib, signal, sys, time, tensorflow as tf
def save(number, _):
    with open(f"signals-{os.environ['TFCLUSTER_RANK']}", "a") as seen:
        seen.write(signal.Signals(number).name)
    stopping.append(True)
stopping = []
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, save)
strategy = tf.distribute.MultiWorkerMirroredStrategy()
count = tf.function(lambda: strategy.reduce("SUM", strategy.run(lambda: tf.constant(1)), axis=None))
count()
pathlib.Path(f"ready-{os.environ['TFCLUSTER_RANK']}").touch()
while not stopping:
    time.sleep(0.05)
time.sleep(3)
# The workers still reach each other.
pathlib.Path(f"saved-{os.environ['TFCLUSTER_RANK']}").write_text(str(int(count())))
"""


@pytest.fixture(scope="module")
def slurm(lab):
    folder = Path("/run/slurm-lab")
    folder.mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(64))
    nodes = "\n".join(
        f"NodeName={name} NodeAddr={HOSTS[name]} CPUs={size} Gres=gpu:{size}" for name, size in SIZES.items()
    )
    # Any device file will do for a GPU that nothing uses.
    for index in range(4):
        os.mknod(folder / f"gpu{index}", 0o20666, os.makedev(1, 3))
    lines = (f"NodeName={name} Name=gpu File={folder}/gpu[0-{size - 1}]\n" for name, size in SIZES.items())
    (folder / "gres.conf").write_text("".join(lines))
    write(folder / "cgroup.conf", "CgroupPlugin=cgroup/v1\n")
    (folder / "slurm.conf").write_text(
        f"ClusterName=lab\nSlurmctldHost={os.uname().nodename.partition('.')[0]}({OWNER})\nSlurmUser=root\n"
        f"AuthInfo=socket={folder}/munge.sock\nStateSaveLocation={folder}\nSlurmdSpoolDir={folder}/%n\n"
        f"SlurmctldPidFile={folder}/controller.pid\nSlurmdPidFile={folder}/%n.pid\nSlurmdParameters=config_overrides\n"
        "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\nReturnToService=2\nMailProg=/bin/true\n"
        "GresTypes=gpu\nSelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\nSchedulerParameters=bf_interval=1\n"
        f"{nodes}\nPartitionName=all Nodes=alpha,beta Default=YES\n"
    )
    env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [
        f"--{name}={folder}/munge.{suffix}"
        for name, suffix in (("key-file", "key"), ("socket", "sock"), ("pid-file", "pid"), ("seed-file", "seed"))
    ]
    lab.daemon(None, "munged", "--foreground", "--force", *files)
    assert eventually((folder / "munge.sock").exists)
    lab.daemon(None, "slurmctld", "-D", env=env)
    await_port(OWNER, 6817)
    for name in ("alpha", "beta"):
        lab.daemon(name, "slurmd", "-D", "-N", name, env=env)

    def both_idle():
        return (
            subprocess.run(["sinfo", "-h", "-o", "%D %t"], env=env, capture_output=True, text=True).stdout == "2 idle\n"
        )

    assert eventually(both_idle, 60), (lab.folder / "daemons.log").read_text()[-3000:]
    return env


def test_scenarios_in_an_allocation(slurm):
    done = run(["salloc", "-N2", *CLI, "run", "--slurm", CONFIGS / "tour.yaml", CONFIGS / "faults.yaml"], env=slurm)
    assert done.stdout.count("PASSED") == 2


def test_training_in_a_batch_job_whose_owner_is_on_a_node(slurm, tmp_path):
    launch = [*CLI, "launch", "--slurm", "-j", "worker=2"]
    commands = [[*launch, "--no-fork", "hostname"], [*launch, str(CONFIGS / "programs/mirrored.py")]]
    script = " && ".join(map(shlex.join, commands))
    run(["sbatch", "-N2", "--wait", "-o", tmp_path / "out", "--wrap", script], env=slurm)
    output = (tmp_path / "out").read_text()
    assert "[worker:0] alpha" in output
    assert "[worker:1] beta" in output
    assert output.count('"ok": true') == 2


@pytest.mark.parametrize(
    ("cancel", "program", "place"),
    [
        ([], ["train.py"], ["--slurm"]),
        ([], ["--no-fork", "sh", "-c", "python train.py; true"], ["--slurm"]),
        ([], ["train.py"], []),
        (["--signal=USR1"], ["train.py"], ["--slurm"]),
        (["--signal=USR1", "--batch"], ["train.py"], ["--slurm"]),
    ],
    ids=["cancel", "wrapper", "one-node", "usr1", "usr1-to-the-launcher"],
)
def test_every_worker_finishes_a_save_of_three_seconds(slurm, tmp_path, cancel, program, place):
    write(tmp_path / "train.py", TRAIN)
    script = "exec " + shlex.join([*CLI, "launch", *place, "-j", "worker=2", *program])
    job = run(["sbatch", "--parsable", "-N2", "-o", "out", "--wrap", script], env=slurm, cwd=tmp_path).stdout.strip()
    assert eventually(lambda: len([*tmp_path.glob("ready-*")]) == 2, 90), (tmp_path / "out").read_text()
    run(["scancel", *cancel, job], env=slurm)
    assert eventually(lambda: not run(["squeue", "-h"], env=slurm).stdout, 25)
    assert [path.read_text() for path in tmp_path.glob("saved-*")] == ["2", "2"], (tmp_path / "out").read_text()
    assert [path.read_text() for path in tmp_path.glob("signals-*")] == ["SIGUSR1" if cancel else "SIGTERM"] * 2


@pytest.mark.parametrize(
    ("request_", "options", "wanted"),
    [
        ("-N2 --gpus=6", "-j worker=6 --gpus 1", "alpha:0 alpha:1 alpha:2 alpha:3 beta:0 beta:1"),
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1", "-j worker=4 --gpus 1", "alpha:0 alpha:1 beta:0 beta:1"),
        ("--gpus=4 --ntasks-per-gpu=1", "-j worker=2 --gpus 2", "alpha:0,1 alpha:2,3"),
        ("-N2 --gres=gpu:1", "-j worker=2 --gpus 1", "alpha:0 beta:0"),
        ("-n3 -c2", "-j worker=3", "alpha: alpha: beta:"),
    ],
)
def test_tasks_get_each_nodes_share(slurm, request_, options, wanted):
    env = slurm | ({"SRUN_CPUS_PER_TASK": "2"} if "-c2" in request_ else {})
    done = run(["salloc", *request_.split(), *CLI, "launch", "--slurm", *options.split(), *SHOW], env=env)
    places = sorted(re.findall(r"(\w+) gpu=(\S*) cpus=(\d+)", done.stdout))
    assert " ".join(f"{node}:{gpus}" for node, gpus, _ in places) == wanted
    if "-c2" in request_:
        assert {node: int(cpus) for node, _, cpus in places} == SIZES


def test_a_heterogeneous_job_is_refused_by_name(slurm):
    done = run(["salloc", "-N1", ":", "-N1", *CLI, "launch", "--slurm", "-j", "worker=2", *SHOW], 2, env=slurm)
    assert "heterogeneous" in done.stderr


def test_outside_an_allocation():
    assert "not inside a Slurm allocation" in cli("up", "--slurm", "-j", "worker=1", status=2).stderr
