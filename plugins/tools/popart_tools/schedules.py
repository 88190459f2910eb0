"""Learning rates that change from step to step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from popart.plugin import not_found
from popart_tools.batches import whole_number

_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class Schedule:
    """Rises evenly to `peak` in `warmup` steps, and then follows `shape` to 0 at `steps`."""

    shape: str
    peak: float
    steps: int
    warmup: int = 0

    def __post_init__(self) -> None:
        if self.shape not in _SHAPES:
            raise not_found("schedule", self.shape, _SHAPES)
        whole_number(
            "the schedule's steps", self.steps, max(whole_number("warmup", self.warmup, 0), 1)
        )

    def __call__(self, step: int) -> float:
        """The rate for the update that has `step` updates before it."""
        if step < self.warmup:
            return self.peak * (step + 1) / self.warmup
        progress = (step - self.warmup) / max(self.steps - self.warmup, 1)
        return self.peak * _SHAPES[self.shape](min(progress, 1))
