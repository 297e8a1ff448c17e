"""The nodes of a Slurm allocation, and the step that runs an agent on each."""

import os
import re
import subprocess
import sys

from cluster.errors import ConfigError, StartError
from cluster.hosts.remote.reach import AGENT, Reach
from cluster.topology.config import HostConfig

_SCONTROL_SECONDS = 30
# srun would take these, which describe the whole job, as the request of a step with one task.
_JOBS_REQUEST = re.compile(
    r"S(LURM|RUN)_(GPUS(_PER_\w+)?|GRES|GPU_BIND|CPUS_PER_(TASK|GPU)|TRES_(PER_TASK|BIND)|NTASKS_PER_\w+|MEM_PER_GPU)"
)


def nodes(settings: list[HostConfig]) -> list[Reach]:
    """An entry of `settings` with a node's name gives its python or address."""
    if any(name.startswith(("SLURM_HET_SIZE", "SLURM_JOB_NODELIST_HET_GROUP_")) for name in os.environ):
        raise ConfigError("this is a heterogeneous Slurm job, which is not supported; ask for all nodes in one request")
    if not (listed := os.environ.get("SLURM_JOB_NODELIST")):
        raise ConfigError("this is not inside a Slurm allocation (SLURM_JOB_NODELIST is not set); use salloc or sbatch")
    addresses = dict(re.findall(r"NodeName=(\S+).*?NodeAddr=(\S+)", _scontrol("--oneliner", "show", "node", listed)))
    names, given = _names_in(listed), {host.name: host for host in settings}
    shares = _per_node("SLURM_TASKS_PER_NODE", names) or _per_node("SLURM_JOB_CPUS_PER_NODE", names)
    gpus = _gpus_by_node()
    reaches = []
    for name in names:
        own = given.get(name, HostConfig(name))
        host = HostConfig(name, own.python, own.address or addresses.get(name, name))
        reaches.append(Reach(host, _srun(host, gpus), shares.get(name, 1)))
    return reaches


def _srun(host: HostConfig, gpus: dict[str, int]) -> list[str]:
    """The step shares the node with the job's other steps, and gets all that the job has there."""
    forget = [f"--unset={name}" for name in os.environ if _JOBS_REQUEST.fullmatch(name)]
    placement = ["--nodes=1", "--ntasks=1", f"--nodelist={host.name}", "--overlap", "--cpu-bind=none"]
    if gpus:
        # Only --gpus overrides a job's own --gpus, which the step inherits even without the variable.
        placement.append(f"--gpus={gpus[host.name]}" if host.name in gpus else "--gres=none")
    return [
        "env",
        *forget,
        "srun",
        "--job-name=tfcluster",
        "--quiet",
        *placement,
        host.python or sys.executable,
        *AGENT,
    ]


def _per_node(variable: str, names: list[str]) -> dict[str, int]:
    """From a list like `4(x2),1`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(variable, ""))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    return dict(zip(names, counts, strict=True)) if len(counts) == len(names) else {}


def _gpus_by_node() -> dict[str, int]:
    """No variable gives them for another node."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return {}
    gpus: dict[str, int] = {}
    for listed, resources in re.findall(
        r"\bNodes=(\S+) CPU_IDs=.*GRES=(\S+)", _scontrol("--details", "show", "job", job)
    ):
        if count := sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)(?=[(,]|$)", resources))):
            gpus |= dict.fromkeys(_names_in(listed), count)
    return gpus


def _names_in(listed: str) -> list[str]:
    return _scontrol("show", "hostnames", listed).split()


def _scontrol(*arguments: str) -> str:
    try:
        done = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, timeout=_SCONTROL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartError(f"scontrol did not run: {error}") from None
    if done.returncode:
        raise StartError(f"scontrol failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout
