"""PopART's Adam, with AdaMax and LAMB."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum

import numpy as np

import popart
from popart.plugin import DType, Hyper, NDArray, Snapshot, Step, optimizer
from popart_optimizers.equations import FIRST, SECOND, Moments, check_values, scalars
from popart_optimizers.keyed import KeyedOptimizer, OptimizerValueMap, Values, member


class AdamMode(Enum):
    Adam = 0
    AdamNoBias = 1
    AdaMax = 2
    Lamb = 3
    LambNoBias = 4


class WeightDecayMode(Enum):
    """Whether the decay is added to the step, or to the gradient that the moments follow."""

    Decay = 0
    L2Regularization = 1


@optimizer("Adam", check=check_values, folds=("state_scaling",))
def _rule(
    step: Step,
    *,
    learning_rate: Hyper,
    weight_decay: Hyper,
    beta1: Hyper,
    beta2: Hyper,
    eps: Hyper,
    max_weight_norm: Hyper,
    state_scaling: Hyper = 1.0,
    mode: AdamMode,
    corrects_bias: bool,
    weight_decay_mode: WeightDecayMode,
    first_type: DType | None,
    second_type: DType | None,
) -> None:
    rate, decay, first, second, floor, scaling, norm = scalars(
        learning_rate, weight_decay, beta1, beta2, eps, state_scaling, max_weight_norm
    )
    Moments(
        *(rate, decay, first, second, floor, scaling),
        decoupled_decay=weight_decay_mode is WeightDecayMode.Decay,
        corrects_bias=corrects_bias,
        infinity_norm=mode is AdamMode.AdaMax,
        max_weight_norm=norm if mode in (AdamMode.Lamb, AdamMode.LambNoBias) else None,
        first_dtype=first_type,
        second_dtype=second_type,
        clips_decay=True,
    ).update(step)


@_rule.restate
def _rescale(state: Mapping[str, NDArray], before: Snapshot, after: Snapshot) -> dict[str, NDArray]:
    old, new = (each.hyperparameters.get("state_scaling", 1.0) for each in (before, after))
    if old == new:
        return {}
    powers = {FIRST: 1, SECOND: 1 if after.settings["mode"] is AdamMode.AdaMax else 2}
    return {key: state[key].astype(np.float64) * (new / old) ** n for key, n in powers.items()}


_DEFAULTS = {
    "learning_rate": 0.1,
    "weight_decay": 0.0,
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-6,
    "max_weight_norm": 10.0,
}
_OLD_KEYS = {"maxWeightNorm": "defaultMaxWeightNorm"}


class Adam(KeyedOptimizer):
    """With `scaled_optimizer_state`, the moments keep the loss scale, to suit float16 state."""

    def __init__(
        self,
        values: Values,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: popart.DataType = popart.DataType.UNDEFINED,
        accl1_type: popart.DataType = popart.DataType.UNDEFINED,
        accl2_type: popart.DataType = popart.DataType.UNDEFINED,
        clip_norm_settings: Sequence[popart.ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: str = "adam",
    ) -> None:
        super().__init__(
            _rule,
            _DEFAULTS,
            {_OLD_KEYS.get(key, key): pair for key, pair in values.items()},
            clip_norm_settings,
            accum_type,
            mode=member(AdamMode, mode),
            corrects_bias=mode not in (AdamMode.AdamNoBias, AdamMode.LambNoBias),
            weight_decay_mode=member(WeightDecayMode, weight_decay_mode),
            first_type=accl1_type.dtype,
            second_type=accl2_type.dtype,
        )
        if scaled_optimizer_state:
            self.hyperparameters["state_scaling"] = self.loss_scaling

    def beta1s(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "beta1")

    def beta2s(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "beta2")

    def epss(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "eps")

    def maxWeightNorms(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "max_weight_norm")
