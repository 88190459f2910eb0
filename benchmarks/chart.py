"""Draws a run's speed-ups, for the README."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import Result


def draw(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(7, 3.2), layout="tight")
    axes = figure.subplots()
    timed = [each for each in reversed(results) if each.speed_up]
    bars = axes.barh([each.workload for each in timed], [each.speed_up or 0 for each in timed])
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Training speed over the fastest of PyTorch, torch.compile and JAX")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
