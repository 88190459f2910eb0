"""What `fit` leaves on disk for people to read: a table of the epochs, and a plot of the loss."""

from __future__ import annotations

import csv
import io
import os
from array import array
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

import numpy as np

from popart.plugin import PopartError, replacing

FilePath: TypeAlias = str | os.PathLike[str]
History: TypeAlias = Sequence[Mapping[str, float]]

_PLOT_FORMATS = ".png", ".svg", ".pdf"
_MOST_POINTS = 1000


class Recorder:
    def __init__(self, table: FilePath | None, plot: FilePath | None) -> None:
        if plot and Path(plot).suffix.lower() not in _PLOT_FORMATS:
            formats = ", ".join(_PLOT_FORMATS)
            raise PopartError(f"a plot's name must end in one of {formats}, got {str(plot)!r}")
        if plot and find_spec("matplotlib") is None:
            raise PopartError("a plot needs Matplotlib, which open-popart's extra 'plot' installs")
        self._table, self._plot, self._losses = table, plot, array("f")

    def add_step(self, loss: float) -> None:
        if self._plot:
            self._losses.append(loss)

    def write_table(self, history: History) -> None:
        if self._table:
            text = io.StringIO()
            writer = csv.DictWriter(text, list(dict.fromkeys(x for row in history for x in row)))
            writer.writeheader()
            writer.writerows(history)
            with replacing(self._table, durable=False) as file:
                file.write(text.getvalue().encode())

    def write_plot(self, history: History, steps: int) -> None:
        """`steps` is the number of the last step that was added."""
        if not self._plot or not self._losses:
            return
        from matplotlib.figure import Figure

        figure = Figure((7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="step", ylabel="loss")
        points = np.stack([np.arange(1 - len(self._losses), 1) + steps, np.array(self._losses)])
        groups = np.array_split(points, min(len(self._losses), _MOST_POINTS), axis=1)
        axes.plot(*np.array([x.mean(1) for x in groups]).T, "C0", alpha=0.3, label="steps")
        styles = {"loss": ("C0.-", "mean of the epoch"), "validation_loss": ("C1.-", "validation")}
        for key, (style, label) in styles.items():
            if rows := [(row["steps"], row[key]) for row in history if key in row]:
                axes.plot(*np.array(rows).T, style, label=label)
        axes.legend()
        with replacing(self._plot, durable=False) as file:
            figure.savefig(file, format=Path(self._plot).suffix[1:].lower(), dpi=150)
