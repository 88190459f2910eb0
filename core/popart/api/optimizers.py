"""The values that optimizers take. The optimizers themselves are plugins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class OptimizerValue(NamedTuple):
    value: float = 0.0
    constant: bool = True

    def val(self) -> float:
        return self.value

    def isConst(self) -> bool:
        return self.constant


@dataclass(frozen=True)
class ClipNormSettings:
    """A group of weights whose gradients are clipped together. None means all weights."""

    weightIds: Sequence[str] | None
    maxNorm: float

    @classmethod
    def clipWeights(cls, weightIds: Sequence[str], maxNorm: float) -> ClipNormSettings:
        return cls(weightIds, maxNorm)

    @classmethod
    def clipAllWeights(cls, maxNorm: float) -> ClipNormSettings:
        return cls(None, maxNorm)
