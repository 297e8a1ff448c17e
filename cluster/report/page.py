"""The history as one self-contained page. It loads nothing, and no script but its own may run."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from importlib import resources

from cluster.events import Event, StepFinished, TaskEvent
from cluster.report.spans import lane_order, spans_of
from cluster.report.summary import ScenarioSummary, describe_failure, escaped, in_units, remark_of, summarize
from cluster.report.timeline import chart
from cluster.report.trace import Digest

# A browser lays out a table only when it comes into view.
_ROWS_PER_TABLE = 200
_ARROWHEAD = (
    '<svg width="0" height="0"><marker id="head" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="5" markerHeight="5"'
    ' orient="auto"><path d="M0 0L6 3L0 6z"/></marker></svg>'
)


def to_html(events: Iterable[Event], digest: Digest | None = None) -> str:
    style, script = (resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    sections = "".join(_section(number, scenario, digest) for number, scenario in enumerate(summarize(events)))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><title>tfcluster report</title>'
        f'<style>{style}</style><body>{sections}{_ARROWHEAD}<pre id="tip" hidden></pre>'
        f"<script>{script}</script></html>\n"
    )


def _section(number: int, scenario: ScenarioSummary, digest: Digest | None) -> str:
    def anchor(event: StepFinished | TaskEvent) -> str:
        if isinstance(event, StepFinished):
            return f"step-{number}-{event.number}"
        return "" if event.attempt is None else f"output-{number}-{event.time}"

    verdict, steps = "passed" if scenario.ok else "failed", scenario.steps
    ran = f"{len(steps)} of {max(scenario.planned_steps, len(steps))} steps ran in" if steps else "It ran for"
    failed = [step for step in steps if step.failure]
    problems = [*filter(None, [scenario.error]), *(describe_failure(scenario.file, step) for step in failed)]
    transfers = (
        [call for call in digest.largest if 0 <= call.ended - scenario.began <= scenario.seconds] if digest else []
    )
    parts = [
        f'<h1><span class="verdict {verdict}">{verdict}</span> {escaped(scenario.file)}</h1>',
        f"<p>{ran} {scenario.seconds:.2f} s.</p>",
        # Only their first lines, so that the timeline is on the first screen.
        *(f'<p class="headline">{escaped(problem.splitlines()[0])}</p>' for problem in problems[:1]),
        chart(spans_of(scenario), transfers, anchor),
        f'<h2>What went wrong</h2><pre class="failure">{escaped(scenario.error)}</pre>' if scenario.error else "",
    ]
    for step in failed:
        assert step.failure
        parts.append(f"<h2>Step {step.number}: {escaped(step.summary)}</h2>")
        parts.append(f'<pre class="failure">{escaped(describe_failure(scenario.file, step))}</pre>')
        parts += [
            f"<h3>Log of {escaped(task)}</h3><pre>{escaped(log)}</pre>" for task, log in step.failure.logs.items()
        ]
    if remarks := [f"<pre>{escaped(said)}</pre>" for event in scenario.events if (said := remark_of(event))]:
        parts += ["<h2>Remarks</h2>", *remarks]
    endings = [event for event in scenario.events if isinstance(event, TaskEvent) and event.attempt is not None]
    endings = [event for event in endings if event.change in ("finished", "killed", "died")]
    parts += ["<h2>Attempts</h2>"] * bool(endings)
    for event in sorted(endings, key=lambda event: (event.attempt, lane_order(event.task))):
        parts.append(
            f"<details{' open' * (event.change == 'died' or len(endings) <= 4)}><summary>Attempt {event.attempt}:"
            f" {escaped(event.task)} {escaped(event.detail)}</summary>"
            f'<pre id="{anchor(event)}">{escaped(event.output) or "It wrote nothing."}</pre></details>'
        )
    rows = [
        f'<tr id="{anchor(step)}"{" class=wrong" * bool(step.failure)}><td>{step.number}<td>{step.line or ""}'
        f"<td>{step.seconds * 1000:.1f}<td>{escaped(step.summary)}"
        f"<td>{'failed' if step.failure else escaped(step.result)}"
        for step in steps
    ]
    parts += [
        _links(digest) if digest and not number else "",
        _table("Steps", ["#", "line", "ms", "step", "result"], rows),
    ]
    return f"<section>{''.join(parts)}</section>"


def _links(digest: Digest) -> str:
    rows = [
        f"<tr><td>{escaped(source)}<td>{escaped(target)}<td>{in_units(traffic.bytes)}<td>{traffic.calls}"
        for (source, target), traffic in sorted(digest.links.items(), key=lambda item: -item[1].bytes)
    ]
    shown = len(digest.largest)
    notes = f"<p>The timeline has the largest {shown} of {digest.transfers} transfers.</p>" * (shown < digest.transfers)
    notes += f"<p>{digest.dropped} calls came too fast to be traced.</p>" * bool(digest.dropped)
    return _table("Links", ["from", "to", "bytes", "calls"], rows) + notes


def _table(title: str, columns: Sequence[str], rows: Sequence[str]) -> str:
    head = "<tr>" + "".join(f"<th>{column}" for column in columns)
    tables = (
        f'<div class="{title.lower()}"><table>{head * (not at)}{"".join(rows[at : at + _ROWS_PER_TABLE])}</table></div>'
        for at in range(0, len(rows), _ROWS_PER_TABLE)
    )
    return f"<h2>{title}</h2>{''.join(tables)}" if rows else ""
