"""What each job is in a launch, and what each task is told of the others."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from cluster.errors import ConfigError, unknown
from cluster.topology import definitions
from cluster.topology.config import ClusterConfig
from cluster.topology.job import Gpus, Job
from cluster.topology.names import TaskName

GRACE_SECONDS, STALL_SECONDS = 30, 60
DISPATCHER, DATA_WORKER = TaskName("data_dispatcher:0"), "data_worker"
DATA_JOBS = (DISPATCHER.job, DATA_WORKER)
# TensorFlow's strategies refuse a cluster with any other job, and wait for an evaluator as if it were a server.
_TRAINING_JOBS = ("chief", "worker", "ps")
_EVALUATOR = "evaluator"
# In the order in which TensorFlow numbers replicas.
_REPLICA_JOBS = ("chief", "worker")


@dataclass(frozen=True)
class Roles:
    """A job that is neither served, a side-car nor the data service does the run's *work*.

    `gpus`, if set, is how many each of those tasks gets.
    """

    served: frozenset[str] = frozenset()
    sidecars: frozenset[str] = frozenset()
    data_workers: int = 0
    gpus: int | None = None

    @classmethod
    def of(
        cls,
        config: ClusterConfig,
        serve: Iterable[str] = (),
        sidecar: Iterable[str] = (),
        data_workers: int = 0,
        gpus: int | None = None,
    ) -> Roles:
        """From the config's settings and the options of a launch."""

        def chosen(key: str, given: Iterable[str]) -> frozenset[str]:
            for job in given:
                if job not in config.jobs:
                    raise ConfigError(unknown("job", job, config.jobs), key)
            return frozenset([*given, *(name for name, job in config.jobs.items() if getattr(job, key))])

        if data_workers and (taken := config.jobs.keys() & set(DATA_JOBS)):
            raise ConfigError(f"the data service needs the job name {min(taken)!r} for itself", "data_service")
        return cls(chosen("serve", serve), chosen("sidecar", sidecar), data_workers, gpus)

    @property
    def data_tasks(self) -> list[TaskName]:
        workers = [TaskName.of(DATA_WORKER, index) for index in range(self.data_workers)]
        return [DISPATCHER, *workers] if workers else []

    def is_data_service(self, job: str) -> bool:
        return bool(self.data_workers) and job in DATA_JOBS

    def runs_program(self, job: str) -> bool:
        return job not in self.served and not self.is_data_service(job)

    def does_work(self, job: str) -> bool:
        return self.runs_program(job) and job not in self.sidecars

    def works_in_step(self, job: str) -> bool:
        return self.does_work(job) and job not in ("ps", _EVALUATOR)

    def is_known_to_others(self, job: str) -> bool:
        """Whether the others must start again when it changes. Data workers sign on by themselves."""
        return job not in self.sidecars and not (self.is_data_service(job) and job == DATA_WORKER)

    def gpus_of(self, name: str, job: Job) -> Gpus:
        return Gpus(self.gpus) if self.gpus is not None and self.does_work(name) else job.gpus

    def peers(self, task: TaskName, tasks: Collection[TaskName]) -> list[TaskName]:
        """The tasks in a program's TF_CONFIG, itself included."""
        uses_strategy = task.job in (*_TRAINING_JOBS, _EVALUATOR) and any(one.job in _REPLICA_JOBS for one in tasks)

        def is_listed(job: str) -> bool:
            if job in self.sidecars or self.is_data_service(job):
                return False
            return job in self.served or job in _TRAINING_JOBS or not (uses_strategy or job == _EVALUATOR)

        return [other for other in tasks if other.job == task.job or is_listed(other.job)]

    def tf_config(self, task: TaskName, addresses: definitions.Addresses, passed_on: dict[str, Any]) -> dict[str, Any]:
        """Indices close up after a `remove`, since strategies count on 0, 1, 2 and so on."""
        names = without_gaps(self.peers(task, addresses))
        return definitions.tf_config({new: addresses[old] for old, new in names.items()}, names[task], passed_on)

    def variables(self, task: TaskName, addresses: definitions.Addresses, attempt: int) -> dict[str, str]:
        """What a program gets beside its TF_CONFIG. `addresses` are those at which others reach each task."""
        ranked = sorted((other for other in addresses if self.does_work(other.job)), key=_rank_order(addresses))
        variables = {
            "TFCLUSTER_TASK": task,
            "TFCLUSTER_RANK": ranked.index(task) if task in ranked else -1,
            "TFCLUSTER_SIZE": len(ranked),
            "TFCLUSTER_ATTEMPT": attempt,
            "TFCLUSTER_CLUSTER": json.dumps(definitions.cluster_dict(addresses)),
        }
        if self.data_workers:
            variables["TFCLUSTER_DATA_SERVICE"] = f"grpc://{addresses[DISPATCHER]}"
        return {name: str(value) for name, value in variables.items()}

    def dtensor_variables(self, task: TaskName, addresses: definitions.Addresses) -> dict[str, str]:
        """DTensor has one job of equals: the chief and the workers, or else the task's own job."""
        jobs = _REPLICA_JOBS if task.job in _REPLICA_JOBS else (task.job,)
        clients = [other for other in addresses if other.job in jobs and self.does_work(other.job)]
        if task not in clients:
            return {}
        clients.sort(key=_rank_order(addresses))
        return {
            "DTENSOR_CLIENT_ID": str(clients.index(task)),
            "DTENSOR_NUM_CLIENTS": str(len(clients)),
            "DTENSOR_JOB_NAME": clients[-1].job,
            "DTENSOR_JOBS": ",".join(addresses[client] for client in clients),
        }


def _rank_order(tasks: Iterable[TaskName]) -> Any:
    jobs = {job: place for place, job in enumerate(dict.fromkeys([*_REPLICA_JOBS, *(task.job for task in tasks)]))}
    return lambda task: (jobs[task.job], task.number)


def without_gaps(tasks: Iterable[TaskName]) -> dict[TaskName, TaskName]:
    """Each task's name once the indices of its job run from 0."""
    by_job = definitions.by_job(dict.fromkeys(tasks, ""))
    return {
        TaskName.of(job, old): TaskName.of(job, new)
        for job, indices in by_job.items()
        for new, old in enumerate(indices)
    }


def serves_by_convention(job: str, tasks: Iterable[TaskName]) -> bool:
    """Under ParameterServerStrategy, only the chief does more than serve."""
    return job == "ps" or (job == "worker" and {"chief", "ps"} <= {task.job for task in tasks})


def without_sidecars(
    config: ClusterConfig, addresses: definitions.Addresses, task: TaskName | None
) -> definitions.Addresses:
    """For a TF_CONFIG that is made outside a launch."""
    hidden = Roles.of(config).sidecars - {task.job if task else ""}
    return {name: address for name, address in addresses.items() if name.job not in hidden}
