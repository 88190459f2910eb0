"""What PopART's optimizers share: values given as `{"defaultLearningRate": (0.1, True)}`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias, TypeVar

import popart
from popart.plugin import (
    ACCUMULATOR_TYPE,
    CLIP_NORMS,
    ClipNorm,
    Hyperparameter,
    Optimizer,
    PopartError,
    UpdateRule,
    blame,
    camel_case,
    not_found,
)

E = TypeVar("E", bound=Enum)
Values: TypeAlias = Mapping[str, tuple[float, bool]]

# The constructor spells these without "default".
_UNPREFIXED = ("nesterov",)


@dataclass(frozen=True)
class OptimizerValueMap:
    """One hyperparameter of an optimizer."""

    optimizer: Optimizer
    key: str

    def getDefault(self) -> popart.OptimizerValue:
        return popart.OptimizerValue(*self.optimizer.hyperparameters[self.key])

    def get(self, tensorId: str) -> popart.OptimizerValue:
        return popart.OptimizerValue(*self.optimizer.values_for(tensorId)[self.key])


class KeyedOptimizer(Optimizer):
    """`defaults` has the rule's hyperparameters that the user may set."""

    def __init__(
        self,
        rule: UpdateRule,
        defaults: Mapping[str, float],
        values: Values,
        clip_norm_settings: Sequence[popart.ClipNormSettings],
        accumulator_type: popart.DataType,
        **settings: Any,
    ) -> None:
        self._keys = {camel_case(key): key for key in defaults}
        keys = {
            key if key in _UNPREFIXED else camel_case(f"default_{key}"): key for key in defaults
        }
        with blame(f"optimizer {rule.name!r}"):
            settings[CLIP_NORMS] = tuple(map(_clip_norm, clip_norm_settings))
            settings[ACCUMULATOR_TYPE] = member(popart.DataType, accumulator_type).dtype
            given = _parse(values, keys | {"lossScaling": "loss_scaling"})
        scaling = given.pop("loss_scaling", Hyperparameter(1.0))
        unset = {key: Hyperparameter(value) for key, value in defaults.items()}
        super().__init__(rule, unset | given, settings, loss_scaling=scaling)
        self.check()

    def insertSpecific(self, tensorId: str, values: Values) -> None:
        """Give one weight its own values. The keys are the constructor's, without `default`."""
        with blame(f"optimizer {self.rule.name!r} on {tensorId!r}"):
            if tensorId in self.specific:
                raise PopartError("the weight already has values of its own")
            complete = self.hyperparameters | _parse(values, self._keys)
        Optimizer(self.rule, self.hyperparameters, self.settings, {tensorId: complete}).check()
        self.specific[tensorId] = complete

    def getLossScalingVal(self) -> float:
        return self.loss_scaling.value

    def learningRates(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "learning_rate")

    def weightDecays(self) -> OptimizerValueMap:
        return OptimizerValueMap(self, "weight_decay")


def member(kind: type[E], value: E) -> E:
    """Refuses a string, say, which would otherwise select whichever variant is tested last."""
    if not isinstance(value, kind):
        raise PopartError(f"needs a popart.{kind.__name__}, got {value!r}")
    return value


def _clip_norm(given: object) -> ClipNorm:
    if not isinstance(given, popart.ClipNormSettings) or isinstance(given.weightIds, str):
        raise PopartError(f"needs a ClipNormSettings with a list of weights, got {given!r}")
    return ClipNorm(None if given.weightIds is None else tuple(given.weightIds), given.maxNorm)


def _parse(values: Values, keys: Mapping[str, str]) -> dict[str, Hyperparameter]:
    parsed = {}
    for name, pair in values.items():
        if name not in keys:
            raise not_found("key", name, keys)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise PopartError(f"{name} needs a pair (value, isConst), got {pair!r}")
        key = keys[name]
        # Nesterov decides which nodes there are, so it is compiled in whatever its flag says.
        parsed[key] = Hyperparameter(float(pair[0]), bool(pair[1]) or key == "nesterov")
        if key == "learning_rate" and parsed[key] == Hyperparameter(0.0):
            raise PopartError(f"{name} is a constant zero, so nothing could ever be learned")
    return parsed
