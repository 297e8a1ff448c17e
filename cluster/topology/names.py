"""Names of tasks and devices."""

import functools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from cluster.errors import ConfigError, unknown

JOB_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,62}")
MAX_INDEX = 2**31 - 1
_SHORT = re.compile(rf"({JOB_NAME.pattern}) *: *(\d{{1,10}})", re.ASCII)
_FULL = re.compile(rf"/job:({JOB_NAME.pattern})(?:/replica:0)?/task:(\d{{1,10}})", re.ASCII)
_DEVICE = re.compile(r"(.*?)/(?:device:)?(cpu|gpu):(\d{1,4})", re.ASCII | re.IGNORECASE)


class TaskName(str):
    """`job:index`. It is a string, so it compares, hashes and prints as users wrote it."""

    __slots__ = ()

    @classmethod
    def of(cls, job: str, number: int) -> TaskName:
        return cls(f"{job}:{number}")

    @classmethod
    def parse(cls, text: object) -> TaskName:
        return Device.parse(text).task

    @property
    def job(self) -> str:
        return self.partition(":")[0]

    @property
    def number(self) -> int:
        return int(self.partition(":")[2])

    @property
    def path(self) -> str:
        return f"/job:{self.job}/replica:0/task:{self.number}"


class Named(Protocol):
    @property
    def name(self) -> TaskName: ...


# What users may pass for a task: "worker:0", TensorFlow's name for it or for one of its devices, or its handle.
type TaskLike = str | Named
# And for several: a job's name too, or a list.
type TasksLike = TaskLike | Sequence[TaskLike]


class TaskGroup(tuple[TaskName, ...]):
    """The tasks at one end of a link."""

    __slots__ = ()

    @classmethod
    def parse(cls, tasks: Iterable[object]) -> TaskGroup:
        return cls(map(TaskName.parse, tasks))


class Device(NamedTuple):
    task: TaskName
    unit: str = "CPU:0"

    @classmethod
    def parse(cls, text: object) -> Device:
        """Read `worker:0`, `worker:0/gpu:1`, `/job:worker/task:0` or a full device name."""
        return _parse_device(str(text))

    @property
    def path(self) -> str:
        return f"{self.task.path}/device:{self.unit}"


@functools.lru_cache(maxsize=4096)
def _parse_device(text: str) -> Device:
    task, unit = text.strip(), "CPU:0"
    if with_unit := _DEVICE.fullmatch(task):
        task, unit = with_unit[1], f"{with_unit[2].upper()}:{int(with_unit[3])}"
    match = _SHORT.fullmatch(task) or _FULL.fullmatch(task)
    if not match or int(match[2]) > MAX_INDEX:
        example = f"{task}:0" if JOB_NAME.fullmatch(task) else "worker:0"
        raise ConfigError(f"{text[:80]!r} does not name exactly one task; write job:index, such as {example}")
    return Device(TaskName.of(match[1], int(match[2])), unit)


def known_task(text: object, tasks: Collection[TaskName]) -> TaskName:
    task = TaskName.parse(text)
    if task not in tasks:
        raise ConfigError(unknown("task", task, tasks))
    return task


def known_group(group: object, tasks: Collection[TaskName]) -> tuple[TaskName, ...]:
    """The tasks that a task name, a job name or a list of them stands for."""
    if isinstance(group, list | tuple | set | frozenset):
        if not group:
            raise ConfigError("a group needs at least one task")
        return tuple(dict.fromkeys(task for part in group for task in known_group(part, tasks)))
    if isinstance(group, str) and "," in group:
        return known_group(group.split(","), tasks)
    if isinstance(group, str) and JOB_NAME.fullmatch(job := group.strip()):
        if members := tuple(task for task in tasks if task.job == job):
            return members
        raise ConfigError(unknown("job", job, {task.job: None for task in tasks}))
    return (known_task(group, tasks),)


def tasks_mentioned(text: str) -> list[TaskName]:
    """Every task that TensorFlow's text names in its `/job:.../task:...` form."""
    return [TaskName.of(job, int(number)) for job, number in _FULL.findall(text)]
