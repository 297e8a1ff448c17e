"""Steps that look at what a launched program gave. Each first waits for it to end."""

import contextlib
import re
from typing import ClassVar

from cluster.control import logs
from cluster.errors import ConfigError, ProgramError, unknown
from cluster.scenario.comparison import Result, difference, read_files
from cluster.scenario.program_steps import Wait
from cluster.scenario.stage import Stage
from cluster.scenario.step import Group, MismatchError, Name, Pattern, Place, Step
from cluster.topology.names import known_group


class _AfterTheProgram(Step, frozen=True):
    keeps_own_time: ClassVar[bool] = True

    def check(self, stage: Stage) -> None:
        if not stage.has_launched:
            raise ConfigError("this looks at a launched program, and no launch comes before it")


def _last_lines(stage: Stage, tasks: Group | None, pattern: str | None) -> Result:
    """For each task, the last line that matches, over all attempts. Without a pattern, the last one of stdout."""
    state, found, matches = stage.cluster.state, {}, re.compile(pattern or r"\S").search
    for name in known_group(tasks, state.tasks) if tasks else state.tasks:
        files = state.tasks[name].log_files[stage.earlier_logs.get(name, 0) :]
        files = files if pattern else tuple(path for path in files if path.endswith(logs.STDOUT_SUFFIX))
        for line in filter(matches, logs.progress_lines(logs.LogReader(), files, complete=True)):
            found[f"the output of {name}"] = line.replace(stage.scratch_folder, "{scratch}")
    return found


def _files(stage: Stage, path: str) -> Result:
    files = read_files(stage.path(stage.with_scratch(path))).items()
    return {
        f"the file {name}": text.replace(stage.scratch_folder, "{scratch}") if isinstance(text, str) else text
        for name, text in files
    }


class Keep(_AfterTheProgram, frozen=True):
    """Keep each task's last line that matches `pattern`, or a `file`, to compare a later launch with."""

    name: Name
    pattern: Pattern | None = None
    task: Group | None = None
    file: str | None = None

    def check(self, stage: Stage) -> None:
        super().check(stage)
        if self.file and (self.pattern or self.task):
            raise ConfigError("keep either a file, or the lines of tasks")
        stage.kept[self.name] = self, {}

    def read(self, stage: Stage) -> Result:
        Wait().run(stage)
        return _files(stage, self.file) if self.file else _last_lines(stage, self.task, self.pattern)

    def run(self, stage: Stage) -> str:
        if not (result := self.read(stage)):
            wanted = f"a file at {self.file}" if self.file else f"a line that matches {self.pattern or 'anything'}"
            raise MismatchError("what there is to keep", wanted, "none")
        stage.kept[self.name] = self, result
        return ", ".join(result)


class ExpectSame(_AfterTheProgram, frozen=True):
    """Fail unless this launch gave what `keep` kept of an earlier one. Numbers may differ by `tolerance`."""

    name: Name
    tolerance: float = 0

    def check(self, stage: Stage) -> None:
        if self.name not in stage.kept:
            raise ConfigError(unknown("kept name", self.name, stage.kept))
        if not self.tolerance >= 0:
            raise ConfigError("a tolerance is at least 0", "tolerance")

    def run(self, stage: Stage) -> None:
        keep, kept = stage.kept[self.name]
        if found := difference(kept, keep.read(stage), self.tolerance):
            raise MismatchError(*found)


class ExpectOutput(_AfterTheProgram, frozen=True):
    """Fail unless each of these tasks has logged a line with `text`, or one that matches `pattern`."""

    task: Group
    text: str | None = None
    pattern: Pattern | None = None

    def check(self, stage: Stage) -> None:
        super().check(stage)
        if (self.text is None) == (self.pattern is None):
            raise ConfigError("give either text or pattern")

    def run(self, stage: Stage) -> None:
        Wait().run(stage)
        for name in known_group(self.task, tasks := stage.cluster.state.tasks):
            if not _last_lines(stage, Group([name]), self.pattern or re.escape(self.text or "")):
                got = f"none. {logs.describe_end(tasks[name].log_files[-2:])}"
                raise MismatchError(f"the output of {name}", f"a line with {self.pattern or self.text!r}", got)


class ExpectRun(_AfterTheProgram, frozen=True):
    """Fail unless the program was restarted so often, and its first failure was `blamed` on that task."""

    restarts: int | None = None
    blamed: Place | None = None

    def check(self, stage: Stage) -> None:
        super().check(stage)
        if self.restarts is None and not self.blamed:
            raise ConfigError("give restarts, blamed or both")

    def run(self, stage: Stage) -> None:
        Wait().run(stage)
        assert stage.last_run
        setbacks, has_failed = stage.last_run.setbacks, True
        with contextlib.suppress(ProgramError):
            stage.last_run.wait()
            has_failed = False
        restarts = len(setbacks) - bool(has_failed and setbacks and not stage.last_run.has_timed_out)
        story = "".join(f"; {setback}" for setback in setbacks)
        if self.restarts not in (None, restarts):
            raise MismatchError("the number of restarts", self.restarts, f"{restarts}{story}")
        if self.blamed and [setback.task for setback in setbacks[:1]] != [self.blamed]:
            raise MismatchError("the task that is blamed", self.blamed, story.removeprefix("; ") or "none")


RESULT_STEPS: tuple[type[Step], ...] = (Keep, ExpectSame, ExpectOutput, ExpectRun)
