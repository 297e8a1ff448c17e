"""Every error that tfcluster raises on purpose."""

import enum
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Code(enum.StrEnum):
    """The status codes of TensorFlow and gRPC, in the order of their numbers."""

    CANCELLED = "CANCELLED"
    UNKNOWN = "UNKNOWN"
    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    NOT_FOUND = "NOT_FOUND"
    ALREADY_EXISTS = "ALREADY_EXISTS"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    RESOURCE_EXHAUSTED = "RESOURCE_EXHAUSTED"
    FAILED_PRECONDITION = "FAILED_PRECONDITION"
    ABORTED = "ABORTED"
    OUT_OF_RANGE = "OUT_OF_RANGE"
    UNIMPLEMENTED = "UNIMPLEMENTED"
    INTERNAL = "INTERNAL"
    UNAVAILABLE = "UNAVAILABLE"
    DATA_LOSS = "DATA_LOSS"
    UNAUTHENTICATED = "UNAUTHENTICATED"

    @property
    def number(self) -> int:
        """As gRPC counts, with 1 for CANCELLED."""
        return list(Code).index(self) + 1

    @classmethod
    def from_number(cls, number: int) -> Code:
        """The opposite of `number`."""
        return list(cls)[number - 1]

    @classmethod
    def parse(cls, text: object) -> Code:
        """Accept any letter case, with or without underscores."""
        wanted = "".join(filter(str.isalpha, str(text))).upper()
        for code in cls:
            if code.replace("_", "") == wanted:
                return code
        raise ConfigError(unknown("status code", text, cls))


class ClusterError(Exception):
    """The base of every tfcluster error."""


class ConfigError(ClusterError, ValueError):
    """Bad input: a file, an option or an argument.

    `path` leads from the checked value to the bad part of it, so a file's loader can find the line.
    """

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


class StartError(ClusterError):
    """A task or a host could not start. Whatever the attempt began has been stopped."""


class RemoteError(ClusterError):
    """A call failed in TensorFlow, timed out, or needed a task that is gone.

    `outcome_unknown` is true when the call may have taken effect, or may still.
    """

    def __init__(self, message: str, code: Code, task: str | None = None, outcome_unknown: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.task = task
        self.outcome_unknown = outcome_unknown

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.code, self.task, self.outcome_unknown)


class CallError(RemoteError, ConfigError):
    """A call that was refused before it was sent, because its arguments cannot work."""

    def __init__(
        self,
        message: str,
        code: Code = Code.INVALID_ARGUMENT,
        task: str | None = None,
        outcome_unknown: bool = False,
    ) -> None:
        super().__init__(message, code, task, outcome_unknown)


class ProgramError(ClusterError):
    """A launched program failed or ran out of time. `task` is the cause, not one of its casualties."""

    def __init__(self, message: str, task: str | None = None) -> None:
        super().__init__(message)
        self.task = task


# As the start of a path, it says that the path is complete, and outer blocks add nothing to it.
FROM_ROOT = -1


@contextmanager
def within(*path: str | int) -> Iterator[None]:
    """Mark a ConfigError raised inside as lying under `path`."""
    try:
        yield
    except ConfigError as error:
        if error.path[:1] != (FROM_ROOT,):
            error.path = (*path, *error.path)
        raise


def unknown(kind: str, given: object, choices: Iterable[object]) -> str:
    """The message for a name that does not exist, with the nearest one that does."""
    import difflib

    by_lower_case = {str(choice).lower(): str(choice) for choice in choices}
    message = f"unknown {kind} {str(given)[:80]!r}"
    nearest = difflib.get_close_matches(str(given).lower()[:80], by_lower_case, n=1, cutoff=0.5)
    if nearest:
        return f"{message}; did you mean {by_lower_case[nearest[0]]!r}?"
    if 0 < len(by_lower_case) <= 40:
        return f"{message}; choose from {', '.join(by_lower_case.values())}"
    return message
