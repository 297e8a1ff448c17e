"""Reads a user's TF_CONFIG."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from cluster.errors import ConfigError, unknown, within
from cluster.topology.fields import convert, mapping
from cluster.topology.names import TaskName

_NOT_PASSED_ON = ("cluster", "$schema")


def lists_addresses(section: object, config_keys: Collection[str]) -> bool:
    """Whether what stands under `cluster` is a TF_CONFIG's jobs, and not a config's settings."""
    if not isinstance(section, Mapping) or section.keys() & {"jobs", "job"} or section.keys() <= set(config_keys):
        return False
    return any(
        isinstance(tasks, list)
        or (isinstance(tasks, str) and ":" in tasks)
        or (isinstance(tasks, Mapping) and all(str(index).isdigit() for index in tasks))
        for tasks in section.values()
    )


def jobs_of(section: Mapping[str, Any]) -> dict[str, Any]:
    for job, tasks in section.items():
        if not isinstance(tasks, list | tuple | Mapping) and ":" not in str(tasks):
            raise ConfigError('in a TF_CONFIG, a job is a list of addresses, such as ["localhost:2222"]', job)
    return {job: tasks.split(",") if isinstance(tasks, str) else tasks for job, tasks in section.items() if tasks != []}


def beside_the_cluster(root: Mapping[str, Any]) -> dict[str, Any]:
    """What programs are to get as it is. Each one's own type and index take the place of those in `task`."""
    rest = {key: value for key, value in root.items() if key not in _NOT_PASSED_ON}
    # A list is a scenario's steps; a number is the program's.
    if isinstance(rest.get("steps"), list):
        del rest["steps"]
    try:
        plain: dict[str, Any] = json.loads(json.dumps(rest))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"a TF_CONFIG holds only what JSON can: {error}") from None
    return plain


def check_task(task: object, tasks: Collection[TaskName]) -> None:
    """Refuse a `task` with which TensorFlow would fail or hang."""
    fields = mapping(task)
    if "type" not in fields and "index" not in fields:
        return
    for key in ("type", "index"):
        if fields.get(key) is None:
            raise ConfigError(f"the key {key!r} is missing")
    with within("index"):
        job, index = str(fields["type"]), convert(fields["index"], int)
    indices = [name.number for name in tasks if name.job == job]
    # TensorFlow lets an evaluator stand outside the cluster.
    if not indices and job != "evaluator":
        raise ConfigError(f"not in the cluster: {unknown('job', job, {name.job: None for name in tasks})}", "type")
    if indices and index not in indices:
        choices = ", ".join(map(str, indices)) if len(indices) <= 20 else f"{indices[0]} to {indices[-1]}"
        raise ConfigError(f"{job}:{index} is not in the cluster; choose an index from {choices}", "index")
