"""A run's results, and the Markdown table made from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean, median

from benchmarks.contenders import OURS


@dataclass
class Timing:
    losses: list[float] = field(default_factory=list)
    rounds: list[float] = field(default_factory=list)
    failure: str | None = None
    """Why the time does not count, if it does not."""

    @property
    def seconds(self) -> float | None:
        return None if self.failure else median(self.rounds)


@dataclass
class Result:
    workload: str
    flops: int
    floor_seconds: float
    timings: dict[str, Timing]

    @property
    def speed_up(self) -> float | None:
        """The fastest peer's time over ours."""
        peers = [x.seconds for name, x in self.timings.items() if name != OURS and x.seconds]
        ours = self.timings[OURS].seconds
        return min(peers) / ours if peers and ours else None


def _milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "failed"
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def table(results: Sequence[Result]) -> str:
    names = list(results[0].timings)
    rows = [["Workload", *names, "GFLOP", "Floor", "Fastest peer / ours"]]
    for each in results:
        times = [_milliseconds(each.timings[name].seconds) for name in names]
        limits = f"{each.flops / 1e9:.3g}", _milliseconds(each.floor_seconds)
        rows.append([each.workload, *times, *limits, _ratio(each.speed_up)])
    ratios = [each.speed_up for each in results if each.speed_up]
    # A mean that left out the failures would flatter us.
    mean = geometric_mean(ratios) if len(ratios) == len(results) else None
    rows.append(["Geometric mean", *[""] * (len(names) + 2), _ratio(mean)])
    return markdown(rows)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    lines = [rows[0], ["---", *["---:"] * (len(rows[0]) - 1)], *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
