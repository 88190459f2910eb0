"""Recording primitives into a program, folding constants and sharing repeats on the way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from popart.errors import PopartError
from popart.primitives import (
    RESHAPE,
    SLICE,
    SMALL_CONSTANT,
    TRANSPOSE,
    Equation,
    Primitive,
    Program,
    Var,
)

_LARGEST_FOLDED = 4096


class Trace:
    """The equations recorded so far."""

    def __init__(self, origin: str = "") -> None:
        self.equations: list[Equation] = []
        self.origin = origin
        self._recorded: dict[Hashable, tuple[Var, ...]] = {}

    def record(self, equation: Equation, fold: bool) -> tuple[Var, ...]:
        """A repeat gets the first one's results, also if folded, so that its users merge too."""
        operands = tuple(var.key for var in equation.inputs)
        key = equation.primitive, operands, tuple(equation.parameters.items())
        if key not in self._recorded:
            self._recorded[key] = _folded(equation) if fold else equation.outputs
            if not fold:
                self.equations.append(equation)
        return self._recorded[key]

    def program(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Program:
        """What was recorded. Variables taken from an enclosing trace become further inputs."""
        defined = {*inputs, *(var for each in self.equations for var in each.outputs)}
        read = [*(var for each in self.equations for var in each.inputs), *outputs]
        captured = dict.fromkeys(var for var in read if var.value is None and var not in defined)
        return Program((*inputs, *captured), tuple(self.equations), tuple(outputs))


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def tracing() -> Iterator[Trace]:
    enclosing = _current.get()
    trace = Trace(enclosing.origin if enclosing else "")
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)


@contextmanager
def originating(origin: str) -> Iterator[None]:
    """Mark what is recorded inside as coming from `origin`, if that is not empty."""
    trace = _current.get() or Trace()
    before = trace.origin
    trace.origin = origin or before
    try:
        yield
    finally:
        trace.origin = before


def is_unrounded(var: Var) -> bool:
    """Whether this is a Python number that has a half-precision type but a float32 value."""
    return var.value is not None and var.value.dtype != var.dtype


def record(primitive: Primitive, operands: Sequence[Var], **parameters: Any) -> tuple[Var, ...]:
    """Apply a primitive: now if its operands are constants, and otherwise in the current trace."""
    inferred = primitive.infer(*(var.type for var in operands), **parameters)
    types = inferred if isinstance(inferred, list) else [inferred]
    trace = _current.get()
    outputs = tuple(map(Var, types))
    equation = Equation(
        primitive, tuple(operands), outputs, parameters, trace.origin if trace else ""
    )
    constant = all(var.value is not None for var in operands)
    if trace is None:
        if not constant:
            raise PopartError("a traced array was used after the function that had it returned")
        return _folded(equation)
    # A device does better to compute a large broadcast or iota where it is used than to read it.
    limit = max(SMALL_CONSTANT, sum(var.type.size for var in operands))
    if primitive not in (RESHAPE, TRANSPOSE, SLICE):
        # Every program would keep its own copy of what it made from a large constant.
        limit = min(limit, _LARGEST_FOLDED)
    # Folding would round an unrounded number, so that waits until the program is flattened.
    exact = not any(map(is_unrounded, operands))
    return trace.record(equation, constant and exact and all(each.size <= limit for each in types))


def _folded(equation: Equation) -> tuple[Var, ...]:
    values = [var.value for var in equation.inputs if var.value is not None]
    return tuple(map(Var.constant, equation.evaluate(values)))


def _copy(equation: Equation, operands: Sequence[Var]) -> Sequence[Var]:
    return record(equation.primitive, operands, **equation.parameters)


def replay(
    program: Program,
    arguments: Sequence[Var],
    rewrite: Callable[[Equation, Sequence[Var]], Sequence[Var]] = _copy,
) -> list[Var]:
    """Record `program` again on other arguments, each equation as `rewrite` sees fit."""
    renamed = dict(zip(program.inputs, arguments, strict=True))
    for equation in program.equations:
        with originating(equation.origin):
            results = rewrite(equation, [renamed.get(var, var) for var in equation.inputs])
        renamed.update(zip(equation.outputs, results, strict=True))
    return [renamed.get(var, var) for var in program.outputs]
