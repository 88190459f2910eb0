"""The update equations, which PopART's optimizers and the PyTorch-like named ones share.

Hyperparameters are float64 scalars. They are multiplied together before they meet a tensor, and
a term whose factor is a constant zero is left out. Node types and tensor names are PopART's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from popart.array import Array, Operand, asarray, maximum, minimum, sqrt, where
from popart.plugin import FLOAT32, FLOAT64, RESERVED_PREFIXES, DType, PopartError, Step, is_half

COMBINED = RESERVED_PREFIXES["Accl"]
FIRST = RESERVED_PREFIXES["Accl1"]
SECOND = RESERVED_PREFIXES["Accl2"]
THIRD = RESERVED_PREFIXES["Accl3"]


def scalars(*hyperparameters: Operand) -> list[Array]:
    return [asarray(each, FLOAT64) for each in hyperparameters]


def _wide(x: Array) -> Array:
    """Half precision would round the scalars that meet `x`, and turn an epsilon into zero."""
    return x.astype(FLOAT32) if is_half(x.dtype) else x


def _weighted(x: Array, *factors: Array) -> Array:
    if any(factor.is_always(0) for factor in factors):
        return asarray(0.0, _wide(x).dtype)
    return math.prod(factors[1:], start=factors[0]).astype(_wide(x).dtype) * _wide(x)


def count_step(step: Step) -> Array:
    """How many updates the weight has had, this one included."""
    count = step.state(RESERVED_PREFIXES["Step"], shape=(), dtype=FLOAT32)
    return step.assign(count, count + 1, op_type="StepUpdate").astype(FLOAT64)


def descend(step: Step, learning_rate: Array, weight_decay: Array) -> None:
    """SGD0, which has no velocity."""
    kept = step.weight
    if not weight_decay.is_always(0):
        kept = _weighted(kept, 1 - learning_rate * weight_decay)
    result = _wide(kept) - _weighted(step.grad, learning_rate)
    step.assign(step.weight, result, op_type="SGD0VarUpdate")


@dataclass(frozen=True, eq=False)
class Momentum:
    """v = momentum v + (1 - dampening) (g + weight_decay w), stored times `scaling`."""

    learning_rate: Array
    weight_decay: Array
    momentum: Array
    dampening: Array
    scaling: Array
    nesterov: bool
    dtype: DType | None = None

    def combined(self, step: Step) -> None:
        """SGD1: the state is already decayed for the next step, so gradients add straight in."""
        initial = self._decay_term(step.weight)
        velocity = step.state(COMBINED, dtype=self.dtype, initial=initial)
        velocity = self._add_gradient(step, velocity, RESERVED_PREFIXES["AcclToUpdate"] + step.name)
        weight = self._move(step, velocity)
        self._decay(step, velocity, weight, RESERVED_PREFIXES["AcclFinalOut"] + step.name)

    def separate(self, step: Step) -> None:
        """SGD2: the state is the velocity itself."""
        velocity = self._decay(step, step.state(FIRST, dtype=self.dtype), step.weight)
        self._move(step, self._add_gradient(step, velocity))

    def _decay_term(self, weight: Array) -> Array:
        return _weighted(weight, self.weight_decay, 1 - self.dampening, self.scaling)

    def _decay(self, step: Step, velocity: Array, weight: Array, name: str = "") -> Array:
        result = _weighted(velocity, self.momentum) + self._decay_term(weight)
        return step.assign(velocity, result, op_type="SGD1AcclUpdate", name=name)

    def _add_gradient(self, step: Step, velocity: Array, name: str = "") -> Array:
        result = _wide(velocity) + _weighted(step.grad, 1 - self.dampening, self.scaling)
        return step.assign(velocity, result, op_type="Accumulate", name=name)

    def _move(self, step: Step, velocity: Array) -> Array:
        direction, rate = velocity, self.learning_rate / self.scaling
        if self.nesterov:
            ahead = step.grad + _weighted(step.weight, self.weight_decay)
            ahead += _weighted(velocity, self.momentum / self.scaling)
            name = f"{step.name}_nesterovGrad"
            direction = step.compute(ahead, op_type="SGD1Nesterov", name=name)
            rate = self.learning_rate
        result = _wide(step.weight) - _weighted(direction, rate)
        return step.assign(step.weight, result, op_type="SGD1VarUpdate")


@dataclass(frozen=True, eq=False)
class Moments:
    """Adam and its variants. The moments are those of the gradient times `scaling`."""

    learning_rate: Array
    weight_decay: Array
    beta1: Array
    beta2: Array
    eps: Array
    scaling: Array
    decoupled_decay: bool
    corrects_bias: bool = True
    infinity_norm: bool = False
    max_weight_norm: Array | None = None
    """Given for LAMB, which sizes each weight's step by the ratio of two norms."""
    first_dtype: DType | None = None
    second_dtype: DType | None = None
    clips_decay: bool = False
    """PopART clips the gradient after adding the weight decay to it, and PyTorch before."""
    eps_in_maximum: bool = False
    """Where PyTorch's AdaMax adds its epsilon."""

    def update(self, step: Step) -> None:
        direction = self._direction(step, *self._moments(step))
        if self.decoupled_decay:
            direction += _weighted(step.weight, self.weight_decay)
        name = RESERVED_PREFIXES["AdamUpdater"] + step.name
        direction = step.compute(direction, op_type="AdamUpdater", name=name)
        rate = self.learning_rate
        if self.max_weight_norm is not None and not self.max_weight_norm.is_always(0):
            rate *= _trust_ratio(step, direction, self.max_weight_norm)
        result = _wide(step.weight) - _weighted(direction, rate)
        step.assign(step.weight, result, op_type="AdamVarUpdate")

    def _moments(self, step: Step) -> tuple[Array, Array]:
        if self.decoupled_decay:
            gradient = step.grad
        elif self.clips_decay:
            gradient = step.clip(step.unclipped + _weighted(step.weight, self.weight_decay))
        else:
            gradient = step.grad + _weighted(step.weight, self.weight_decay)
        first = step.state(FIRST, dtype=self.first_dtype)
        second = step.state(SECOND, dtype=self.second_dtype)
        mean = _weighted(first, self.beta1) + _weighted(gradient, 1 - self.beta1, self.scaling)
        spread = _weighted(second, self.beta2)
        if self.infinity_norm:
            floor = self.eps.astype(gradient.dtype) if self.eps_in_maximum else 0
            spread = maximum(spread, _weighted(abs(gradient) + floor, self.scaling))
        else:
            spread += _weighted(gradient, 1 - self.beta2, self.scaling**2) * gradient
        return (
            step.assign(first, mean, op_type="Accumulate"),
            step.assign(second, spread, op_type="Accumulate"),
        )

    def _direction(self, step: Step, first: Array, second: Array) -> Array:
        # (m / a) / (sqrt(v / b) + eps) is (m sqrt(b) / a) / (sqrt(v) + eps sqrt(b)), which
        # leaves one root and one division for each element.
        gain, eps = asarray(1.0, FLOAT64), self.eps * self.scaling
        if self.corrects_bias:
            count = count_step(step)
            root = gain if self.infinity_norm else sqrt(1 - self.beta2**count)
            gain, eps = root / (1 - self.beta1**count), eps * root
        size = _wide(second) if self.infinity_norm else sqrt(_wide(second))
        if not self.eps_in_maximum:
            size += eps.astype(size.dtype)
        return _weighted(first, gain) / size


