"""An optimizer is a rule for one weight's update, and the values to run that rule with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from popart.array import Array
from popart.definitions.signature import Signature
from popart.errors import blame
from popart.tensor_type import NDArray

Hyper: TypeAlias = Annotated[Array | float, "hyperparameter"]
"""Marks a rule's keyword as a hyperparameter. It arrives as a float64 `Array` of rank 0."""

F = TypeVar("F", bound=Callable[..., Any])


class Hyperparameter(NamedTuple):
    """A constant one is compiled in; any other can change without recompiling."""

    value: float
    constant: bool = True


class Snapshot(NamedTuple):
    """What a weight's optimizer state may have been derived from."""

    weight: NDArray
    hyperparameters: Mapping[str, float]


@dataclass(eq=False)
class UpdateRule:
    """Calling a rule with keywords gives an `Optimizer` whose hyperparameters are constant."""

    name: str
    function: Callable[..., None]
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
        return Optimizer(self, hyperparameters, settings)


def optimizer(name: str) -> Callable[[Callable[..., None]], UpdateRule]:
    """Define an optimizer as `function(step, *, hyperparameters and settings)`."""
    return lambda function: UpdateRule(name, function)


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
