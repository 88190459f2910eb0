"""Reverse-mode differentiation of primitive programs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import pi
from typing import Any, TypeAlias

from popart import primitives as p
from popart.array import functions as f
from popart.array.array import Array, bind, trace_function, where
from popart.array.functions import chain
from popart.array.tracing import record, replay
from popart.errors import PopartError
from popart.tensor_type import Shape, is_float

# None stands for a gradient that is known to be zero.
Gradients: TypeAlias = Sequence[Array | None]


def pull_back(
    program: p.Program,
    arguments: Sequence[Array],
    gradients: Gradients,
    wanted: Sequence[bool],
    results: Gradients = (),
) -> list[Array | None]:
    """The gradients of the `wanted` arguments, given those of the outputs.

    The forward pass is recorded again, apart from any outputs given in `results`. Pruning drops
    what the gradients do not read, and lowering merges the rest with the real forward pass.
    """
    values = dict(zip(program.inputs, arguments, strict=True))
    known = {var: x for var, x in zip(program.outputs, results, strict=False) if x is not None}
    varying = {var for var, want in zip(program.inputs, wanted, strict=True) if want}

    def read(variables: Sequence[p.Var]) -> list[Array]:
        return [values[var] if var in values else Array(var) for var in variables]

    for equation in program.equations:
        operands = [x.var for x in read(equation.inputs)]
        outputs = record(equation.primitive, operands, **equation.parameters)
        for var, output in zip(equation.outputs, outputs, strict=True):
            values[var] = known[var] if var in known else Array(output)
        if equation.primitive not in _FLAT and not varying.isdisjoint(equation.inputs):
            varying.update(var for var in equation.outputs if is_float(var.dtype))

    totals: dict[p.Var, Array] = {}

    def add(variables: Sequence[p.Var], shares: Gradients) -> None:
        for var, share in zip(variables, shares, strict=True):
            if share is not None and var in varying:
                totals[var] = totals[var] + share if var in totals else share

    add(program.outputs, gradients)
    for equation in reversed(program.equations):
        incoming = [totals.get(var) for var in equation.outputs]
        if any(each is not None for each in incoming):
            needed = [var in varying for var in equation.inputs]
            forward = read(equation.inputs), read(equation.outputs)
            add(equation.inputs, _differentiate(equation, incoming, *forward, needed))
    return [totals.get(var) for var in program.inputs]


def _differentiate(
    equation: p.Equation,
    gradients: Gradients,
    operands: list[Array],
    results: list[Array],
    wanted: list[bool],
) -> Gradients:
    primitive, parameters = equation.primitive, equation.parameters
    if primitive is p.CUSTOM_GRADIENT:
        shares: Gradients = parameters["gradient"](gradients, operands, results)
        return shares
    if primitive is p.LOOP:
        return _loop(gradients, operands, wanted, **parameters)
    if primitive is p.HOST_CALL:
        raise PopartError(
            "an opaque kernel lies between a weight and the loss; "
            "give its op a gradient, or declare it with differentiable=False"
        )
    share = _RULES[primitive](gradients[0], results[0], *operands, **parameters)
    return [share] if isinstance(share, Array) else share


def _extreme(dy: Array, y: Array, a: Array, b: Array) -> Gradients:
    share = where(a == b, dy * 0.5, dy)
    return where(a == y, share, 0), where(b == y, share, 0)


def _power(dy: Array, y: Array, base: Array, exponent: Array) -> Gradients:
    by_base = where(exponent == 0, 0, exponent * base ** (exponent - 1))
    by_exponent = where((base == 0) & (exponent >= 0), 0, y * f.log(base))
    return chain(dy, by_base), chain(dy, by_exponent)


def _slice(dy: Array, y: Array, x: Array, *, starts: Shape, steps: Shape, shape: Shape) -> Array:
    lowest = tuple(
        min(start, start + (size - 1) * step) if size else 0
        for start, step, size in zip(starts, steps, shape, strict=True)
    )
    dy = f.flip(dy, [axis for axis, step in enumerate(steps) if step < 0])
    return bind(p.PAD, dy, starts=lowest, steps=tuple(map(abs, steps)), shape=x.shape, fill=0)


def _reduce(dy: Array, y: Array, x: Array, *, combine: p.Primitive, axes: Shape) -> Array:
    if combine is p.ADD:
        return dy.broadcast_to(x.shape)
    if combine is p.MULTIPLY:
        is_zero = x == 0
        safe = where(is_zero, 1, x)
        other_zeros = is_zero.sum(axes, keepdims=True) - is_zero
        return chain(dy, where(other_zeros == 0, safe.prod(axes, keepdims=True) / safe, 0))
    ties = x == y
    return where(ties, dy / ties.astype(x.dtype).sum(axes, keepdims=True), 0)


def _scan(dy: Array, y: Array, x: Array, *, combine: p.Primitive, axis: int) -> Array:
    def sum_from_the_end(terms: Array) -> Array:
        return f.flip(f.cumsum(f.flip(terms, axis), axis), axis)

    if combine is p.ADD:
        return sum_from_the_end(dy)
    zeros_so_far = f.cumsum((x == 0).astype(x.dtype), axis)
    first_zero = (x == 0) & (zeros_so_far == 1)
    without_it = f.cumprod(where(first_zero, 1, x), axis)
    before = sum_from_the_end(chain(dy, y)) / x
    return where(
        zeros_so_far == 0, before, where(first_zero, sum_from_the_end(chain(dy, without_it)), 0)
    )


def _contract(
    dy: Array, y: Array, a: Array, b: Array, *, left: Shape, right: Shape, result: Shape
) -> Gradients:
    return (
        bind(p.CONTRACT, dy, b, left=result, right=right, result=left),
        bind(p.CONTRACT, a, dy, left=left, right=result, result=right),
    )


def _scatter(
    dy: Array, y: Array, x: Array, at: Array, new: Array, *, axis: int, combine: p.Primitive | None
) -> Gradients:
    def read(source: Array) -> Array:
        return bind(p.GATHER, source, at, axis=axis)

    def write(target: Array, updates: Array, how: p.Primitive | None) -> Array:
        return bind(p.SCATTER, target, at, updates, axis=axis, combine=how)

    if combine is p.ADD:
        return dy, None, read(dy)
    if combine is None:
        order = f.positions(new, axis).broadcast_to(new.shape)
        last = write(f.full(x.shape, -1, order.dtype), order, p.MAXIMUM)
        return where(last < 0, dy, 0), None, where(read(last) == order, read(dy), 0)
    if combine is p.MULTIPLY:
        safe_x, safe_new = where(x == 0, 1, x), where(new == 0, 1, new)
        zero_x, zero_new = (x == 0).astype(x.dtype), (new == 0).astype(x.dtype)
        scaled, count = chain(dy, write(safe_x, safe_new, combine)), write(zero_x, zero_new, p.ADD)
        dx = where(count == zero_x, scaled / safe_x, 0)
        return dx, None, where(read(count) == zero_new, read(scaled) / safe_new, 0)
    kept, won = x == y, new == read(y)
    share = dy / write(kept.astype(x.dtype), won.astype(x.dtype), p.ADD)
    return where(kept, share, 0), None, where(won, read(share), 0)


def _loop(
    gradients: Gradients,
    operands: list[Array],
    wanted: list[bool],
    *,
    body: p.Program,
    length: int,
    carries: int,
    sequences: int,
    reverse: bool,
    guarded: bool,
) -> Gradients:
    """Run the loop again to stack its carried values, then go back through it."""
    moving = carries + sequences
    items, fixed = operands[carries:moving], operands[moving:]

    def forward(carried: list[Array], item: list[Array]) -> tuple[list[Array], list[Array]]:
        outputs = replay(body, [x.var for x in (*carried, *item, *fixed)])
        return list(map(Array, outputs[:carries])), carried

    _, history = f.loop(
        forward, operands[:carries], items, length=length, reverse=reverse, guarded=guarded
    )
    threaded = [i for i in range(carries) if is_float(operands[i].dtype)]
    stacked = [i for i in range(carries, moving) if wanted[i]]
    summed = [i for i in range(moving, len(operands)) if wanted[i]]
    given = {i: dy for i, dy in enumerate(gradients) if dy is not None and i >= carries}
    varying = [i in threaded or want for i, want in enumerate(wanted)]

    def backward(carried: list[Array], item: list[Array]) -> tuple[list[Array], list[Array]]:
        arguments = [*item[:moving], *fixed]
        incoming = dict(
            zip([*threaded, *given], carried[: len(threaded)] + item[moving:], strict=True)
        )
        shares = pull_back(
            body, arguments, [incoming.get(i) for i in range(len(gradients))], varying
        )
        dense = [_or_zeros(*pair) for pair in zip(shares, arguments, strict=True)]
        sums = [total + dense[i] for total, i in zip(carried[len(threaded) :], summed, strict=True)]
        return [*(dense[i] for i in threaded), *sums], [dense[i] for i in stacked]

    def if_it_ran(carried: list[Array], item: list[Array]) -> tuple[list[Array], list[Array]]:
        skipped = [*carried, *(f.zeros_like(item[i]) for i in stacked)]
        results = f.branch(item[0], lambda: operator.add(*backward(carried, item)), skipped)
        return results[: len(carried)], results[len(carried) :]

    start = [_or_zeros(gradients[i], operands[i]) for i in threaded]
    start += [f.zeros_like(operands[i]) for i in summed]
    walked = [*history, *items, *given.values()]
    totals, stacks = f.loop(
        if_it_ran if guarded else backward, start, walked, length=length, reverse=not reverse
    )
    found = dict(zip([*threaded, *summed, *stacked], [*totals, *stacks], strict=True))
    return [found.get(i) for i in range(len(operands))]


def _or_zeros(gradient: Array | None, like: Array) -> Array:
    return f.zeros_like(like) if gradient is None else gradient


_FLAT = {p.STOP_GRADIENT, p.SIGN, p.FLOOR, p.CEIL, p.RINT}

# A rule takes the result's gradient, the result, the operands and the parameters.
_RULES: dict[p.Primitive, Callable[..., Any]] = {
    p.ADD: lambda dy, y, a, b: (dy, dy),
    p.SUBTRACT: lambda dy, y, a, b: (dy, -dy),
    p.MULTIPLY: lambda dy, y, a, b: (chain(dy, b), chain(dy, a)),
    p.DIVIDE: lambda dy, y, a, b: (chain(dy, 1 / b), chain(dy, -y / b)),
    p.REMAINDER: lambda dy, y, a, b: (dy, chain(dy, f.rint((y - a) / b))),
    p.NEGATE: lambda dy, y, x: -dy,
    p.ABSOLUTE: lambda dy, y, x: chain(dy, f.sign(x)),
    p.MAXIMUM: _extreme,
    p.MINIMUM: _extreme,
    p.POWER: _power,
    p.SQRT: lambda dy, y, x: chain(dy, 0.5 / y),
    p.EXP: lambda dy, y, x: chain(dy, y),
    p.EXPM1: lambda dy, y, x: chain(dy, f.exp(x)),
    p.LOG: lambda dy, y, x: chain(dy, 1 / x),
    p.LOG1P: lambda dy, y, x: chain(dy, 1 / (1 + x)),
    p.TANH: lambda dy, y, x: chain(dy, 1 - y * y),
    p.LOGISTIC: lambda dy, y, x: chain(dy, y * (1 - y)),
    p.ERF: lambda dy, y, x: chain(dy, 2 / pi**0.5 * f.exp(-x * x)),
    p.SIN: lambda dy, y, x: chain(dy, f.cos(x)),
    p.COS: lambda dy, y, x: chain(dy, -f.sin(x)),
    p.ATAN2: lambda dy, y, a, b: (chain(dy, b / (a * a + b * b)), chain(dy, -a / (a * a + b * b))),
    p.SELECT: lambda dy, y, condition, a, b: (
        None,
        where(condition, dy, 0),
        where(condition, 0, dy),
    ),
    p.CONVERT: lambda dy, y, x, dtype: dy.astype(x.dtype),
    p.RESHAPE: lambda dy, y, x, shape: dy.reshape(x.shape),
    p.TRANSPOSE: lambda dy, y, x, order: dy.transpose(map(order.index, range(x.ndim))),
    p.BROADCAST: lambda dy, y, x, shape: f.sum_to(dy, x.shape),
    p.SLICE: _slice,
    p.PAD: lambda dy, y, x, starts, steps, shape, fill: bind(
        p.SLICE, dy, starts=starts, steps=steps, shape=x.shape
    ),
    p.CONCATENATE: lambda dy, y, *parts, axis: f.split(dy, [x.shape[axis] for x in parts], axis),
    p.WINDOWS: lambda dy, y, x, sizes, **spacing: f.overlap_add(dy, x.shape, **spacing),
    p.OVERLAP_ADD: lambda dy, y, x, shape, **spacing: f.windows(dy, x.shape[y.ndim :], **spacing),
    p.REDUCE: _reduce,
    p.SCAN: _scan,
    p.BARRIER: lambda dy, y, x, after, tag: (dy, None),
    p.CONTRACT: _contract,
    p.CONVOLVE: lambda dy, y, x, w, geometry: (
        f.convolve_transposed(dy, w, geometry),
        bind(p.CONVOLVE_WEIGHT_GRADIENT, x, dy, geometry=geometry),
    ),
    p.CONVOLVE_INPUT_GRADIENT: lambda dy, y, x, w, geometry: (
        f.convolve(dy, w, geometry),
        bind(p.CONVOLVE_WEIGHT_GRADIENT, dy, x, geometry=geometry),
    ),
    p.CONVOLVE_WEIGHT_GRADIENT: lambda dy, y, x, g, geometry: (
        f.convolve_transposed(g, dy, geometry),
        f.convolve(x, dy, geometry),
    ),
    p.GATHER: lambda dy, y, x, at, axis: (
        bind(p.SCATTER, f.zeros_like(x), at, dy, axis=axis, combine=p.ADD),
        None,
    ),
    p.SCATTER: _scatter,
}


def with_gradient(
    function: Callable[..., Sequence[Array]],
    gradient: Callable[[Gradients, list[Array], list[Array]], Gradients],
    operands: Sequence[Array],
) -> list[Array]:
    """`function(*operands)`, to be differentiated by `gradient(gradients, operands, results)`."""

    def keeping_constants(*traced: Array) -> Sequence[Array]:
        return function(
            *(t if x.value is None else x for t, x in zip(traced, operands, strict=True))
        )

    body = trace_function(keeping_constants, [x.type for x in operands])
    if len(body.inputs) > len(operands):
        raise PopartError("a function with a hand-written gradient may read only its arguments")
    outputs = record(p.CUSTOM_GRADIENT, [x.var for x in operands], body=body, gradient=gradient)
    return list(map(Array, outputs))
