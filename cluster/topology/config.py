"""What a cluster should look like: its jobs, their tasks, and how they are run."""

from __future__ import annotations

import enum
import ipaddress
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import msgspec

from cluster.errors import ConfigError, unknown, within
from cluster.topology.fields import convert, describe, fields_of, fill, mapping
from cluster.topology.names import JOB_NAME, MAX_INDEX, TaskName

MAX_TASKS = 1000
MAX_THREADS = 1024
LOOPBACK = "127.0.0.1"
FILE_KEYS = ("cluster", "steps", "name", "description", "$schema")
_TF_CONFIG_KEYS = ("cluster", "task", "rpc_layer", "environment", "job", "session_master", "trial")
_ADDRESS = re.compile(r"(?:(?:grpc://)?([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\]):)?(\d{1,5})", re.ASCII)


class Network(enum.StrEnum):
    DIRECT = "direct"
    PROXIED = "proxied"
    TRUSTED = "trusted"


class Address(NamedTuple):
    """Port 0 asks for an unused port."""

    host: str = LOOPBACK
    port: int = 0

    @classmethod
    def parse(cls, value: object) -> Address:
        if value is None or str(value).strip().lower() == "auto":
            return cls()
        match = _ADDRESS.fullmatch(str(value).strip())
        if not match or int(match[2]) > 65535:
            raise ConfigError(f"{describe(value)} is not an address; write host:port, a port up to 65535, or auto")
        return cls(match[1] or LOOPBACK, int(match[2]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Tasks(dict[int, Address]):
    """A job's tasks: a count, a list of addresses, or a mapping from index to address."""

    json_schema: ClassVar[dict[str, Any]] = {
        "type": ["integer", "array", "object"],
        "minimum": 1,
        "maximum": MAX_TASKS,
        "items": {"type": ["string", "integer", "null"]},
        "patternProperties": {"^[0-9]+$": {"type": ["string", "integer", "null"]}},
        "additionalProperties": False,
    }

    @classmethod
    def parse(cls, value: object) -> Tasks:
        if isinstance(value, str) and ":" in value:
            value = [value]
        count = len(value) if isinstance(value, Mapping | list | tuple) else convert(value, int)
        if not 1 <= count <= MAX_TASKS:
            raise ConfigError(f"a job has from 1 to the limit of {MAX_TASKS} tasks; got {count}")
        if not isinstance(value, Mapping | list | tuple):
            return cls(dict.fromkeys(range(count), Address()))
        tasks = cls()
        for key, address in value.items() if isinstance(value, Mapping) else enumerate(value):
            with within(key):
                index = convert(key, int)
                if not 0 <= index <= MAX_INDEX:
                    raise ConfigError(f"a task index lies between 0 and {MAX_INDEX}; got {index}")
                if index in tasks:
                    raise ConfigError(f"duplicate task index {index}")
                tasks[index] = Address.parse(address)
        return cls(sorted(tasks.items()))


class Gpus(NamedTuple):
    """A count gives each task that many GPUs of its own. A list of ids is shared by the job's tasks."""

    each: int = 0
    shared: tuple[str, ...] = ()

    @classmethod
    def parse(cls, value: object) -> Gpus:
        if isinstance(value, list | tuple):
            ids = convert(value, list[str])
            for position, gpu in enumerate(ids):
                if not re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", gpu):
                    raise ConfigError(f"{describe(gpu)} is not a GPU's index or UUID", position)
            return cls(shared=tuple(ids))
        if not 0 <= (count := convert(value, int)) <= 64:
            raise ConfigError(f"a task has from 0 to 64 GPUs; got {count}")
        return cls(each=count)


class Job(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    tasks: Tasks
    env: dict[str, str] = {}
    threads: int | None = None
    gpus: Gpus = Gpus()
    hosts: list[str] = []

    @classmethod
    def parse(cls, value: object) -> Job:
        if not isinstance(value, Mapping) or all(str(key).lstrip("-").isdigit() for key in value):
            return cls(Tasks.parse(value))
        job: Job = fill(value, cls)
        if job.threads is not None and not 1 <= job.threads <= MAX_THREADS:
            raise ConfigError(f"threads lies between 1 and {MAX_THREADS}; got {job.threads}", "threads")
        check_environment(job.env)
        return job

    def to_plain(self) -> Any:
        is_count = self.tasks == Tasks.parse(len(self.tasks))
        tasks = len(self.tasks) if is_count else {index: str(address) for index, address in self.tasks.items()}
        gpus = self.gpus.each or list(self.gpus.shared)
        plain = _without_defaults(msgspec.structs.asdict(self) | {"tasks": tasks, "gpus": gpus})
        return plain if len(plain) > 1 else tasks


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

    @classmethod
    def parse(cls, value: object) -> ClusterConfig:
        config: ClusterConfig = fill(value, cls)
        with within("jobs"):
            config._check_jobs()
        return config

    @classmethod
    def from_file_content(cls, root: object) -> ClusterConfig:
        """The cluster of a config, a scenario or a `TF_CONFIG`."""
        section = mapping(root).get("cluster")
        if _is_tf_config_cluster(section):
            mapping(root, _TF_CONFIG_KEYS + FILE_KEYS)
            try:
                return cls.parse({"jobs": {job: tasks for job, tasks in mapping(section).items() if tasks != []}})
            except ConfigError as error:
                raise ConfigError(str(error), "cluster", *error.path[1:]) from None
        if "jobs" in mapping(root):
            raise ConfigError("'jobs' belongs under the key 'cluster'", "jobs")
        if mapping(root, FILE_KEYS).get("cluster") is None:
            raise ConfigError("the key 'cluster' is missing; start with 'cluster: {jobs: {worker: 2}}'")
        with within("cluster"):
            return cls.parse(section)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> ClusterConfig:
        from cluster.topology.document import Document

        document = Document.read(path)
        with document.locating_errors():
            return cls.from_file_content(document.root)

    @classmethod
    def from_tf_config(cls, text: str) -> ClusterConfig:
        from cluster.topology.document import Document

        document = Document("TF_CONFIG", os.fsencode(text))
        with document.locating_errors():
            return cls.from_file_content(document.root)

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

    def to_plain(self) -> dict[str, Any]:
        """What `parse` reads back as this config, with defaults left out."""
        hosts = [_without_defaults(msgspec.structs.asdict(host)) for host in self.hosts]
        network = self.network is not Network.DIRECT and str(self.network)
        jobs = {name: job.to_plain() for name, job in self.jobs.items()}
        return _without_defaults(msgspec.structs.asdict(self) | {"jobs": jobs, "hosts": hosts, "network": network})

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


def _without_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def check_environment(env: dict[str, str]) -> dict[str, str]:
    for name, text in env.items():
        if not name or "=" in name or "\0" in name + text:
            raise ConfigError(f"{name!r} cannot be set in an environment", "env", name)
    return env


def check_job_name(name: str) -> None:
    if not JOB_NAME.fullmatch(name):
        message = f"{describe(name)} is not a job name: a letter, then up to 62 letters, digits or underscores"
        raise ConfigError(message, name)


def _is_tf_config_cluster(section: object) -> bool:
    return (
        isinstance(section, Mapping)
        and bool(section)
        and not section.keys() & {"jobs", "job"}
        and all(
            isinstance(tasks, list) or (isinstance(tasks, Mapping) and all(map(str.isdigit, tasks)))
            for tasks in section.values()
        )
    )
