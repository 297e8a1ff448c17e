"""How an agent is started on another machine."""

import os
import shlex
import sys
from typing import NamedTuple

from cluster.topology.config import HostConfig

AGENT = ("-P", "-m", "cluster.hosts.remote.agent")


class Reach(NamedTuple):
    """`share` is how many tasks the host takes for each that a host with a share of 1 takes."""

    host: HostConfig
    command: list[str]
    share: int = 1


def by_ssh(host: HostConfig) -> Reach:
    """The user's own client and config. In batch mode a host whose key is unknown fails, rather than prompts."""
    python = host.python or sys.executable
    # The remote shell gets one line, in which only a leading ~/ may mean anything.
    quoted = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
    client = shlex.split(os.environ.get("TFCLUSTER_SSH") or "ssh")
    return Reach(host, [*client, "-T", "-o", "BatchMode=yes", "--", host.name, " ".join((quoted, *AGENT))])
