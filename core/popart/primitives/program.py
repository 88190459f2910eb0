"""Programs of primitives in SSA form: what tracing makes and devices run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from popart.errors import PopartError
from popart.tensor_type import DType, NDArray, Shape, TensorType

# Constants up to this many elements are compared by content, larger ones by identity.
SMALL_CONSTANT = 64


class Var:
    """A tensor in a program. One with a `value` is a constant, and belongs to no equation."""

    __slots__ = ("type", "value")

    def __init__(self, type: TensorType, value: NDArray | None = None) -> None:
        self.type = type
        self.value = value

    @classmethod
    def constant(cls, value: NDArray) -> Var:
        return cls(TensorType.of(value), value)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def key(self) -> Hashable:
        """Equal for two variables that are known to hold the same data."""
        if self.value is not None and self.value.size <= SMALL_CONSTANT:
            return self.type, self.value.tobytes()
        return self


@dataclass(frozen=True, eq=False)
class Primitive:
    """A statically shaped operation.

    `infer` maps operand types to the result's type, and `evaluate` NumPy arrays to the result.
    Both take the parameters as keywords, and return a list where there is not exactly one result.
    """

    name: str
    infer: Callable[..., TensorType | list[TensorType]]
    evaluate: Callable[..., Any]
    elementwise: bool = False

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Equation:
    primitive: Primitive
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""
    """The graph node that this was traced from, for error messages and profiles."""

    def evaluate(self, operands: Sequence[NDArray]) -> list[NDArray]:
        try:
            with np.errstate(all="ignore"):
                results = self.primitive.evaluate(*operands, **self.parameters)
        except PopartError as error:
            if not self.origin or "body" in self.parameters:
                raise
            raise PopartError(f"{self.origin}: {error}") from error.__cause__
        results = results if isinstance(results, list) else [results]
        return [np.asarray(x, var.dtype) for x, var in zip(results, self.outputs, strict=True)]


@dataclass(frozen=True, eq=False)
class Program:
    """A pure function. Equations without outputs are checks, which may stop a run."""

    inputs: tuple[Var, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Var, ...]

    def evaluate(self, arguments: Sequence[NDArray]) -> list[NDArray]:
        """Run with NumPy."""
        values = dict(zip(self.inputs, arguments, strict=True))

        def read(variables: Iterable[Var]) -> list[NDArray]:
            return [values[var] if var.value is None else var.value for var in variables]

        for equation, finished in zip(self.equations, self._last_uses, strict=True):
            results = equation.evaluate(read(equation.inputs))
            values.update(zip(equation.outputs, results, strict=True))
            for var in finished:
                values.pop(var, None)
        return read(self.outputs)

    @cached_property
    def _last_uses(self) -> list[set[Var]]:
        seen = set(self.outputs)
        finished = []
        for equation in reversed(self.equations):
            finished.append(set(equation.inputs) - seen)
            seen.update(equation.inputs)
        return finished[::-1]

    @cached_property
    def read_variables(self) -> frozenset[Var]:
        """Every variable that an equation reads or the program returns."""
        return frozenset(self.outputs).union(*(each.inputs for each in self.equations))

    @cached_property
    def _structure(self) -> Hashable:
        defined = [*self.inputs, *(var for each in self.equations for var in each.outputs)]
        numbers = {var: number for number, var in enumerate(defined)}

        def refer(variables: Iterable[Var]) -> Hashable:
            return tuple(numbers.get(var, var.key) for var in variables)

        equations = tuple(
            (each.primitive, refer(each.inputs), tuple(each.parameters.items()))
            for each in self.equations
        )
        return tuple(var.type for var in self.inputs), equations, refer(self.outputs)

    # Equality by structure lets a gradient that repeats a forward loop share its results.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash((len(self.inputs), len(self.equations), len(self.outputs)))

    def __str__(self) -> str:
        numbers: dict[Var, int] = {}

        def show(var: Var) -> str:
            if var.value is not None:
                return str(var.value) if var.shape == () else f"constant {var.type}"
            return f"%{numbers.setdefault(var, len(numbers))}"

        def declare(variables: Iterable[Var]) -> str:
            return ", ".join(f"{show(var)}: {var.type}" for var in variables)

        lines = [f"program({declare(self.inputs)}):"]
        for each in self.equations:
            parameters = [f"{name}={value}" for name, value in each.parameters.items()]
            call = f"{each.primitive}({', '.join([*map(show, each.inputs), *parameters])})"
            line = f"{declare(each.outputs)} = {call}" if each.outputs else call
            lines.append("  " + line.replace("\n", "\n  "))
        return "\n".join([*lines, f"  return {', '.join(map(show, self.outputs))}"])


def require(condition: object, message: Callable[[], str]) -> None:
    """The message is a function because putting types into words takes longer than the check."""
    if not condition:
        raise PopartError(message())
