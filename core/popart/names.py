"""The tensor-name prefixes that core itself uses, and the check that keeps models off them."""

from __future__ import annotations

import re

GRADIENT = "Gradient___"
UPDATED_VARIABLE = "UpdatedVar___"
RANDOM_SEED = "randomSeed___"
ANCHOR_FINAL = "anchorFinal___"
CONSTANT_VALUE = "ConstValue___"
LOSS_SCALING = "lossScaling_"
GLOBAL_NORM = "GlobalNorm___"
MEAN_LOSS = "MeanLoss___"
LOSS_SCALE_FACTOR = "lossScaleUpdateFactor"
RESIDUAL = "Residual___"

# Keyed by the X of PopART's `reservedXPrefix()`.
RESERVED_PREFIXES = {
    **{
        name: f"{name}___"
        for name in (
            *("Gradient", "Accum", "Accl", "Accl1", "Accl2", "Accl3", "Counter", "Step"),
            *("UpdatedVar", "AdamUpdater", "AdaptiveUpdater", "LambR1Sq", "LambR2Sq"),
            *("GlobalNorm", "Stashed", "Restored", "RemoteArg", "Index", "Init", "ConcatInit"),
            *("ConstValue", "LoopCond"),
        )
    },
    "AcclToReduce": "AcclIntoReduce___",
    "AcclToUpdate": "AcclIntoUpdate___",
    "AcclFinalOut": "AcclOutOfAcclUpdate___",
    "FinalReducedGrad": "FinalReducedGradient___",
    "LoopIterator": "Iterator___",
    "RandomSeed": RANDOM_SEED,
    "SeedModifier": "randomSeedModifier___",
    "AutomaticLossScale": "AutomaticLossScaleProxy___",
    "LossScaling": LOSS_SCALING,
    "LossScalingRatio": "LossScalingRatio_",
    "PreviousLossScaling": "PreviousLossScaling_",
}
DEFAULT_SCALAR = "___default___"
SPECIFIC_SCALAR = "___specific___"

_RESERVED = re.compile(
    "|".join(
        [
            *RESERVED_PREFIXES.values(),
            *(
                ANCHOR_FINAL,
                DEFAULT_SCALAR,
                SPECIFIC_SCALAR,
                MEAN_LOSS,
                LOSS_SCALE_FACTOR,
                RESIDUAL,
            ),
        ]
    )
)


def reserved_part(name: str) -> str | None:
    """The reserved prefix that `name` holds anywhere, if it holds one."""
    found = _RESERVED.search(name)
    return found and found.group()


def camel_case(name: str) -> str:
    """PopART's spelling of a parameter: `ignore_index` is `ignoreIndex`, `lambda_` is `lambda`."""
    first, *others = name.split("_")
    return first + "".join(map(str.capitalize, others))
