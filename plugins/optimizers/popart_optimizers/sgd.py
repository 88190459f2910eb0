"""PopART's stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum

import numpy as np

import popart
from popart.plugin import DType, Hyper, NDArray, Snapshot, Step, optimizer
from popart_optimizers.equations import COMBINED, FIRST, Momentum, check_values, descend, scalars
from popart_optimizers.keyed import KeyedOptimizer, OptimizerValueMap, Values, member


class SGDAccumulatorAndMomentum(Enum):
    """Whether gradients accumulate straight into the velocity (SGD1) or apart from it (SGD2)."""

    Combined = 0
    Separate = 1


@optimizer(
    "SGD", check=check_values, folds=("weight_decay", "momentum", "dampening", "velocity_scaling")
)
def _rule(
    step: Step,
    *,
    learning_rate: Hyper,
    weight_decay: Hyper,
    momentum: Hyper,
    dampening: Hyper,
    velocity_scaling: Hyper,
    nesterov: Hyper,
    combined: bool,
    velocity_type: DType | None,
) -> None:
    rate, decay, kept, damped, scaling, looks_ahead = scalars(
        learning_rate, weight_decay, momentum, dampening, velocity_scaling, nesterov
    )
    equations = Momentum(rate, decay, kept, damped, scaling, bool(looks_ahead), velocity_type)
    if kept.is_always(0):
        descend(step, rate * (1 - damped), decay)
    elif combined:
        equations.combined(step)
    else:
        equations.separate(step)


@_rule.restate
def _restate(state: Mapping[str, NDArray], before: Snapshot, after: Snapshot) -> dict[str, NDArray]:
    """Keep the true velocity as it was, under new values or a new weight."""
    old, new = before.hyperparameters, after.hyperparameters
    ratio = new["velocity_scaling"] / old["velocity_scaling"]
    if FIRST in state:
        return {} if ratio == 1 else {FIRST: state[FIRST] * ratio}
    if COMBINED not in state:
        return {}
    # A momentum of zero has left nothing of the velocity, which then starts again from rest.
    ratio *= new["momentum"] / old["momentum"] if old["momentum"] else 0
    old_decay, new_decay = (
        each["velocity_scaling"] * (1 - each["dampening"]) * each["weight_decay"]
        for each in (old, new)
    )
    if ratio == 1 and old_decay == new_decay == 0:
        return {}
    velocity = state[COMBINED].astype(np.float64) - old_decay * before.weight.astype(np.float64)
    return {COMBINED: ratio * velocity + new_decay * after.weight.astype(np.float64)}


_DEFAULTS = {
    "learning_rate": 0.1,
    "weight_decay": 0.0,
    "momentum": 0.0,
    "dampening": 0.0,
    "velocity_scaling": 1.0,
    "nesterov": 0.0,
}


class SGD(KeyedOptimizer):
    """v = momentum v + (1 - dampening) (g + weightDecay w), and then w = w - learningRate v."""

    def __init__(
        self,
        pyd: Values,
        clip_norm_settings: Sequence[popart.ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: popart.DataType = popart.DataType.UNDEFINED,
        accl1Type: popart.DataType = popart.DataType.UNDEFINED,
        debugContext: str = "sgd",
    ) -> None:
        variant = member(SGDAccumulatorAndMomentum, accumulatorAndMomentum)
        combined = variant is SGDAccumulatorAndMomentum.Combined
        super().__init__(
            _rule,
            _DEFAULTS,
            pyd,
            clip_norm_settings,
            accumType,
            combined=combined,
            velocity_type=None if combined else accl1Type.dtype,
        )

    def momentums(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "momentum")

    def dampenings(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "dampening")

    def velocityScalings(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "velocity_scaling")

    def nesterov(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "nesterov")


class ConstSGD(SGD):
    """SGD with no momentum, whose values are all compiled in."""

    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[popart.ClipNormSettings] = (),
    ) -> None:
        values = {
            "defaultLearningRate": (learning_rate, True),
            "defaultWeightDecay": (weight_decay, True),
            "lossScaling": (loss_scaling, True),
        }
        super().__init__(values, clip_norm_settings)
