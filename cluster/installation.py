"""Where the installed TensorFlow lies, found without importing it."""

import functools
import importlib.util
import os
import re
import sys

from cluster.errors import StartError
from cluster.version import __version__


def require_linux() -> None:
    if not sys.platform.startswith("linux"):
        raise StartError(f"tfcluster runs on Linux only, and this is {sys.platform}. Use a container or WSL.")


@functools.cache
def tensorflow_directory() -> str:
    require_linux()
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        raise StartError(f"TensorFlow is not installed for {sys.executable}. Run: pip install tensorflow")
    return os.path.dirname(spec.origin)


def versions() -> dict[str, str | None]:
    """What must be the same on all hosts of a cluster."""
    try:
        records = os.listdir(os.path.dirname(tensorflow_directory()))
    except StartError:
        records = []
    found = filter(
        None,
        (re.fullmatch(r"(?:tensorflow(?:_cpu|_cpu_aws)?|tf_nightly\w*)-(.+)\.dist-info", name) for name in records),
    )
    return {
        "tfcluster": __version__,
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "TensorFlow": next((match[1] for match in found), None),
    }


def network_identity() -> str:
    """Equal for two processes if they share a loopback interface."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read().strip() + os.readlink("/proc/self/ns/net")
