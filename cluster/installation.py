"""Where the installed TensorFlow lies, found without importing it."""

import functools
import importlib.util
import os
import sys

from cluster.errors import StartError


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
