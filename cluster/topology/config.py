"""What a cluster should look like: its jobs, their tasks, and how they are run."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from cluster.errors import ConfigError, unknown, within
from cluster.topology import tf_config
from cluster.topology.fields import convert, describe, fields_of, fill, mapping
from cluster.topology.job import LOOPBACK, MAX_TASKS, Address, Job, check_job_name, without_defaults
from cluster.topology.names import TaskName

if TYPE_CHECKING:
    from cluster.topology.document import Document

FILE_KEYS = ("cluster", "steps", "vars", "name", "description", "$schema")


class Network(enum.StrEnum):
    DIRECT = "direct"
    PROXIED = "proxied"
    TRUSTED = "trusted"


class HostConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Another machine. `name` is what you would give to ssh, and `address` is where other hosts reach it."""

    name: str
    python: str | None = None
    address: str | None = None

    @classmethod
    def parse(cls, value: object) -> HostConfig:
        host: HostConfig = fill(value if isinstance(value, Mapping) else {"name": value}, cls)
        for text in filter(None, (host.name or "-", host.address)):
            if not re.fullmatch(r"\w[\w.@:%-]*", text, re.ASCII):
                raise ConfigError(f"{describe(text)} is not a host name")
        return host


class ClusterConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    jobs: dict[str, Job]
    in_process: bool = False
    network: Network = Network.DIRECT
    hosts: list[HostConfig] = []
    slurm: bool = False
    gateway_port: int | None = None
    # These are no keys of a file. Jobs' scripts are found from `folder`, and `passed_on` is the rest of a TF_CONFIG.
    folder: str = msgspec.field(default="", name="_folder")
    passed_on: dict[str, Any] = msgspec.field(default={}, name="_passed_on")

    @classmethod
    def parse(cls, value: object) -> ClusterConfig:
        config: ClusterConfig = fill(value, cls)
        with within("jobs"):
            config._check_jobs()
        return config

    @classmethod
    def from_file_content(cls, root: object) -> ClusterConfig:
        """The cluster of a config, a scenario or a `TF_CONFIG`."""
        section = (fields := mapping(root)).get("cluster")
        if tf_config.lists_addresses(section, fields_of(cls)):
            with within("cluster"):
                jobs = tf_config.jobs_of(mapping(section))
            try:
                config = cls.parse({"jobs": jobs})
            except ConfigError as error:
                raise ConfigError(str(error), "cluster", *error.path[1:]) from None
            return msgspec.structs.replace(config, passed_on=tf_config.beside_the_cluster(fields))
        if "jobs" in fields:
            raise ConfigError("'jobs' belongs under the key 'cluster'", "jobs")
        if "task" in fields and not section:
            # Its other keys are right for a TF_CONFIG, so none of them is the slip.
            misspelt = [key for key in fields if key != "cluster" and str(key).lower().startswith("clu")]
            problem = unknown("key", misspelt[0], ["cluster"]) if misspelt else "the key 'cluster' is missing or empty"
            raise ConfigError(problem, *misspelt[:1])
        if isinstance(section, Mapping) and section and all(str(size).isdigit() for size in section.values()):
            raise ConfigError("counts of tasks belong under the key 'jobs'; a TF_CONFIG lists addresses", "cluster")
        if mapping(root, FILE_KEYS).get("cluster") is None:
            raise ConfigError("the key 'cluster' is missing; start with 'cluster: {jobs: {worker: 2}}'")
        with within("cluster"):
            return cls.parse(section)

    @classmethod
    def from_document(cls, document: Document) -> ClusterConfig:
        config = cls.from_file_content(document.root)
        passed_on = tf_config.beside_the_cluster(document.with_json_types()) if config.passed_on else {}
        return msgspec.structs.replace(config, folder=os.path.dirname(document.name), passed_on=passed_on)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> ClusterConfig:
        from cluster.topology.document import Document

        document = Document.read(path)
        with document.locating_errors():
            return cls.from_document(document)

    @classmethod
    def from_tf_config(cls, text: str) -> ClusterConfig:
        from cluster.topology.document import Document

        document = Document("TF_CONFIG", os.fsencode(text))
        with document.locating_errors():
            return cls.from_document(document)

    @classmethod
    def from_job_options(cls, options: Iterable[str]) -> ClusterConfig:
        """From `worker=2`, `worker=2,ps=1` or `ps=localhost:2222,localhost:2223`."""
        jobs: dict[str, object] = {}
        for option in (part for text in options for part in re.split(r",(?=[^,]*=)", text)):
            name, equals, tasks = (part.strip() for part in option.partition("="))
            if not equals:
                raise ConfigError(f"-j {option}: write JOB=COUNT, such as worker=2")
            if name in jobs:
                raise ConfigError(f"-j {option}: the job {name!r} is given twice")
            jobs[name] = tasks.split(",") if "," in tasks else tasks
        return cls.from_options(jobs=jobs)

    @classmethod
    def from_options(cls, **fields: object) -> ClusterConfig:
        try:
            return cls.parse(fields)
        except ConfigError as error:
            raise ConfigError(f"{'.'.join(map(str, error.path))}: {error}") from None

    def with_options(self, **options: object) -> ClusterConfig:
        """A copy with other settings; an option that is None leaves its setting alone."""
        fields = fields_of(ClusterConfig)
        changes = {}
        for name, value in mapping(options, fields).items():
            if value is not None:
                try:
                    changes[name] = convert(value, fields[name].type)
                except ConfigError as error:
                    raise ConfigError(f"{name}: {error}") from None
        return msgspec.structs.replace(self, **changes)

    def for_tracing(self) -> ClusterConfig:
        if self.network is Network.TRUSTED:
            raise ConfigError("a trace needs the proxy, which a trusted network goes without")
        return self.with_options(network=Network.PROXIED)

    def resized(self, sizes: ClusterConfig) -> ClusterConfig:
        """A copy in which the jobs of `sizes` have its tasks, and keep their other settings."""
        jobs = {
            name: msgspec.structs.replace(self.jobs.get(name, job), tasks=job.tasks) for name, job in sizes.jobs.items()
        }
        config = msgspec.structs.replace(self, jobs=self.jobs | jobs)
        config._check_jobs()
        return config

    def to_plain(self) -> dict[str, Any]:
        """What `parse` reads back as this config, with defaults left out."""
        hosts = [without_defaults(msgspec.structs.asdict(host)) for host in self.hosts]
        network = self.network is not Network.DIRECT and str(self.network)
        jobs = {name: job.to_plain() for name, job in self.jobs.items()}
        plain = {key: getattr(self, key) for key in fields_of(ClusterConfig)}
        return without_defaults(plain | {"jobs": jobs, "hosts": hosts, "network": network})

    @property
    def addresses(self) -> dict[TaskName, Address]:
        return {
            TaskName.of(name, index): address for name, job in self.jobs.items() for index, address in job.tasks.items()
        }

    def check_runnable(self) -> None:
        """Refuse what `spec` could print but nobody could start."""
        remote = bool(self.hosts or self.slurm)
        if self.in_process and remote:
            raise ConfigError("in-process tasks cannot run on other hosts", "in_process")
        if len({host.name for host in self.hosts}) < len(self.hosts):
            raise ConfigError("a host is listed twice", "hosts")
        if self.gateway_port is not None and not 0 < self.gateway_port < 2**16:
            raise ConfigError(f"gateway_port lies between 1 and 65535; got {self.gateway_port}", "gateway_port")
        if self.gateway_port and self.network is Network.TRUSTED:
            raise ConfigError("a trusted network has no gateways; fix the ports of the tasks instead", "gateway_port")
        for name, job in self.jobs.items():
            if self.in_process and job.env:
                message = f"in-process tasks share one environment, so the job {name!r} cannot have its own"
                raise ConfigError(message, "jobs", name, "env")
            for host in job.hosts if not self.slurm else ():
                if host not in (names := [known.name for known in self.hosts]):
                    raise ConfigError(unknown("host", host, names), "jobs", name, "hosts")
            for index, address in job.tasks.items():
                if not (address.is_loopback or remote):
                    message = f"{name}:{index} is at {address}, which is not loopback; list its host under 'hosts'"
                    raise ConfigError(message, "jobs", name, index)

    def check_coherent(self) -> None:
        """Refuse what stock TensorFlow would fail or hang on, even where tfcluster does not look at that part."""
        if self.passed_on.get("task") is not None:
            with within("task"):
                tf_config.check_task(self.passed_on["task"], self.addresses)
        tasks = {f"{task} at {address}": address for task, address in self.addresses.items()}
        hosts = {f"{host.name} at {host.address or host.name}": Address(host.address or "") for host in self.hosts}
        # Where hosts are listed, a task at a loopback address goes on any of them.
        places = hosts if self.hosts or self.slurm else tasks
        near = [place for place, address in places.items() if address.is_loopback]
        if near and (far := [place for place in places if place not in near]):
            message = f"{far[0]} cannot reach {near[0]}, which is loopback; give an address that other machines reach"
            raise ConfigError(message, "cluster")

    def _check_jobs(self) -> None:
        if not self.jobs:
            raise ConfigError("a cluster needs at least one job, such as worker: 2")
        if (count := sum(len(job.tasks) for job in self.jobs.values())) > MAX_TASKS:
            raise ConfigError(f"{count} tasks are more than the limit of {MAX_TASKS}")
        owners: dict[Address, str] = {}
        for name, job in self.jobs.items():
            check_job_name(name)
            for index, address in job.tasks.items():
                host = LOOPBACK if address.is_loopback else address.host.lower()
                owner = owners.setdefault(Address(host, address.port), f"{name}:{index}")
                if address.port and owner != f"{name}:{index}":
                    raise ConfigError(f"duplicate address {address}: {owner} has it already", name, index)
