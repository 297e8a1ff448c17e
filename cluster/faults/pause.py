"""A task that stands still."""

from typing import ClassVar

from cluster.errors import Code, ConfigError, RemoteError
from cluster.topology.fault_kind import Means, TaskFault


class Pause(TaskFault, frozen=True, kw_only=True):
    """Freeze a task's process."""

    verb: ClassVar[str] = "pause"
    ends_with_process: ClassVar[bool] = True

    def check_config(self, in_process: bool) -> None:
        if in_process:
            raise ConfigError("an in-process task cannot be paused: its server is threads of this very process")

    def check(self, means: Means) -> None:
        if ending := means.ending_of(self.task):
            raise RemoteError(f"{self.task} cannot be paused: it {ending}.", Code.UNAVAILABLE, self.task)

    def enforce(self, means: Means, is_in_force: bool) -> None:
        means.hold(self.task, is_in_force)

    def __str__(self) -> str:
        return f"pause {self.task}"