def _trust_ratio(step: Step, direction: Array, max_weight_norm: Array) -> Array:
    def norm(x: Array, prefix: str) -> Array:
        name = RESERVED_PREFIXES[prefix] + step.name
        return sqrt(step.compute((_wide(x) ** 2).sum(), op_type="LambSquare", name=name))

    above = minimum(norm(step.weight, "LambR1Sq"), max_weight_norm)
    below = norm(direction, "LambR2Sq")
    return where((above == 0) | (below == 0), 1, above / below)


class AdaptiveMode(Enum):
    AdaGrad = 0
    RMSProp = 1
    CenteredRMSProp = 2
    AdaDelta = 3


@dataclass(frozen=True, eq=False)
class Squares:
    """AdaGrad, RMSProp and AdaDelta, which divide the gradient by a root of its past squares."""

    learning_rate: Array
    weight_decay: Array
    alpha: Array
    momentum: Array
    eps: Array
    mode: AdaptiveMode
    decoupled_decay: bool = False
    like_tensorflow: bool = False
    """The squares start at 1, epsilon is under the root, and the momentum holds the rate."""
    dtypes: tuple[DType | None, ...] = (None, None, None)

    def update(self, step: Step) -> None:
        gradient, kept, rate = step.grad, _wide(step.weight), self.learning_rate
        if not self.decoupled_decay:
            gradient += _weighted(step.weight, self.weight_decay)
        elif not self.weight_decay.is_always(0):
            kept = _weighted(kept, 1 - rate * self.weight_decay)
        direction = self._direction(step, gradient)
        if not self.momentum.is_always(0):
            if self.like_tensorflow:
                direction, rate = _weighted(direction, rate), asarray(1.0, FLOAT64)
            velocity = step.state(THIRD, dtype=self.dtypes[2])
            result = _weighted(velocity, self.momentum) + direction
            direction = step.assign(velocity, result, op_type="Accumulate")
        step.assign(step.weight, kept - _weighted(direction, rate), op_type="ScaledVarUpdate")

    def _follow(self, step: Step, average: Array, term: Array) -> Array:
        result = _weighted(average, self.alpha) + _weighted(term, 1 - self.alpha)
        return _wide(step.assign(average, result, op_type="Accumulate"))

    def _direction(self, step: Step, gradient: Array) -> Array:
        eps, name = (
            self.eps.astype(gradient.dtype),
            RESERVED_PREFIXES["AdaptiveUpdater"] + step.name,
        )
        squares = step.state(FIRST, dtype=self.dtypes[0], initial=int(self.like_tensorflow))
        if self.mode is AdaptiveMode.AdaGrad:
            squares = _wide(
                step.assign(squares, _wide(squares) + gradient**2, op_type="Accumulate")
            )
        else:
            squares = self._follow(step, squares, gradient**2)
        if self.mode is AdaptiveMode.AdaDelta:
            moves = step.state(SECOND, dtype=self.dtypes[1])
            direction = gradient * sqrt(_wide(moves) + eps) / sqrt(squares + eps)
            direction = step.compute(direction, op_type="AdaDeltaUpdater", name=name)
            self._follow(step, moves, direction**2)
            return direction
        if self.mode is AdaptiveMode.CenteredRMSProp:
            mean = self._follow(step, step.state(SECOND, dtype=self.dtypes[1]), gradient)
            # Under a steady gradient, rounding can take the variance below zero.
            squares = maximum(squares - mean**2, 0)
        size = sqrt(squares + eps) if self.like_tensorflow else sqrt(squares) + eps
        return step.compute(gradient / size, op_type="RMSPropUpdater", name=name)


def check_values(values: Mapping[str, float], settings: Mapping[str, object]) -> None:
    """Refuse values with which the equations above would not descend, or would divide by zero."""
    for key, value in values.items():
        positive = key in ("eps", "velocity_scaling")
        if not math.isfinite(value) or value < 0 or (positive and value == 0):
            needed = "positive" if positive else "zero or positive"
            raise PopartError(f"{key} must be finite and {needed}, got {value}")
    for key in ("beta1", "beta2"):
        if values.get(key, 0) >= 1 and settings.get("corrects_bias", True):
            raise PopartError(f"{key} must be below 1, got {values[key]}")
    for key in ("alpha", "rho"):
        if values.get(key, 0) > 1:
            raise PopartError(f"{key} must be at most 1, got {values[key]}")
    if (values.get("nesterov") or settings.get("nesterov")) and values["dampening"]:
        raise PopartError(f"Nesterov momentum needs a dampening of 0, got {values['dampening']}")
