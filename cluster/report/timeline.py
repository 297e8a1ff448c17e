"""The page's chart: a lane for each task, with its lives, steps and faults, and an arrow for each transfer."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from cluster.events import Call, StepFinished, TaskEvent
from cluster.report.spans import RUN_LANE, Rows, Span, lane_order
from cluster.report.summary import describe_failure, escaped, in_units
from cluster.report.trace import transfer_in

# In pixels. With many tasks, the rows get thin so that all fit on a screen.
_ROW, _THIN_ROW, _GAP = 17, 7, 3
_MANY_LANES = 16
_TIP_LINES = 8
_LEGEND = {"running": "running", "dead": "dead", "step": "step", "failed": "failed step", "fault": "fault"}
_LEGEND |= {"remark": "remark", "arrow": "tensor"}


def chart(spans: Sequence[Span], transfers: Sequence[Call], anchor: Callable[[StepFinished | TaskEvent], str]) -> str:
    if not spans:
        return ""
    # The axis starts at the first step: before it there is only the wait for TensorFlow to load.
    first = next((span.start for span in spans if isinstance(span.event, StepFinished)), spans[0].start)
    length = max(max(span.end for span in spans) - first, 1e-3)

    def share(moment: float) -> float:
        return max(moment - first, 0) / length

    lanes: dict[str, list[Span]] = defaultdict(list, {task: [] for call in transfers for task in call[:2]})
    for span in spans:
        lanes[span.lane].append(span)
    is_thin = len(lanes) > _MANY_LANES
    names, bars, middles, top = [], [], {}, 0
    for lane in sorted(lanes, key=lane_order):
        row_height = _THIN_ROW if is_thin and lane != RUN_LANE else _ROW
        rows = _rows_of(lanes[lane], is_thin)
        height = (max(rows, default=0) + 1) * row_height + _GAP
        names.append(f'<b style="height:{height}px">{escaped(lane)}</b>')
        bars.append(f'<div class="lane" style="height:{height}px;--row:{row_height - 1}px">')
        for span, row in zip(lanes[lane], rows, strict=True):
            place = f"left:{share(span.start):.5%};width:{share(span.end) - share(span.start):.5%}"
            link = f' href="#{name}"' if span.event and (name := anchor(span.event)) else ""
            is_wide = row_height == _ROW and (span.kind != "step" or span.end - span.start > length / 500)
            bars.append(
                f'<a class="{span.kind}" style="{place};top:{row * row_height}px"{link}'
                f' data-tip="{escaped(_tip(span, first))}">'
                f"{escaped(span.label) if is_wide and span.kind != 'remark' else ''}</a>"
            )
        bars.append("</div>")
        middles[lane], top = top + row_height // 2, top + height
    arrows = "".join(_arrow(call, share, middles) for call in transfers)
    kinds = {span.kind for span in spans} | ({"arrow"} if arrows else set())
    legend = "".join(f'<i class="{kind}"></i>{name}' for kind, name in _LEGEND.items() if kind in kinds)
    return (
        f'<figure data-seconds="{length}"><figcaption><span class="legend">{legend}</span>'
        '<span>Ctrl and the wheel, or <button data-zoom="2" aria-label="Zoom in">+</button>'
        '<button data-zoom="0.5" aria-label="Zoom out">&minus;</button><button data-zoom="0">fit</button></span>'
        f'</figcaption><div class="chart{" thin" * is_thin}"><div class="names"><b class="corner"></b>{"".join(names)}'
        f'</div><div class="plot"><div class="axis"></div><div class="lanes">{"".join(bars)}'
        f'<svg width="100%" height="{top}">{arrows}</svg></div></div></div></figure>'
    )


def _rows_of(spans: Sequence[Span], is_thin: bool) -> list[int]:
    """Lives come first, then steps, and then as many rows as faults overlap. In a thin lane, steps lie on the lives."""
    has_lives = any(span.kind in ("running", "dead") for span in spans)
    has_steps = any(span.kind in ("step", "failed", "remark") for span in spans)
    step_row, faults = int(has_lives and not is_thin), Rows()
    fault_row = step_row + 1 if has_steps else int(has_lives)
    fixed = {"running": 0, "dead": 0, "step": step_row, "failed": step_row, "remark": step_row}
    return [fixed[one.kind] if one.kind in fixed else fault_row + faults.place(one.start, one.end) for one in spans]


def _tip(span: Span, first: float) -> str:
    lines = [
        span.label,
        f"at {max(span.start - first, 0):.3f} s" + f" for {span.end - span.start:.3g} s" * (span.end > span.start),
    ]
    if isinstance(event := span.event, StepFinished):
        lines += describe_failure("line", event).splitlines()[:_TIP_LINES] if event.failure else [event.result]
    elif event:
        lines += [f"then it {event.detail or event.change}", *event.output.splitlines()[-_TIP_LINES:]]
    return "\n".join(filter(None, lines))


def _arrow(call: Call, share: Callable[[float], float], middles: dict[str, int]) -> str:
    source, target = transfer_in(call) or call[:2]
    tip = f"{in_units(call.bytes)} from {source} to {target}\n{call.method}, {(call.ended - call.began) * 1000:.2f} ms"
    ends = f'x1="{share(call.began):.5%}" y1="{middles[source]}" x2="{share(call.ended):.5%}" y2="{middles[target]}"'
    return f'<line {ends} data-tip="{escaped(tip)}"/>'
