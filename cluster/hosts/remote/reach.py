"""The commands that start an agent on another machine."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys

from cluster.errors import ConfigError, StartError
from cluster.topology.config import HostConfig

_AGENT = ("-P", "-m", "cluster.hosts.remote.agent")
_SCONTROL_SECONDS = 30


def ssh_command(host: HostConfig) -> list[str]:
    """The user's own client and config. In batch mode a host whose key is unknown fails, rather than prompts."""
    python = host.python or sys.executable
    # The remote shell gets one line, in which only a leading ~/ may mean anything.
    quoted = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
    client = shlex.split(os.environ.get("TFCLUSTER_SSH") or "ssh")
    return [*client, "-T", "-o", "BatchMode=yes", "--", host.name, " ".join((quoted, *_AGENT))]


def srun_command(host: HostConfig) -> list[str]:
    # The step shares the node with the job's other steps, and may use all of the job's CPUs there.
    placement = ("--nodes=1", "--ntasks=1", f"--nodelist={host.name}", "--overlap", "--cpu-bind=none")
    return ["srun", "--job-name=tfcluster", "--quiet", *placement, host.python or sys.executable, *_AGENT]


def slurm_hosts(settings: list[HostConfig]) -> list[HostConfig]:
    """The nodes of this allocation. An entry of `settings` with a node's name gives its python or address."""
    if not (nodes := os.environ.get("SLURM_JOB_NODELIST")):
        raise ConfigError("this is not inside a Slurm allocation (SLURM_JOB_NODELIST is not set); use salloc or sbatch")
    addresses = dict(re.findall(r"NodeName=(\S+).*?NodeAddr=(\S+)", _scontrol("--oneliner", "show", "node", nodes)))
    given = {host.name: host for host in settings}
    hosts = [given.get(name, HostConfig(name)) for name in _scontrol("show", "hostnames", nodes).split()]
    return [HostConfig(host.name, host.python, host.address or addresses.get(host.name, host.name)) for host in hosts]


def _scontrol(*arguments: str) -> str:
    try:
        done = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, timeout=_SCONTROL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartError(f"scontrol did not run: {error}") from None
    if done.returncode:
        raise StartError(f"scontrol failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout
