"""doctor and completion."""

import os
import platform
import time
from collections.abc import Callable

import click

from cluster.commands.main import COULD_NOT_START
from cluster.control.cluster import Cluster
from cluster.errors import ClusterError, RemoteError
from cluster.installation import tensorflow_directory

_TESTED = (2, 22)


def _tensorflow(_: Cluster) -> str:
    from cluster.native.library import api

    version = api.TF_Version().decode()
    release = tuple(map(int, version.split(".")[:2]))
    if release < _TESTED:
        raise ClusterError(f"{version} is too old; install {_TESTED[0]}.{_TESTED[1]}")
    return f"{version} in {tensorflow_directory()}" + (" (newer than the one tested)" if release > _TESTED else "")


def _guard(cluster: Cluster) -> str:
    # Each start proves it on its servers, or refuses.
    cluster.start()
    return "real servers turned a stranger away"


def _cluster(cluster: Cluster) -> str:
    began = time.monotonic()
    client = cluster.connect(timeout=20)
    answer = client.op("Mul", client.tensor(6, "worker:0"), 7, task="worker:1").numpy()
    if answer != 42:
        raise ClusterError(f"6 times 7 gave {answer}")
    return f"two workers ran an op in {time.monotonic() - began:.2f} s"


def _graph_pass(cluster: Cluster) -> str:
    client = cluster.connect(timeout=20)
    try:
        with cluster.fail_graph_pass("worker:0"):
            client.function(lambda: client.op("Timestamp", task="worker:0"))()
    except RemoteError:
        return "fail_graph_pass works"
    raise ClusterError("the function did not fail")


def _names(_: Cluster) -> str:
    from cluster.control.named import registry

    return f"{len(registry.running())} running, recorded in {registry.folder()}"


_CHECKS: tuple[tuple[str, Callable[[Cluster], str], bool], ...] = (
    ("TensorFlow", _tensorflow, True),
    ("Only you get in", _guard, True),
    ("Cluster", _cluster, True),
    ("Graph pass", _graph_pass, False),
    ("Named clusters", _names, False),
)


@click.command()
def doctor() -> int:
    """Check this machine and the installed TensorFlow."""
    cores = len(os.sched_getaffinity(0))
    machine = f"{platform.python_version()} on {platform.system()} {platform.machine()}, {cores} cores"
    click.echo(f"{click.style('  ok', fg='green')} Python: {machine}")
    cluster = Cluster({"worker": 2})
    try:
        for title, check, is_essential in _CHECKS:
            try:
                click.echo(f"{click.style('  ok', fg='green')} {title}: {check(cluster)}")
            except ClusterError as error:
                click.echo(f"{click.style('FAIL' if is_essential else 'warn', fg='red')} {title}: {error}")
                if is_essential:
                    return COULD_NOT_START
    finally:
        cluster.stop()
    return 0


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> int:
    """Print a completion script. In bash: eval "$(tfcluster completion bash)"."""
    from click.shell_completion import shell_complete

    return shell_complete(
        click.get_current_context().find_root().command, {}, "tfcluster", "_TFCLUSTER_COMPLETE", f"{shell}_source"
    )


COMMANDS = (doctor, completion)
