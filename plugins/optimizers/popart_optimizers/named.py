"""The optimizers that are asked for by name. They have PyTorch's equations and defaults."""

from __future__ import annotations

from typing import Any

from popart.array import where
from popart.plugin import Hyper, Step, UpdateRule, hookimpl, optimizer
from popart_optimizers.equations import (
    AdaptiveMode,
    Moments,
    Momentum,
    Squares,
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


def _adam(
    name: str, default_rate: float, default_decay: float, *, decoupled_decay: bool, **variant: Any
) -> UpdateRule:
    @optimizer(name, check=check_values)
    def rule(
        step: Step,
        *,
        learning_rate: Hyper = default_rate,
        beta1: Hyper = 0.9,
        beta2: Hyper = 0.999,
        eps: Hyper = 1e-8,
        weight_decay: Hyper = default_decay,
    ) -> None:
        rate, decay, first, second, floor, scaling = scalars(
            learning_rate, weight_decay, beta1, beta2, eps, 1
        )
        Moments(rate, decay, first, second, floor, scaling, decoupled_decay, **variant).update(step)

    return rule


adam = _adam("adam", 1e-3, 0.0, decoupled_decay=False)
adamw = _adam("adamw", 1e-3, 1e-2, decoupled_decay=True)
adamax = _adam("adamax", 2e-3, 0.0, decoupled_decay=False, infinity_norm=True, eps_in_maximum=True)


@optimizer("lamb", check=check_values)
def lamb(
    step: Step,
    *,
    learning_rate: Hyper = 1e-3,
    beta1: Hyper = 0.9,
    beta2: Hyper = 0.999,
    eps: Hyper = 1e-6,
    weight_decay: Hyper = 0.0,
    max_weight_norm: Hyper = 10.0,
) -> None:
    """PyTorch has none, so this has PopART's equations."""
    rate, decay, first, second, floor, scaling, norm = scalars(
        learning_rate, weight_decay, beta1, beta2, eps, 1, max_weight_norm
    )
    Moments(rate, decay, first, second, floor, scaling, True, max_weight_norm=norm).update(step)


@optimizer("rmsprop", check=check_values)
def rmsprop(
    step: Step,
    *,
    learning_rate: Hyper = 1e-2,
    alpha: Hyper = 0.99,
    eps: Hyper = 1e-8,
    weight_decay: Hyper = 0.0,
    momentum: Hyper = 0.0,
    centered: bool = False,
) -> None:
    mode = AdaptiveMode.CenteredRMSProp if centered else AdaptiveMode.RMSProp
    _squares(step, mode, learning_rate, weight_decay, alpha, momentum, eps)


@optimizer("adagrad", check=check_values)
def adagrad(
    step: Step, *, learning_rate: Hyper = 1e-2, eps: Hyper = 1e-10, weight_decay: Hyper = 0.0
) -> None:
    _squares(step, AdaptiveMode.AdaGrad, learning_rate, weight_decay, 0, 0, eps)


@optimizer("adadelta", check=check_values)
def adadelta(
    step: Step,
    *,
    learning_rate: Hyper = 1.0,
    rho: Hyper = 0.9,
    eps: Hyper = 1e-6,
    weight_decay: Hyper = 0.0,
) -> None:
    _squares(step, AdaptiveMode.AdaDelta, learning_rate, weight_decay, rho, 0, eps)


def _squares(step: Step, mode: AdaptiveMode, *values: Hyper) -> None:
    rate, decay, alpha, momentum, eps = scalars(*values)
    Squares(rate, decay, alpha, momentum, eps, mode).update(step)


@hookimpl
def popart_optimizers() -> list[UpdateRule]:
    return [sgd, adam, adamw, adamax, lamb, rmsprop, adagrad, adadelta]
