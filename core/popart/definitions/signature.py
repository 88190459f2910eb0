"""Reads the role of each parameter of an op's function from its annotation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, TypeAlias, Union, get_args, get_origin

import numpy as np

from popart.array import Array, Random
from popart.errors import PopartError, not_found, quoted

Output: TypeAlias = Annotated[Array, "output"]
"""Marks a parameter of a hand-written gradient as one of the op's results."""


class Expander:
    """The base of `Scope`, which marks an op that builds nodes and is not traced."""


@dataclass(frozen=True)
class Parameter:
    name: str
    kinds: tuple[Any, ...]
    default: Any

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def optional(self) -> bool:
        return NoneType in self.kinds

    def convert(self, value: Any) -> Any:
        """Give a compile-time value one form, whether it was an attribute or a tensor."""
        kinds = {get_origin(kind) or kind for kind in self.kinds} - {NoneType}
        if value is None or np.ndarray in kinds:
            return value if value is None else np.asarray(value)
        if isinstance(value, np.ndarray | np.generic):
            if kinds <= {int, float, bool} and value.size != 1:
                raise PopartError(f"{self.name} needs one number, got shape {list(value.shape)}")
            scalar = kinds <= {int, float, bool} or (value.ndim == 0 and Sequence not in kinds)
            value = value.item() if scalar else value.ravel().tolist()
        if kinds == {bool}:
            return bool(value)
        return tuple(value) if isinstance(value, list | range) else value


class Signature:
    """Positional parameters are traced arrays. Keyword-only ones are known at compile time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.arrays: list[Parameter] = []
        self.variadic: str | None = None
        self.statics: dict[str, Parameter] = {}
        self.random: str | None = None
        self.scope: str | None = None
        self._repeated: Parameter | None = None
        for each in inspect.signature(function, eval_str=True).parameters.values():
            is_union = get_origin(each.annotation) in (Union, UnionType)
            kinds = get_args(each.annotation) if is_union else (each.annotation,)
            parameter = Parameter(each.name, kinds, each.default)
            if each.kind is each.VAR_POSITIONAL:
                self.variadic, self._repeated = each.name, parameter
            elif each.kind is not each.KEYWORD_ONLY:
                self.arrays.append(parameter)
            elif Random in kinds:
                self.random = each.name
            elif isinstance(kinds[0], type) and issubclass(kinds[0], Expander):
                self.scope = each.name
            else:
                self.statics[each.name] = parameter

    @property
    def array_names(self) -> list[str]:
        return [each.name for each in self.arrays]

    def parameter(self, index: int) -> Parameter | None:
        """The parameter that takes an input."""
        return self.arrays[index] if index < len(self.arrays) else self._repeated

    def complete_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        """One entry for each array parameter, with None for those left out."""
        complete = [*inputs, *[None] * (len(self.arrays) - len(inputs))]
        if not self.variadic and any(each is not None for each in complete[len(self.arrays) :]):
            raise PopartError(f"takes the inputs {quoted(self.array_names)}, got {len(inputs)}")
        for parameter, given in zip(self.arrays, complete, strict=False):
            if given is None and parameter.required and not parameter.optional:
                raise PopartError(f"needs its input {parameter.name!r}, which was left out")
        return complete if self.variadic else complete[: len(self.arrays)]

    def complete_attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        for name in attributes.keys() - self.statics.keys():
            raise not_found("attribute", name, self.statics)
        complete = {}
        for name, parameter in self.statics.items():
            if name not in attributes and parameter.required:
                raise PopartError(f"needs {name!r}, which was left out")
            complete[name] = parameter.convert(attributes.get(name, parameter.default))
        return complete
