"""`vars` and `repeat`. Both only copy text: nothing is evaluated."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from cluster.errors import ConfigError, within
from cluster.topology.fields import describe, fill, mapping
from cluster.topology.variables import substituted

MAX_STEPS = 200_000
type Path = tuple[str | int, ...]


class Repeat(msgspec.Struct, frozen=True):
    """Run `steps` several times. In them, `${NAME}` is the round, from 0, if `as` gives that name."""

    times: int
    steps: list[Any]
    as_: str | None = msgspec.field(default=None, name="as")


def expand(steps: object, path: Path = ("steps",)) -> list[tuple[Path, Any]]:
    """Each step that runs, with its place in the file."""
    limit = MAX_STEPS + (len(steps) if isinstance(steps, list) else 0)
    if len(found := list(itertools.islice(_expand(steps, path, {}), limit + 1))) > limit:
        raise ConfigError(f"its repeats add more than the limit of {MAX_STEPS:,} steps", *path)
    return found


def _expand(steps: object, path: Path, rounds: Mapping[str, str]) -> Iterator[tuple[Path, Any]]:
    if not isinstance(steps, list):
        raise ConfigError(f"wanted a list of steps, each beginning with '- '; got {describe(steps)}", *path)
    for index, step in enumerate(steps):
        if not (isinstance(step, Mapping) and "repeat" in step):
            yield (*path, index), substituted(step, rounds) if rounds else step
            continue
        is_nested = isinstance(step["repeat"], Mapping)
        with within(*path, index):
            repeat = _repeat(substituted(step, rounds) if rounds else step, is_nested)
        inner = (*path, index, *["repeat"] * is_nested, "steps")
        for number in range(repeat.times):
            yield from _expand(repeat.steps, inner, {repeat.as_: str(number)} if repeat.as_ else {})


def _repeat(step: Mapping[str, Any], is_nested: bool) -> Repeat:
    """Also as `repeat: 3`, beside `steps` or beside a step's verb."""
    rest = {key: value for key, value in step.items() if key != "repeat"}
    if is_nested:
        mapping(step, ["repeat"])
        fields = step["repeat"]
    else:
        fields = {"times": step["repeat"], **(rest if "steps" in rest else {"steps": [rest] if rest else None})}
    with within("repeat"):
        repeat: Repeat = fill(fields, Repeat)
        if not 1 <= repeat.times <= MAX_STEPS or not repeat.steps:
            raise ConfigError(f"a repeat has steps, and runs from 1 to {MAX_STEPS:,} times")
        if repeat.as_ and not re.fullmatch(r"\w+", repeat.as_):
            raise ConfigError(f"{repeat.as_!r} is not a name of letters and digits", "as")
    return repeat
