"""The optimizers that are asked for by name. They have PyTorch's equations and defaults."""

from __future__ import annotations

from popart.array import where
from popart.plugin import Hyper, Step, UpdateRule, hookimpl, optimizer
from popart_optimizers.equations import (
    Moments,
    Momentum,
    check_values,
    count_step,
    descend,
    scalars,
)


@optimizer("sgd", check=check_values)
def sgd(
    step: Step,
    *,
    learning_rate: Hyper = 1e-3,
    momentum: Hyper = 0.0,
    dampening: Hyper = 0.0,
    weight_decay: Hyper = 0.0,
    nesterov: bool = False,
) -> None:
    rate, decay, kept, damped, scaling = scalars(
        learning_rate, weight_decay, momentum, dampening, 1
    )
    if kept.is_always(0):
        descend(step, rate, decay)
        return
    if not damped.is_always(0):
        # Unlike PopART, PyTorch damps neither the first gradient nor one that has no momentum.
        damped = where((count_step(step) == 1) | (kept == 0), 0, damped)
    Momentum(rate, decay, kept, damped, scaling, nesterov).separate(step)


def _adam(name: str, default_decay: float, *, decoupled_decay: bool) -> UpdateRule:
    @optimizer(name, check=check_values)
    def rule(
        step: Step,
        *,
        learning_rate: Hyper = 1e-3,
        beta1: Hyper = 0.9,
        beta2: Hyper = 0.999,
        eps: Hyper = 1e-8,
        weight_decay: Hyper = default_decay,
    ) -> None:
        rate, decay, first, second, floor, scaling = scalars(
            learning_rate, weight_decay, beta1, beta2, eps, 1
        )
        Moments(rate, decay, first, second, floor, scaling, decoupled_decay).update(step)

    return rule


adam = _adam("adam", 0.0, decoupled_decay=False)
adamw = _adam("adamw", 1e-2, decoupled_decay=True)


@hookimpl
def popart_optimizers() -> list[UpdateRule]:
    return [sgd, adam, adamw]
