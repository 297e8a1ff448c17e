"""What a clean run does, and when: the lines of each task, and the files that it writes."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from cluster.control import logs
from cluster.control.programs.tripwire import Sighting
from cluster.scenario.moment_steps import await_sighting
from cluster.scenario.stage import Stage
from cluster.scenario.step import Step
from cluster.topology.names import TaskName

# What changes from one checkpoint or run to the next: a step's number, a pid, or the name of a temporary file.
_VARYING = re.compile(r"(?<=tmp)\w{6,}|[0-9a-f]{8,}|(?<!\.h)\d+")
_LOST_A_PEER = re.compile(
    r"[EW]\d{4} [\d:.]+ +\d+ (base_collective_executor|coordination_service\w*|context_distributed_manager)\.cc"
)


class Write(NamedTuple):
    """Of a file that matches `pattern`, below the scratch folder. `lines` is how many each task had logged by then."""

    kind: str
    task: TaskName
    pattern: str
    lines: dict[TaskName, int]


@dataclass
class Course:
    lines: dict[TaskName, list[str]] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)
    # Patterns of files that are written aside, and then renamed.
    temporary: set[str] = field(default_factory=set)
    # Tasks that the run did not wait for. Nothing restarts one of those by itself.
    servers: list[TaskName] = field(default_factory=list)
    workers: list[TaskName] = field(default_factory=list)
    seconds: float = 0

    def keep_what_recurs(self, other: Course) -> None:
        """A moment that only one of two runs has is no use."""
        left, recurring = Counter(write[:3] for write in other.writes), []
        for write in self.writes:
            left[write[:3]] -= 1
            recurring += [write] * (left[write[:3]] >= 0)
        self.writes = recurring
        self.lines = {task: lines[: len(other.lines.get(task, ()))] for task, lines in self.lines.items()}


def without_last_complaints(lines: list[str]) -> list[str]:
    """TensorFlow may complain as a peer leaves first. That comes after the program's end, and not in every run."""
    return lines[: next((at for at, line in enumerate(lines) if _LOST_A_PEER.match(line)), None)]


class Survey(Step, frozen=True):
    """Follows the launched program to its end."""

    keeps_own_time: ClassVar[bool] = True
    takes_hold: ClassVar[bool] = True

    course: Course

    def run(self, stage: Stage) -> None:
        course, root = self.course, os.path.realpath(stage.scratch_folder)
        readers = {name: logs.LogReader() for name in stage.earlier_logs}
        course.lines = {name: [] for name in readers}

        def read_lines(complete: bool) -> None:
            for name, reader in readers.items():
                course.lines[name] += logs.progress_lines(reader, stage.cluster.state.tasks[name].log_files, complete)

        def note(sighting: Sighting) -> None:
            pattern = re.sub(r"\*+", "*", _VARYING.sub("*", os.path.relpath(sighting.text, root)))
            if sighting.kind == "moved":
                course.temporary.add(pattern)
            elif sighting.task:
                read_lines(complete=False)
                counts = {name: len(lines) for name, lines in course.lines.items()}
                course.writes.append(Write(sighting.kind, sighting.task, pattern, counts))

        await_sighting(stage, note, hold=False, folder=root)
        read_lines(complete=True)
        course.lines = {name: without_last_complaints(lines) for name, lines in course.lines.items()}
        assert stage.last_run
        course.workers = list(map(TaskName, stage.last_run.wait()))
        tasks = stage.cluster.state.tasks
        course.servers = [name for name in tasks if name not in course.workers and name.job not in stage.sidecars]
