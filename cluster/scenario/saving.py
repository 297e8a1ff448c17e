"""Writes a scenario that chaos or a drill has found."""

from collections.abc import Iterable

import yaml


def to_yaml(cluster: object, steps: Iterable[object], comment: str = "") -> str:
    """With each step on one line, so that a report's line numbers are known before the file is written."""
    comments = [f"# {line}" for line in ascii(comment)[1:-1].split("\\n") if comment]
    return "\n".join([*comments, f"cluster: {_flow(cluster)}", "steps:", *(f"  - {_flow(step)}" for step in steps), ""])


def _flow(value: object) -> str:
    return str(yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=10**6)).strip()
