"""Hyperparameters that are not constant live in state, where the host can change them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from popart import names
from popart.definitions.optimizer import Hyperparameter, Optimizer
from popart.errors import PopartError
from popart.ir.graph import Graph
from popart.ir.nodes import Value
from popart.onnx_io.protos import type_name
from popart.tensor_type import FLOAT64, NDArray


def hyperparameter_name(optimizer: Optimizer, key: str, weight: Value) -> str:
    """The variable behind a hyperparameter that is not constant, named as in PopART."""
    if key in optimizer.specific.get(weight.name, ()):
        return names.camel_case(key) + names.SPECIFIC_SCALAR + weight.name
    return names.camel_case(key) + names.DEFAULT_SCALAR + type_name(weight.dtype)


def runtime_values(optimizer: Optimizer, state: Iterable[str]) -> dict[str, NDArray]:
    """What `optimizer` puts in those of the `state` that hold hyperparameters."""
    defaults = {names.camel_case(key): each for key, each in optimizer.hyperparameters.items()}
    values = {
        names.camel_case(key) + names.SPECIFIC_SCALAR + weight: each
        for weight, specific in optimizer.specific.items()
        for key, each in specific.items()
    }
    found = {}
    for name in state:
        stem, is_default, _ = name.partition(names.DEFAULT_SCALAR)
        if is_default or name in values:
            found[name] = scalar(defaults[stem] if is_default else values[name])
        elif name.startswith(names.LOSS_SCALING):
            found[name] = scalar(optimizer.loss_scaling)
    return found


def check_replacement(old: Optimizer, new: Optimizer) -> None:
    """Refuse a change of optimizer that a compiled program could not follow."""

    def compiled(optimizer: Optimizer) -> dict[str, object]:
        values = {"loss scaling": optimizer.loss_scaling, **optimizer.hyperparameters}
        for weight, specific in optimizer.specific.items():
            values |= {f"{key} of {weight!r}": each for key, each in specific.items()}
        fixed = {
            k: f"the constant {x.value}" if x.constant else "variable" for k, x in values.items()
        }
        return {"rule": optimizer.rule.name, **optimizer.settings, **fixed}

    before, after = compiled(old), compiled(new)
    for key in [*before, *after]:
        if before.get(key) != after.get(key):
            raise PopartError(
                f"the optimizer's {key} is compiled in as {before.get(key, 'unset')}, "
                f"and cannot become {after.get(key, 'unset')}"
            )


def loss_scale_name(graph: Graph) -> str:
    assert graph.loss is not None
    return names.LOSS_SCALING + type_name(graph.loss.value.dtype)


def scalar(hyperparameter: Hyperparameter) -> NDArray:
    # float64, so that a rule's arithmetic on hyperparameters, such as 1 - 0.999, loses nothing.
    return np.array(hyperparameter.value, FLOAT64)
