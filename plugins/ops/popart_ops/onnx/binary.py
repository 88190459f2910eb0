"""Elementwise functions of several tensors: arithmetic, comparisons and logic."""

import operator
from collections.abc import Callable
from functools import reduce

from popart import array
from popart.array import Array, broadcast_shapes, chain, divide, rint, where
from popart.plugin import FLOAT64, AnyOp, Output, PopartError, is_float, op
from popart_ops.common import fitting, one_of

Binary = Callable[[Array, Array], Array]


def _binary(op_type: str, function: Binary, since: int = 1) -> AnyOp:
    def apply(a: Array, b: Array) -> Array:
        return function(a, b)

    return op(op_type, since=since)(apply)


def _both_versions(op_type: str, function: Binary) -> tuple[AnyOp, AnyOp]:
    """Until opset 7 only the second operand broadcasts, and `axis` says where it lines up."""

    def aligned(a: Array, b: Array, *, broadcast: bool = False, axis: int | None = None) -> Array:
        if broadcast and axis is not None and b.size != 1:
            b = b.reshape(b.shape, [1] * (a.ndim - a.axis(axis) - b.ndim))
        return function(a, fitting("a second operand", b, a))

    return _binary(op_type, function, since=7), op(op_type)(aligned)


def _power(base: Array, exponent: Array) -> Array:
    shape = broadcast_shapes(base.shape, exponent.shape)
    if exponent.size == 1:
        exponent = exponent.reshape(())
    if is_float(base.dtype):
        result = base**exponent
    elif is_float(exponent.dtype):
        result = base.astype(FLOAT64) ** exponent.astype(FLOAT64)
    else:
        result = _integer_power(base, exponent)
    return result.astype(base.dtype).broadcast_to(shape)


def _integer_power(base: Array, exponent: Array) -> Array:
    """By repeated squaring, since floats would lose the low digits."""
    result, square = array.full((), 1, base.dtype), base
    # Six bits are enough: any higher power overflows, unless the base is 0, 1 or -1.
    for bit in range(6):
        result = where((exponent & (1 << bit)) != 0, result * square, result)
        square = square * square
    vanishes = ((exponent < 0) & (abs(base) != 1)) | ((base == 0) & (exponent != 0))
    return where(vanishes, 0, result)


add, aligned_add = _both_versions("Add", operator.add)
subtract, aligned_subtract = _both_versions("Sub", operator.sub)
multiply, aligned_multiply = _both_versions("Mul", operator.mul)
quotient, aligned_quotient = _both_versions("Div", divide)
power, aligned_power = _both_versions("Pow", _power)
equal, aligned_equal = _both_versions("Equal", operator.eq)
less, aligned_less = _both_versions("Less", operator.lt)
greater, aligned_greater = _both_versions("Greater", operator.gt)
logical_and, aligned_and = _both_versions("And", operator.and_)
logical_or, aligned_or = _both_versions("Or", operator.or_)
logical_xor, aligned_xor = _both_versions("Xor", operator.xor)
less_or_equal = _binary("LessOrEqual", operator.le)
greater_or_equal = _binary("GreaterOrEqual", operator.ge)
bitwise_and = _binary("BitwiseAnd", operator.and_)
bitwise_or = _binary("BitwiseOr", operator.or_)
bitwise_xor = _binary("BitwiseXor", operator.xor)


@op("BitShift")
def bit_shift(x: Array, y: Array, *, direction: str) -> Array:
    return x << y if one_of("direction", direction, ("LEFT", "RIGHT")) == "LEFT" else x >> y


@op("Mod")
def modulo(a: Array, b: Array, *, fmod: int = 0) -> Array:
    if fmod not in (0, 1):
        raise PopartError(f"needs fmod to be 0 or 1, got {fmod}")
    rest = array.fmod(a, b)
    if fmod:
        return rest
    rest = where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
    # A zero takes the sign of the divisor too.
    return where(b < 0, -abs(rest), abs(rest)) if is_float(a.dtype) else rest


@modulo.gradient
def modulo_grad(dy: Array, y: Output, a: Array, b: Array) -> tuple[Array, Array]:
    return dy, chain(dy, rint((y - a) / b))


@op("Where")
def select(condition: Array, x: Array, y: Array) -> Array:
    return where(condition, x, y)


@op("Sum")
def total(first: Array, *others: Array) -> Array:
    return reduce(operator.add, others, first)


@op("Mean")
def mean(first: Array, *others: Array) -> Array:
    return total(first, *others) / (len(others) + 1)


@op("Min")
def smallest(first: Array, *others: Array) -> Array:
    return reduce(array.minimum, others, first)


@op("Max")
def largest(first: Array, *others: Array) -> Array:
    return reduce(array.maximum, others, first)
