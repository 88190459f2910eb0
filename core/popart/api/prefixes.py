"""The functions that return PopART's reserved prefixes, such as `reservedGradientPrefix`."""

from __future__ import annotations

from collections.abc import Callable

from popart import names

_SCALARS = (
    *("weightDecayScaleFactor0", "scaledLearningRate0", "scaledWeightDecay1"),
    *("scaledLearningRate1", "dampeningScaleFactor1", "scaledMomentum1", "learningRate"),
    *("weightDecay", "lossScaling", "maxWeightNorm", "adamBeta1", "adamBeta2", "adamEps", "step"),
)
_PREFIXES = names.RESERVED_PREFIXES | {
    scope + scalar[0].upper() + scalar[1:]: scalar + infix
    for scalar in _SCALARS
    for scope, infix in (("Default", names.DEFAULT_SCALAR), ("Specific", names.SPECIFIC_SCALAR))
}


def _returning(prefix: str) -> Callable[[], str]:
    return lambda: prefix


PREFIX_FUNCTIONS = {f"reserved{key}Prefix": _returning(text) for key, text in _PREFIXES.items()}
