"""The names that new tasks and clients get, in a running cluster and in a scenario that is only checked."""

import difflib
import itertools
from collections.abc import Collection, Iterable

from cluster.errors import ConfigError, unknown
from cluster.topology.job import check_job_name
from cluster.topology.names import TaskName


class Numbering:
    """A job never uses an index twice."""

    def __init__(self, tasks: Iterable[TaskName]) -> None:
        self._next_index: dict[str, int] = {}
        self.take(tasks)

    def take(self, tasks: Iterable[TaskName]) -> None:
        for task in tasks:
            self._next_index[task.job] = max(self._next_index.get(task.job, 0), task.number + 1)

    def next_task(self, job: str, clients: Collection[TaskName]) -> TaskName:
        """A new job is fine, unless its name looks like a slip for one that exists."""
        check_job_name(job)
        jobs = self._next_index
        if job not in jobs and difflib.get_close_matches(job.lower(), [name.lower() for name in jobs], cutoff=0.75):
            raise ConfigError(unknown("job", job, jobs))
        task = _first_free(job, jobs.get(job, 0), clients)
        jobs[job] = task.number + 1
        return task


def client_name(wanted: TaskName | None, tasks: Collection[TaskName], clients: Collection[TaskName]) -> TaskName:
    if wanted in tasks:
        raise ConfigError(f"a client cannot be {wanted}: the cluster has a task of that name")
    return wanted or _first_free("client", 0, {*tasks, *clients})


def _first_free(job: str, start: int, taken: Collection[TaskName]) -> TaskName:
    return next(name for index in itertools.count(start) if (name := TaskName.of(job, index)) not in taken)
