"""Where launches keep their logs, and the record by which `logs` finds them afterwards."""

import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs

from cluster.control.cluster import Cluster
from cluster.control.named import registry
from cluster.errors import ConfigError
from cluster.topology.names import TaskName

_FOLDERS_KEPT = 20
_KEPT_SECONDS = 86400


def _root() -> Path:
    return platformdirs.user_log_path("tfcluster")


def new_folder() -> str:
    """Folders go once they are a day old and there are enough newer ones."""
    root = _root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        for folder in sorted(root.glob("launch-*"))[:-_FOLDERS_KEPT]:
            if all(time.time() - log.stat().st_mtime > _KEPT_SECONDS for log in folder.glob("*")):
                shutil.rmtree(folder, ignore_errors=True)
        return tempfile.mkdtemp(prefix=time.strftime("launch-%Y%m%d-%H%M%S-"), dir=root)
    except OSError as error:
        raise ConfigError(f"cannot keep logs in {root} ({error.strerror}); give --log-dir") from None


def recorder(cluster: Cluster) -> Callable[[], None]:
    """A function that brings the record up to date. It is called often, since this process may be killed."""
    files: dict[TaskName, tuple[str, ...]] = {}

    def record() -> None:
        current = {name: task.log_files for name, task in cluster.state.tasks.items()}
        if not current.items() <= files.items():
            files.update(current)
            # A launch with a --log-dir runs even where this cannot be written.
            with contextlib.suppress(OSError):
                _root().mkdir(parents=True, exist_ok=True)
                (_root() / f"last-{cluster.name}.json").write_text(json.dumps(files))

    return record


def of_last_launch(name: str | None) -> dict[TaskName, list[str]] | None:
    """Each task's log files, for the last launch of that name, or of any."""
    if name is not None:
        registry.check_name(name)
    with contextlib.suppress(OSError, ValueError):
        latest = max(_root().glob(f"last-{name or '*'}.json"), key=lambda path: path.stat().st_mtime)
        return {TaskName(task): files for task, files in json.loads(latest.read_text()).items()}
    return None
