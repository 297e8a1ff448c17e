"""Chooses which fault strikes which task at which moment, the most telling first."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from cluster.scenario.drill.survey import Course, Write
from cluster.topology.names import TaskName

NETWORK_FAULTS = ("partition", "delay", "fail_rpc")
_LASTS = "2s"
# Each multiple of this falls in the widest gap that the earlier ones have left.
_GOLDEN = 0.618034
_SHOWN_LENGTH = 40
type Plain = dict[str, Any]


@dataclass(frozen=True)
class Moment:
    """`wait` is the step that waits for it."""

    description: str
    wait: Plain


@dataclass(frozen=True)
class Strike:
    fault: str
    task: TaskName
    moment: Moment
    # For a fault on a link.
    peers: tuple[TaskName, ...] = ()
    is_server: bool = False

    def __str__(self) -> str:
        return f"{self.fault} {self.task} {self.moment.description}"

    @property
    def restarts_needed(self) -> int:
        """An attempt that starts while the network is still broken fails too."""
        return 3 if self.fault in NETWORK_FAULTS else 1

    def steps(self) -> list[Plain]:
        task, link = str(self.task), {"source": str(self.task), "target": list(map(str, self.peers))}
        fields = {"partition": link, "delay": link | {"seconds": "100ms"}, "fail_rpc": {"task": task, "times": 2}}
        if self.fault in ("kill", "preempt"):
            return [self.moment.wait, {self.fault: task}, *[{"restart": task}] * self.is_server]
        return [self.moment.wait, {self.fault: fields.get(self.fault, task), "for": _LASTS}]


class Planner:
    def __init__(self, course: Course, seed: int, is_proxied: bool) -> None:
        self._course = course
        self._random = random.Random(seed)
        self._tasks = [*course.workers, *course.servers]
        self._network_faults = NETWORK_FAULTS if is_proxied and len(self._tasks) > 1 else ()
        start = self._random.uniform(0.4, 0.7)
        self._shares = ((start + count * _GOLDEN) % 1 for count in itertools.count())
        self._victims = itertools.cycle(self._random.sample(self._tasks, len(self._tasks)))
        self._files = {kind: itertools.cycle(self._ranked_files(kind)) for kind in ("writing", "written")}

    def _ranked_files(self, kind: str) -> list[tuple[TaskName, str]]:
        """A file that is written in place can be found half done, so those come first."""
        files = dict.fromkeys((write.task, write.pattern) for write in self._course.writes if write.kind == kind)

        def is_temporary(pattern: str) -> bool:
            return any(f"{pattern}/".startswith(f"{moved}/") for moved in self._course.temporary)

        def rank(file: tuple[TaskName, str]) -> tuple[bool, int]:
            # Every file once, before the same file of another task.
            return is_temporary(file[1]), [pattern for _, pattern in itertools.takewhile(file.__ne__, files)].count(
                file[1]
            )

        return sorted(files, key=rank)

    def runs(self) -> Iterator[list[Strike]]:
        """For each run, its faults. It never ends."""
        makers: list[Callable[[], list[Strike]]] = [
            lambda: [self._in_the_middle("kill")],
            lambda: self._at_a_file("writing"),
            lambda: self._at_a_file("written"),
            lambda: [self._at_the_end()],
            self._during_a_recovery,
            lambda: self._at_a_file("writing"),
            lambda: [self._before_the_first_write()],
            lambda: [self._in_the_middle("preempt")],
            lambda: self._at_a_file("written"),
            lambda: [self._in_the_middle("kill")],
            lambda: self._at_a_file("writing"),
            lambda: [self._in_the_middle("pause")],
        ]
        for place, fault in zip((4, 8, 11), self._network_faults, strict=False):
            makers.insert(place, lambda fault=fault: [self._in_the_middle(fault)])  # type: ignore[misc]
        seen: set[str] = set()
        for make in itertools.cycle(makers):
            strikes = make()
            # A program with few moments has some of them twice.
            if not strikes or str(list(map(str, strikes))) in seen:
                strikes = [self._in_the_middle("kill")]
            seen.add(str(list(map(str, strikes))))
            yield strikes

    def _strike(self, fault: str, moment_for: Callable[[TaskName], Moment], task: TaskName | None = None) -> Strike:
        task = task or next(self._victims)
        # The victim's own lines tell its place best, unless it has far fewer than another task.
        lines = {name: len(said) for name, said in self._course.lines.items() if name in self._course.workers}
        talkative = max(lines, key=lambda name: lines[name])
        speaker = task if 2 * lines.get(task, 0) > lines[talkative] else talkative
        peers = tuple(other for other in self._tasks if other != task)
        return Strike(fault, task, moment_for(speaker), peers, task in self._course.servers)

    def _lines_before_the_first_write(self, speaker: TaskName) -> int:
        return next((write.lines[speaker] for write in self._course.writes), 0)

    def _at_line(self, speaker: TaskName, number: int, why: str = "") -> Moment:
        lines = self._course.lines[speaker]
        number = min(max(number, 1), len(lines))
        text = (
            lines[number - 1] if len(lines[number - 1]) <= _SHOWN_LENGTH else lines[number - 1][:_SHOWN_LENGTH] + "..."
        )
        return Moment(f"{why}after line {number} of {speaker} ({text!r})", _line_step(speaker, number, 0))

    def _in_the_middle(self, fault: str, task: TaskName | None = None) -> Strike:
        def moment(speaker: TaskName) -> Moment:
            count, share = len(self._course.lines[speaker]), next(self._shares)
            if count < 3:
                # With so few lines to go by, the clock must do.
                seconds = round(share * self._course.seconds, 2)
                return Moment(f"after {seconds:g} s", {"sleep": seconds})
            first = min(self._lines_before_the_first_write(speaker), count - 2)
            return self._at_line(speaker, first + 1 + int(share * (count - 1 - first)))

        return self._strike(fault, moment, task)

    def _at_the_end(self) -> Strike:
        if not any(self._course.lines[task] for task in self._course.workers):
            return self._in_the_middle("kill")
        worker = self._random.choice(self._course.workers)
        return self._strike(
            "kill",
            lambda speaker: self._at_line(speaker, len(self._course.lines[speaker]), "at the very end, "),
            worker,
        )

    def _before_the_first_write(self) -> Strike:
        def moment(speaker: TaskName) -> Moment:
            if not (count := self._lines_before_the_first_write(speaker)) or not self._course.lines[speaker]:
                return Moment("as it starts", {"sleep": 0.05})
            return self._at_line(speaker, self._random.randint(1, count), "before the first checkpoint, ")

        return self._strike("kill", moment)

    def _at_a_file(self, kind: str) -> list[Strike]:
        if not (file := next(self._files[kind], None)):
            return []
        task, pattern = file

        def is_like(write: Write) -> bool:
            return (write.kind, write.task) == (kind, task) and fnmatchcase(write.pattern, pattern.replace("[", "[[]"))

        # Not the first if there are others: a program that finds no good checkpoint often just starts afresh.
        count = sum(map(is_like, self._course.writes))
        nth = self._random.randint(min(2, count), count)
        wait = {"path": f"{{scratch}}/{pattern}", "when": kind, "task": str(task), "nth": nth, "hold": True}
        words = "while it writes" if kind == "writing" else "just after it has written"
        moment = Moment(f"{words} {pattern} (time {nth} of {count})", {"wait_for_file": wait})
        return [self._strike("kill", lambda _: moment, task)]

    def _during_a_recovery(self) -> list[Strike]:
        if not any(self._course.lines[task] for task in self._course.workers):
            return []
        first, second = (self._random.choice(self._course.workers) for _ in range(2))

        def moment(speaker: TaskName) -> Moment:
            return Moment(f"during the recovery, after the first line of {speaker}", _line_step(speaker, 1, 1))

        return [self._in_the_middle("kill", first), self._strike("kill", moment, second)]


def _line_step(speaker: TaskName, nth: int, attempt: int) -> Plain:
    return {"wait_for_log": {"task": str(speaker), "pattern": ".", "nth": nth, "attempt": attempt, "hold": True}}
