"""What a drill found."""

import enum
import textwrap
from dataclasses import dataclass, field


class Verdict(enum.StrEnum):
    RECOVERED = "recovered"
    DIFFERENT = "different result"
    CRASHED = "crash on resuming"
    HUNG = "hang"
    # The program ended, or took another course, before the fault could strike. Such a run does not count.
    MISSED = "fault did not land"


@dataclass(frozen=True)
class DrillRun:
    """`recovery_seconds` has, for each restart, the time from the failure to the program's next line."""

    faults: tuple[str, ...]
    verdict: Verdict
    detail: str
    seconds: float
    recovery_seconds: tuple[float, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether it recovered with the same result."""
        return self.verdict is Verdict.RECOVERED

    def __str__(self) -> str:
        back = " and ".join(f"{seconds:.1f} s" for seconds in self.recovery_seconds)
        line = f"{self.verdict}: {'; then '.join(self.faults)}" + (f"; back after {back}" if back else "")
        return "\n".join(filter(None, [line, textwrap.indent(self.detail, "    ")]))


@dataclass
class DrillResult:
    """It is true if every run recovered. `problem` says why nothing could be proved, as when clean runs differ.

    `shrunk` is the first failed run with its fewest faults, and `saved` the scenario that replays it.
    """

    seed: int
    compared: list[str] = field(default_factory=list)
    runs: list[DrillRun] = field(default_factory=list)
    missed: list[DrillRun] = field(default_factory=list)
    problem: str | None = None
    shrunk: DrillRun | None = None
    saved: str | None = None
    seconds: float = 0

    @property
    def ok(self) -> bool:
        """Whether every run recovered."""
        return not self.problem and all(run.ok for run in self.runs)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def conclusion(self) -> str:
        """The lines with which the command ends."""
        recovered = sum(run.ok for run in self.runs)
        lines = [f"{recovered} of {len(self.runs)} runs recovered, in {self.seconds:.1f} s, with seed {self.seed}."]
        lines = [*lines[: len(self.runs)], *filter(None, [self.problem])]
        lines += [f"In {len(self.missed)} more, the fault did not land."] * bool(self.missed)
        if self.shrunk:
            lines.append(f"The first failure needs only this: {'; then '.join(self.shrunk.faults)}.")
        return "\n".join([*lines, *[f"Replay it with: tfcluster run {self.saved}"] * bool(self.saved)])

    def __repr__(self) -> str:
        """pytest shows this for a failed `assert`."""
        return "\n".join([*(str(run) for run in self.runs if not run.ok), self.conclusion])
