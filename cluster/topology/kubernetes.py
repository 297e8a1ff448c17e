"""A cluster as Kubernetes objects: an Indexed Job for each job, a headless Service and a NetworkPolicy."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cluster.errors import ConfigError
from cluster.topology.config import ClusterConfig
from cluster.topology.definitions import SERVER_SCRIPT, Addresses
from cluster.topology.names import TaskName
from cluster.topology.roles import Roles

DEFAULT_PORT = 2222
DEFAULT_MEMORY = "2Gi"
_DNS_LABEL = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?")
_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_INDEX = "$(TFCLUSTER_TASK_INDEX)"
_ALWAYS_RESTART = 2**31 - 1
_SERVER = ("python", "-c", SERVER_SCRIPT)
# A pod that is evicted, preempted or drained is made again, and that uses up no restart.
_IGNORE_EVICTIONS = {
    "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
}


@dataclass(frozen=True)
class Manifest:
    """`command` runs on the jobs that name no program and are not served. Without one, those get plain servers.

    `cpu` and `memory` are for jobs that request none.
    """

    config: ClusterConfig
    roles: Roles
    name: str
    image: str
    command: Sequence[str]
    grace: float
    max_restarts: int
    cpu: str | None
    memory: str

    def objects(self) -> list[dict[str, Any]]:
        if not re.fullmatch(r"\S+", self.image):
            raise ConfigError(f"{self.image!r} is not the name of an image")
        addresses, own_pods = self._addresses(), {"podSelector": {"matchLabels": self._labels}}
        policy = {**own_pods, "policyTypes": ["Ingress"], "ingress": [{"from": [own_pods]}]}
        service = {"clusterIP": "None", "selector": self._labels, "publishNotReadyAddresses": True}
        # The policy comes first, so that no pod is ever open.
        return [
            self._object("networking.k8s.io/v1", "NetworkPolicy", self.name, policy),
            self._object("v1", "Service", self.name, service),
            *(
                self._object("batch/v1", "Job", self._name_of(job), self._job(job, addresses))
                for job in self.config.jobs
            ),
        ]

    @property
    def _labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/managed-by": "tfcluster", "app.kubernetes.io/instance": self.name}

    def _name_of(self, job: str) -> str:
        return f"{self.name}-{job.lower().replace('_', '-')}"

    def _object(self, version: str, kind: str, name: str, spec: dict[str, Any]) -> dict[str, Any]:
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": self._labels}, "spec": spec}

    def _addresses(self) -> Addresses:
        names, addresses = [self._name_of(job) for job in self.config.jobs], {}
        for name, (job, settings) in zip(names, self.config.jobs.items(), strict=True):
            if list(settings.tasks) != list(range(len(settings.tasks))):
                raise ConfigError(f"the job {job!r} has gaps in its indices, and an Indexed Job counts without any")
            if names.count(name) > 1:
                raise ConfigError(f"two jobs would both be named {name}")
            for index, address in settings.tasks.items():
                for label in (self.name, f"{name}-{index}"):
                    if not _DNS_LABEL.fullmatch(label):
                        raise ConfigError(f"{label!r} cannot be a host name: use up to 63 small letters, digits and -")
                addresses[TaskName.of(job, index)] = f"{name}-{index}.{self.name}:{address.port or DEFAULT_PORT}"
        return addresses

    def _command_of(self, name: str) -> Sequence[str]:
        job = self.config.jobs[name]
        own = ["python", job.script] if job.script else ["python", "-m", job.module] if job.module else job.command
        command = own or self.command
        return [*command, *job.args] if command and self.roles.runs_program(name) else _SERVER

    def _job(self, name: str, addresses: Addresses) -> dict[str, Any]:
        size, command = len(self.config.jobs[name].tasks), self._command_of(name)
        never_ends = command is _SERVER or name in self.roles.sidecars
        pod = {
            "subdomain": self.name,
            "restartPolicy": "OnFailure" if never_ends else "Never",
            "terminationGracePeriodSeconds": math.ceil(self.grace),
            # Otherwise the program is process 1, which SIGTERM does not end unless it has a handler.
            "shareProcessNamespace": True,
            # Whoever can run an op in a task can read its files.
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "containers": [self._container(name, command, addresses)],
        }
        # One lost pod fails each of its peers once, and they all count against the limit.
        restarts = {"backoffLimit": self.max_restarts * size, "podFailurePolicy": _IGNORE_EVICTIONS}
        return {
            "completionMode": "Indexed",
            "completions": size,
            "parallelism": size,
            **({"backoffLimit": _ALWAYS_RESTART} if never_ends else restarts),
            "template": {"metadata": {"labels": self._labels}, "spec": pod},
        }

    def _container(self, name: str, command: Sequence[str], addresses: Addresses) -> dict[str, Any]:
        job = self.config.jobs[name]
        gpus = job.gpus.each or len(job.gpus.shared)
        env = {"no_grpc_proxy": self.name}
        env |= {"TF_NUM_INTRAOP_THREADS": str(job.threads)} if job.threads else {}
        env |= {"GRPC_FAIL_FAST": "use_caller"} if "ps" in self.config.jobs else {}
        env |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
        own = {"TFCLUSTER_TASK": f"{name}:{_INDEX}", "TF_CONFIG": self._tf_config(name, addresses)}
        requests = {"cpu": job.cpu or self.cpu or str(job.threads or 1), "memory": job.memory or self.memory}
        return {
            "name": "tensorflow",
            "image": self.image,
            "command": [_literal(word) for word in command],
            "env": [
                {"name": "TFCLUSTER_TASK_INDEX", "valueFrom": {"fieldRef": {"fieldPath": _INDEX_FIELD}}},
                *({"name": key, "value": _literal(text)} for key, text in (env | job.env).items() if key not in own),
                *({"name": key, "value": text} for key, text in own.items()),
            ],
            "resources": {"requests": requests} | ({"limits": {"nvidia.com/gpu": gpus}} if gpus else {}),
        }

    def _tf_config(self, name: str, addresses: Addresses) -> str:
        served = frozenset(job for job in self.config.jobs if self._command_of(job) is _SERVER)
        tf_config = Roles(served, self.roles.sidecars).tf_config(TaskName.of(name, 0), addresses, self.config.passed_on)
        # The index goes last, where Kubernetes fills it in.
        task = tf_config.pop("task")
        del task["index"]
        return _literal(json.dumps({**tf_config, "task": task})).removesuffix("}}") + f', "index": {_INDEX}}}}}'


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and values, and reads $$ as one $."""
    return text.replace("$", "$$")
