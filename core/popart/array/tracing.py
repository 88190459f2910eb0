"""Recording primitives into a program, folding constants and sharing repeats on the way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from popart.errors import PopartError
from popart.primitives import Equation, Primitive, Program, Var

# A constant may grow to this many elements by folding. Beyond it, a device does better to
# compute a broadcast or an iota where it is used than to read it from memory.
_FOLDING_GROWTH_LIMIT = 256


class Trace:
    """The equations recorded so far."""

    def __init__(self, origin: str = "") -> None:
        self.equations: list[Equation] = []
        self.origin = origin
        self._recorded: dict[Hashable, tuple[Var, ...]] = {}

    def record(self, equation: Equation) -> tuple[Var, ...]:
        operands = tuple(var.key for var in equation.inputs)
        key = equation.primitive, operands, tuple(equation.parameters.items())
        if key not in self._recorded:
            self._recorded[key] = equation.outputs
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
    values = [var.value for var in operands if var.value is not None]
    # Folding would round an unrounded number, so that waits until the program is flattened.
    if len(values) == len(operands) and (trace is None or not any(map(is_unrounded, operands))):
        limit = max(_FOLDING_GROWTH_LIMIT, sum(value.size for value in values))
        if trace is None or all(each.size <= limit for each in types):
            return tuple(map(Var.constant, equation.evaluate(values)))
    if trace is None:
        raise PopartError("a traced array was used after the function that received it returned")
    return trace.record(equation)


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
