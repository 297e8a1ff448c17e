"""What the faults that fail a function have in common."""

from collections.abc import Mapping
from typing import ClassVar

from cluster.errors import Code, ConfigError
from cluster.topology.fault_kind import Means, TaskFault


class FunctionFailure(TaskFault, frozen=True, kw_only=True):
    """Fails a function that places a node, or the node named, on the task."""

    help: ClassVar[Mapping[str, str]] = {
        "code": "The status code to fail with.",
        "message": "The error's text.",
        "node": "Fail only functions with a node of this name on the task.",
    }
    stage: ClassVar[str]

    code: Code = Code.INTERNAL
    message: str = "injected failure"
    node: str | None = None

    @property
    def mark(self) -> str:
        """Opens the bracket that follows the message in the error."""
        return f"[{self.stage} on {self.task}"

    def check(self, means: Means) -> None:
        if means.runs_program(self.task):
            raise ConfigError(f"{self.task} runs a program; only a plain server takes this fault")

    def enforce(self, means: Means, is_in_force: bool) -> None:
        means.arm(self.task)

    def __str__(self) -> str:
        return f"{self.verb} on {self.task} with {self.code}" + (f" at the node {self.node}" if self.node else "")
