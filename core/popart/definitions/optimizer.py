"""An optimizer is a rule for one weight's update, and the values to run that rule with."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from popart.array import Array
from popart.definitions.signature import Signature
from popart.errors import PopartError, blame
from popart.tensor_type import NDArray

Hyper: TypeAlias = Annotated[Array | float, "hyperparameter"]
"""Marks a rule's keyword as a hyperparameter. It arrives as a float64 `Array` of rank 0."""

CheckFunction: TypeAlias = Callable[[Mapping[str, float], Mapping[str, Any]], None]
F = TypeVar("F", bound=Callable[..., Any])

# Settings that any optimizer may have. Its rule does not see them.
CLIP_NORMS, ACCUMULATOR_TYPE = "clip_norms", "accumulator_type"


class ClipNorm(NamedTuple):
    """Weights whose gradients are scaled together to at most a norm. None means all weights."""

    weights: tuple[str, ...] | None
    max_norm: float


class Hyperparameter(NamedTuple):
    """A constant one is compiled in; any other can change without recompiling."""

    value: float
    constant: bool = True


class Snapshot(NamedTuple):
    """What a weight's optimizer state may have been derived from."""

    weight: NDArray
    hyperparameters: Mapping[str, float]
    settings: Mapping[str, Any]


@dataclass(eq=False)
class UpdateRule:
    """Calling a rule with keywords gives an `Optimizer` whose hyperparameters are constant."""

    name: str
    function: Callable[..., None]
    check_function: CheckFunction | None = None
    folds: tuple[str, ...] | None = None
    restate_function: Callable[..., Mapping[str, NDArray]] | None = None

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.function)

    def restate(self, function: F) -> F:
        """Decorates `function(state, before, after)`, for state that folds in other values.

        It is called when the host changes a weight or a hyperparameter, with that weight's state
        by prefix and two `Snapshot`s, and returns the entries of the state to overwrite.
        """
        self.restate_function = function
        return function

    def __call__(self, **keywords: Any) -> Optimizer:
        with blame(f"optimizer {self.name!r}"):
            given = self.signature.complete_attributes(keywords)
            hyperparameters = {
                name: value if isinstance(value, Hyperparameter) else Hyperparameter(float(value))
                for name, value in given.items()
                if Hyper in self.signature.statics[name].kinds
            }
        settings = {name: value for name, value in given.items() if name not in hyperparameters}
        made = Optimizer(self, hyperparameters, settings)
        made.check()
        return made


def optimizer(
    name: str, *, check: CheckFunction | None = None, folds: Sequence[str] | None = None
) -> Callable[[Callable[..., None]], UpdateRule]:
    """Define an optimizer as `function(step, *, hyperparameters and settings)`.

    Args:
        check: `check(values, settings)` raises `PopartError` for values that the rule cannot use.
        folds: The hyperparameters whose change calls for `restate`. By default all of them.
    """
    folded = None if folds is None else tuple(folds)
    return lambda function: UpdateRule(name, function, check, folded)


@dataclass(eq=False)
class Optimizer:
    rule: UpdateRule
    hyperparameters: dict[str, Hyperparameter]
    settings: dict[str, Any] = field(default_factory=dict)
    specific: dict[str, dict[str, Hyperparameter]] = field(default_factory=dict)
    """For some weights, values that take the place of those in `hyperparameters`."""
    loss_scaling: Hyperparameter = Hyperparameter(1.0)

    def values_for(self, weight: str) -> dict[str, Hyperparameter]:
        return self.hyperparameters | self.specific.get(weight, {})

    def numbers_for(self, weight: str) -> dict[str, float]:
        return {key: each.value for key, each in self.values_for(weight).items()}

    def check(self) -> None:
        """Refuse values that the rule cannot use."""
        _check_clipping(self.settings.get(CLIP_NORMS, ()))
        for weight in ("", *self.specific):
            with blame(f"optimizer {self.rule.name!r}" + (f" on {weight!r}" if weight else "")):
                if not 0 < (scale := self.loss_scaling.value) < math.inf:
                    raise PopartError(f"the loss scaling must be finite and positive, got {scale}")
                if self.rule.check_function:
                    self.rule.check_function(self.numbers_for(weight), self.settings)


def _check_clipping(groups: Sequence[ClipNorm]) -> None:
    for weights, limit in groups:
        if not isinstance(limit, Real) or not 0 < limit < math.inf:
            raise PopartError(f"the norm to clip to must be finite and positive, got {limit!r}")
        if weights is None and len(groups) > 1:
            raise PopartError(f"clipping all weights must be the only group, got {len(groups)}")
    for name, count in Counter(name for each in groups for name in each.weights or ()).items():
        if count > 1:
            raise PopartError(
                f"the weight {name!r} can be clipped once, but is listed {count} times"
            )
