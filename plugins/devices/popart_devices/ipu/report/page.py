"""The HTML report. Every name passes through `escape`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from string import Template

import numpy as np

from popart.plugin import NDArray
from popart_devices.ipu.prediction import Cost, Prediction
from popart_devices.ipu.report.text import UNBACKED, fullest_tile, headline
from popart_devices.ipu.simulator import Kind

_LEFT, _WIDTH, _HEIGHT, _TOP = 70, 920, 110, 10
_COLUMNS = 460


def page(profile: Prediction) -> str:
    ipus = range(profile.mapped.ipus)
    backing = "These figures are predictions."
    if profile.unmeasured:
        backing += f" * {UNBACKED}: {', '.join(profile.unmeasured)}."
    held = ([escape(name), f"{size:,}"] for name, size in profile.largest_tensors())
    return Template((files(__package__) / "page.html").read_text("utf-8")).substitute(
        headline=escape(headline(profile)),
        backing=backing,
        memory="".join(_memory(profile, ipu) for ipu in ipus),
        fullest=fullest_tile(profile).replace(" needs", ", which needs"),
        tensors=_table(["It holds", "Bytes"], held),
        liveness="".join(_liveness(profile, ipu) for ipu in ipus),
        ops=_costs(profile.ops),
        nodes=_costs(profile.nodes[:50]),
        pipeline=_pipeline(profile),
    )


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    return f"<table><tr><th>{'</th><th>'.join(heads)}</th></tr>{body}</table>"


def _costs(costs: Sequence[Cost]) -> str:
    most = max((each.cycles for each in costs), default=0) or 1

    def row(each: Cost) -> list[str]:
        parts = {"first": each.compute, "second": each.exchange, "third": each.sync}
        bar = "".join(f'<i class="{k}" style="width:{x / most:.2%}"></i>' for k, x in parts.items())
        name = escape(each.name) + ("" if each.measured else " *")
        return [name, *(f"{x:,.0f}" for x in parts.values()), f'<div class="bar">{bar}</div>']

    return _table(["Op", "Compute", "Exchange", "Sync", ""], map(row, costs))


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _box(style: str, x: float, y: float, width: float, height: float, title: str) -> str:
    place = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    return f'<rect class="{style}" {place}><title>{escape(title)}</title></rect>'


def _svg(height: float, parts: Iterable[str]) -> str:
    size = f'viewBox="0 0 {_LEFT + _WIDTH + 10} {height}" shape-rendering="crispEdges"'
    return f'<svg {size} role="img">{"".join(parts)}</svg>'


def _stacked(
    profile: Prediction, lower: NDArray, total: NDArray, titles: Sequence[str], caption: str
) -> str:
    """Where there are too many to draw, each column shows the tallest of its neighbours."""
    capacity, floor = profile.chip.tile_bytes, _TOP + _HEIGHT
    scale = _HEIGHT / max(capacity, profile.tile_memory.max())
    groups = np.array_split(np.arange(len(total)), min(len(total), _COLUMNS))
    width, parts = _WIDTH / len(groups), []
    for column, group in enumerate(groups):
        at = group[total[group].argmax()]
        x, title = _LEFT + column * width, f"{titles[at]}: {total[at]:,} bytes"
        for style, size in (("second", total[at] * scale), ("first", lower[at] * scale)):
            parts.append(_box(style, x, floor - size, width, size, title))
    y = floor - capacity * scale
    parts += [
        f'<path class="capacity" d="M{_LEFT} {y:.1f}h{_WIDTH}"/>',
        _text(_LEFT - 6, y + 4, f"{capacity / 1024:.0f} KiB", "end"),
        _text(_LEFT, floor + 15, caption),
    ]
    return _svg(floor + 24, parts)


def _memory(profile: Prediction, ipu: int) -> str:
    total = profile.tile_memory[ipu]
    titles = [f"tile {tile}" for tile in range(len(total))]
    caption = f"IPU {ipu}, tiles 0 to {len(total) - 1}: at most {total.max():,} bytes"
    return _stacked(profile, profile.always_live[ipu], total, titles, caption)


def _liveness(profile: Prediction, ipu: int) -> str:
    mapped, kinds = profile.mapped, (Kind.ALLOCATE, Kind.RELEASE)
    found = [i for i, x in enumerate(mapped.instructions) if x.ipu == ipu and x.kind in kinds]
    if not found:
        return ""
    lower = np.full(len(found), int(profile.always_live[ipu].mean()))
    total = lower + profile.outcome.records["fullest_bytes"][found]
    titles = [str(step and (step.node or step.label)) for step in (mapped.steps[i] for i in found)]
    return _stacked(profile, lower, total, titles, f"IPU {ipu}, from its first op to its last")


def _pipeline(profile: Prediction) -> str:
    """The turns in which the pipeline is full are drawn as one."""
    events = profile.outcome.events
    if profile.bubble is None:
        return "<p>This program is not pipelined.</p>"
    turns = [events[events["turn"] == turn] for turn in np.unique(events["turn"])]
    lengths = [each["end"].max() - each["start"].min() for each in turns]
    scale, x, floor = _WIDTH / (sum(lengths) or 1), float(_LEFT), 26 * profile.mapped.ipus
    parts = [_text(0, 26 * ipu + 16, f"IPU {ipu}") for ipu in range(profile.mapped.ipus)]
    backward = (events["stage"].max() // 2 + 1) if profile.plan.loss else np.inf
    for turn, length in zip(turns, lengths, strict=True):
        for stage, ipu, number, _, start, end in turn.tolist():
            left = x + (start - turn["start"].min()) * scale
            title = f"stage {stage}, micro-batch {number - stage}: {end - start:,.0f} cycles"
            style = "second" if stage >= backward else "first"
            parts.append(_box(style, left, 26 * ipu, max((end - start) * scale - 1, 1), 22, title))
        if (repeats := turn["repeats"][0]) > 1:
            parts.append(_text(x + length * scale / 2, floor + 12, f"x {repeats:,}", "middle"))
        x += length * scale
    key = '<i class="key first"></i>forward (the last with its gradient)'
    key += '<i class="key second"></i>backward'
    words = f"The busiest IPU waits {profile.bubble:.1%} of the time. Stages:{key}"
    return f"<p>{words}</p>{_svg(floor + 20, parts)}"
