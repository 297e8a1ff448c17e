"""A job: its tasks, what each is given, and what `launch` runs on them."""

import ipaddress
import re
import shlex
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import msgspec

from cluster.errors import ConfigError, within
from cluster.topology.fields import convert, describe, fill
from cluster.topology.names import JOB_NAME, MAX_INDEX

MAX_TASKS = 1000
MAX_THREADS = 1024
MAX_GPUS = 64
LOOPBACK = "127.0.0.1"
_ADDRESS = re.compile(r"(?:(?:grpc://)?([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\]):)?(\d{1,5})", re.ASCII)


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
        if not 0 <= (count := convert(value, int)) <= MAX_GPUS:
            raise ConfigError(f"a task has from 0 to {MAX_GPUS} GPUs; got {count}")
        return cls(each=count)


class Command(list[str]):
    """A list of words, or one text that is split as a shell would split it. No shell runs it."""

    json_schema: ClassVar[dict[str, Any]] = {"type": ["string", "array"]}

    @classmethod
    def parse(cls, value: object) -> Command:
        try:
            words = shlex.split(value) if isinstance(value, str) else None
        except ValueError as error:
            raise ConfigError(f"the command cannot be split into words: {str(error).lower()}") from None
        if not (words := words or convert(value, list[str])) or not words[0].strip():
            raise ConfigError("the command is empty")
        return cls(words)


class Job(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    tasks: Tasks
    env: dict[str, str] = {}
    threads: int | None = None
    gpus: Gpus = Gpus()
    hosts: list[str] = []
    # Only a launch or a manifest looks at these.
    script: str | None = None
    module: str | None = None
    command: Command | None = None
    args: list[str] = []
    serve: bool = False
    sidecar: bool = False
    # What each pod of a manifest requests.
    cpu: str | None = None
    memory: str | None = None

    @classmethod
    def parse(cls, value: object) -> Job:
        if not isinstance(value, Mapping) or all(str(key).lstrip("-").isdigit() for key in value):
            return cls(Tasks.parse(value))
        job: Job = fill(value, cls)
        if job.threads is not None and not 1 <= job.threads <= MAX_THREADS:
            raise ConfigError(f"threads lies between 1 and {MAX_THREADS}; got {job.threads}", "threads")
        check_environment(job.env)
        if len(given := [key for key in ("script", "module", "command", "serve") if getattr(job, key)]) > 1:
            raise ConfigError(f"a job has only one of script, module, command and serve; got {given[0]} too", given[1])
        check_requests(job.cpu, job.memory)
        return job

    @property
    def has_program(self) -> bool:
        return bool(self.script or self.module or self.command)

    def to_plain(self) -> Any:
        is_count = self.tasks == Tasks.parse(len(self.tasks))
        tasks = len(self.tasks) if is_count else {index: str(address) for index, address in self.tasks.items()}
        gpus = self.gpus.each or list(self.gpus.shared)
        plain = without_defaults(
            msgspec.structs.asdict(self) | {"tasks": tasks, "gpus": gpus, "command": list(self.command or ())}
        )
        return plain if len(plain) > 1 else tasks


def without_defaults(fields: dict[str, Any]) -> dict[str, Any]:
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


def check_requests(cpu: str | None, memory: str | None) -> None:
    if cpu is not None and not re.fullmatch(r"\d*\.?\d+|\d+m", cpu):
        raise ConfigError(f"{describe(cpu)} is not a number of CPUs; write it like 2, 0.5 or 500m", "cpu")
    # To Kubernetes a bare 4 is four bytes, and 512m is half a byte.
    if memory is not None and not re.fullmatch(r"\d*\.?\d+[MGT]i?", memory):
        raise ConfigError(f"{describe(memory)} is not an amount of memory; write it like 512Mi or 4Gi", "memory")
