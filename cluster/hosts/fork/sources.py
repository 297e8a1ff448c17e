"""Tells when what a fork server has imported is no longer what a new Python would import."""

import os
import site
import sys


def changed_at(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


def of_this_process() -> dict[str, int | None]:
    """An install changes the folder of the site packages, so of their files none need be looked at."""
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    settled = (*installed, os.path.dirname(os.__file__), *sys.modules["cluster"].__path__)
    # Not `getattr`, at which a lazy module would load.
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in _modules())
    editable = [file for file in files if isinstance(file, str) and not file.startswith(settled)]
    keras_settings = os.path.join(os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras"), "keras.json")
    return {os.path.abspath(path): changed_at(path) for path in (*installed, *editable, keras_settings)}


def _modules() -> list[object]:
    return [module for module in list(sys.modules.values()) if isinstance(module, type(sys))]
