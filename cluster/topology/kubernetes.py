"""A cluster as Kubernetes objects: an Indexed Job for each job, a headless Service and a NetworkPolicy."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from cluster.errors import ConfigError, unknown
from cluster.topology import definitions
from cluster.topology.config import ClusterConfig, Job
from cluster.topology.names import TaskName

DEFAULT_PORT = 2222
_DNS_LABEL = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?")
_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_ALWAYS_RESTART = 2**31 - 1
# The image needs only TensorFlow.
_SERVER = """\
import tensorflow as tf
me = tf.distribute.cluster_resolver.TFConfigClusterResolver()
tf.distribute.Server(me.cluster_spec(), me.task_type, me.task_id, "grpc").join()
"""


def manifest(
    config: ClusterConfig, name: str, image: str, command: Sequence[str] = (), serve: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Every job runs `command`, but those in `serve`. Without a command, all get plain servers."""
    if not re.fullmatch(r"\S+", image):
        raise ConfigError(f"{image!r} is not the name of an image")
    for job in serve:
        if job not in config.jobs:
            raise ConfigError(unknown("job", job, config.jobs))
    names = {job: f"{name}-{job.lower().replace('_', '-')}" for job in config.jobs}
    addresses = {}
    for job, settings in config.jobs.items():
        if list(settings.tasks) != list(range(len(settings.tasks))):
            raise ConfigError(f"the job {job!r} has gaps in its indices, and an Indexed Job counts from 0 without any")
        if list(names.values()).count(names[job]) > 1:
            raise ConfigError(f"two jobs would both be named {names[job]}")
        for index, address in settings.tasks.items():
            for label in (name, f"{names[job]}-{index}"):
                if not _DNS_LABEL.fullmatch(label):
                    raise ConfigError(f"{label!r} cannot be a host name: use up to 63 small letters, digits and -")
            addresses[TaskName.of(job, index)] = f"{names[job]}-{index}.{name}:{address.port or DEFAULT_PORT}"
    selector = {"app.kubernetes.io/managed-by": "tfcluster", "app.kubernetes.io/instance": name}

    def resource(version: str, kind: str, resource_name: str, **spec: Any) -> dict[str, Any]:
        return {
            "apiVersion": version,
            "kind": kind,
            "metadata": {"name": resource_name, "labels": selector},
            "spec": spec,
        }

    own_pods = {"podSelector": {"matchLabels": selector}}
    # The policy comes first, so that no pod is ever open.
    objects = [
        resource(
            "networking.k8s.io/v1",
            "NetworkPolicy",
            name,
            **own_pods,
            policyTypes=["Ingress"],
            ingress=[{"from": [own_pods]}],
        ),
        resource("v1", "Service", name, clusterIP="None", selector=selector, publishNotReadyAddresses=True),
    ]
    for job, settings in config.jobs.items():
        serves = not command or job in serve
        pod = {
            "subdomain": name,
            "restartPolicy": "OnFailure" if serves else "Never",
            # Whoever can run an op in a task can read its files.
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "containers": [
                _container(job, settings, addresses, image, ("python", "-c", _SERVER) if serves else command)
            ],
        }
        objects.append(
            resource(
                "batch/v1",
                "Job",
                names[job],
                completionMode="Indexed",
                completions=len(settings.tasks),
                parallelism=len(settings.tasks),
                backoffLimit=_ALWAYS_RESTART if serves else 0,
                template={"metadata": {"labels": selector}, "spec": pod},
            )
        )
    return objects


def _container(
    name: str, job: Job, addresses: definitions.Addresses, image: str, command: Sequence[str]
) -> dict[str, Any]:
    cluster = json.dumps(definitions.cluster_dict(addresses))
    tf_config = f'{{"cluster": {cluster}, "task": {{"type": "{name}", "index": $(TFCLUSTER_TASK_INDEX)}}}}'
    env = {"no_grpc_proxy": next(iter(addresses.values())).partition(":")[0].partition(".")[2]}
    env |= {"TF_NUM_INTRAOP_THREADS": str(job.threads)} if job.threads else {}
    env |= {"GRPC_FAIL_FAST": "use_caller"} if any(task.job == "ps" for task in addresses) else {}
    gpus = job.gpus.each or len(job.gpus.shared)
    env |= {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    return {
        "name": "tensorflow",
        "image": image,
        "command": [_literal(word) for word in command],
        "env": [
            {"name": "TFCLUSTER_TASK_INDEX", "valueFrom": {"fieldRef": {"fieldPath": _INDEX_FIELD}}},
            *({"name": key, "value": _literal(text)} for key, text in (env | job.env).items() if key != "TF_CONFIG"),
            {"name": "TF_CONFIG", "value": tf_config},
        ],
    } | ({"resources": {"limits": {"nvidia.com/gpu": gpus}}} if gpus else {})


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands and values, and reads $$ as one $."""
    return text.replace("$", "$$")
