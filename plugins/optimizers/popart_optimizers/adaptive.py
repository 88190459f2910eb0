"""PopART's AdaGrad, RMSProp and AdaDelta."""

from __future__ import annotations

import popart
from popart.plugin import DType, Hyper, PopartError, Step, optimizer
from popart_optimizers.adam import WeightDecayMode
from popart_optimizers.equations import AdaptiveMode, Squares, check_values, scalars
from popart_optimizers.keyed import KeyedOptimizer, OptimizerValueMap, Values, member


@optimizer("Adaptive", check=check_values)
def _rule(
    step: Step,
    *,
    learning_rate: Hyper,
    weight_decay: Hyper,
    alpha: Hyper,
    momentum: Hyper,
    eps: Hyper,
    mode: AdaptiveMode,
    weight_decay_mode: WeightDecayMode,
    like_tensorflow: bool,
    state_types: tuple[DType | None, ...],
) -> None:
    rate, decay, kept, inertia, floor = scalars(learning_rate, weight_decay, alpha, momentum, eps)
    decoupled = weight_decay_mode is WeightDecayMode.Decay
    variant = mode, decoupled, like_tensorflow, state_types
    Squares(rate, decay, kept, inertia, floor, *variant).update(step)


_DEFAULTS = {
    "learning_rate": 0.01,
    "weight_decay": 0.0,
    "alpha": 0.99,
    "momentum": 0.0,
    "eps": 1e-6,
}


class Adaptive(KeyedOptimizer):
    def __init__(
        self,
        values: Values,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: popart.DataType = popart.DataType.UNDEFINED,
        accl1_type: popart.DataType = popart.DataType.UNDEFINED,
        accl2_type: popart.DataType = popart.DataType.UNDEFINED,
        accl3_type: popart.DataType = popart.DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: str = "adaptive",
    ) -> None:
        if rmsprop_tf_variant and mode in (AdaptiveMode.AdaGrad, AdaptiveMode.AdaDelta):
            raise PopartError(f"rmsprop_tf_variant needs an RMSProp mode, got {mode.name}")
        super().__init__(
            _rule,
            _DEFAULTS,
            values,
            (),
            accum_type,
            mode=member(AdaptiveMode, mode),
            weight_decay_mode=member(WeightDecayMode, weight_decay_mode),
            like_tensorflow=bool(rmsprop_tf_variant),
            state_types=(accl1_type.dtype, accl2_type.dtype, accl3_type.dtype),
        )

    def alphas(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "alpha")

    def momentums(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "momentum")

    def epss(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "eps")
