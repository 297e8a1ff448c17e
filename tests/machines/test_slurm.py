import os
import shlex
import subprocess
from pathlib import Path

import pytest
from lab import HOSTS, OWNER, await_port
from support import CLI, CONFIGS, cli, eventually, run, write


@pytest.fixture(scope="module")
def slurm(lab):
    folder = Path("/run/slurm-lab")
    folder.mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(64))
    nodes = "\n".join(f"NodeName={name} NodeAddr={HOSTS[name]} CPUs=2" for name in ("alpha", "beta"))
    write(folder / "cgroup.conf", "CgroupPlugin=cgroup/v1\n")
    (folder / "slurm.conf").write_text(
        f"ClusterName=lab\nSlurmctldHost={os.uname().nodename.partition('.')[0]}({OWNER})\nSlurmUser=root\n"
        f"AuthInfo=socket={folder}/munge.sock\nStateSaveLocation={folder}\nSlurmdSpoolDir={folder}/%n\n"
        f"SlurmctldPidFile={folder}/controller.pid\nSlurmdPidFile={folder}/%n.pid\nSlurmdParameters=config_overrides\n"
        "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\nReturnToService=2\nMailProg=/bin/true\n"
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


def test_outside_an_allocation():
    assert "not inside a Slurm allocation" in cli("up", "--slurm", "-j", "worker=1", status=2).stderr
