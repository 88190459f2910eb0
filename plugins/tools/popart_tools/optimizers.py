"""The optimizer that a trainer uses, from a name or an object."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from math import inf
from numbers import Real
from typing import Any

from popart.plugin import (
    CLIP_NORMS,
    ClipNorm,
    Hyperparameter,
    Optimizer,
    PopartError,
    quoted,
    registry,
)

LEARNING_RATE = "learning_rate"
DEFAULT_LEARNING_RATE = 1e-3


def choose_optimizer(
    choice: str | Optimizer, learning_rate: float | None, keywords: Mapping[str, Any]
) -> Optimizer:
    """The result's learning rate can change without recompiling."""
    if isinstance(choice, str):
        rule = registry.optimizer(choice)
        parameter = rule.signature.statics.get(LEARNING_RATE)
        if learning_rate is None and parameter and not parameter.required:
            learning_rate = learning_rate_of(rule(**keywords))
        rate = _variable(DEFAULT_LEARNING_RATE if learning_rate is None else learning_rate)
        return rule(learning_rate=rate, **keywords)
    if not isinstance(choice, Optimizer):
        raise PopartError(
            f"the optimizer must be a name or an object such as popart.Adam(), got {choice!r}"
        )
    if keywords:
        raise PopartError(f"{quoted(keywords)} can go only with an optimizer that is given by name")
    return with_learning_rate(
        choice, learning_rate_of(choice) if learning_rate is None else learning_rate
    )


def set_safeguards(
    optimizer: Optimizer, max_gradient_norm: float | None, loss_scaling: float | str | None
) -> None:
    if max_gradient_norm is not None:
        if optimizer.settings.get(CLIP_NORMS):
            raise PopartError("max_gradient_norm is for an optimizer with no clip_norm_settings")
        optimizer.settings[CLIP_NORMS] = (ClipNorm(None, max_gradient_norm),)
    if loss_scaling is not None and not isinstance(loss_scaling, str):
        optimizer.loss_scaling = Hyperparameter(float(loss_scaling))
    optimizer.check()


def learning_rate_of(optimizer: Optimizer) -> float:
    if LEARNING_RATE not in optimizer.hyperparameters:
        raise PopartError(f"the optimizer {optimizer.rule.name!r} has no {LEARNING_RATE!r}")
    return optimizer.hyperparameters[LEARNING_RATE].value


def with_learning_rate(optimizer: Optimizer, rate: float) -> Optimizer:
    return Optimizer(
        optimizer.rule,
        optimizer.hyperparameters | {LEARNING_RATE: _variable(rate)},
        dict(optimizer.settings),
        copy.deepcopy(optimizer.specific),
        optimizer.loss_scaling,
    )


def _variable(rate: object) -> Hyperparameter:
    if not isinstance(rate, Real) or not 0 <= float(rate) < inf:
        raise PopartError(f"the learning rate must be a finite number of at least 0, got {rate!r}")
    return Hyperparameter(float(rate), constant=False)
