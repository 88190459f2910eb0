"""Transcendental functions of float32 vectors, as polynomials: LLVM's own become scalar calls.

The listed coefficients are minimax fits of the relative error. Each function is accurate to a few
ULP, and right at NaN, at the infinities and for subnormal numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from popart.plugin import FLOAT32, FLOAT64, INT32, INT64
from popart_devices.cpu.codegen.builder import Number, Value

# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
_WIDE_ROUNDER = 1.5 * 2**52
_WIDE_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151244994428829e-15)

# (expm1(r) - r) / r^2 for |r| <= ln 2 / 2
_EXP = (0.499999982, 0.166665437, 0.0416671996, 0.00836651395, 0.00138825226)
# (log1p(f) - f + f^2 / 2) / f^3 for 1 + f in [sqrt(1/2), sqrt(2)]
_LOG = (
    *(0.333333317, -0.25000821, 0.200012269, -0.166233573),
    *(0.142017582, -0.131601831, 0.127615756, -0.0763449302),
)
# erf(x) / x - 1 in terms of x^2, for |x| <= 1
_ERF_NEAR = (
    *(0.128379166, -0.376126258, 0.112835851, -0.0268538119),
    *(0.00518832767, -0.000801019351, 7.85386099e-05),
)
# log(erfc(1 + t)) for t in [0, 3]
_ERF_FAR = (
    *(-1.84960552, -2.63896688, -0.843117608, -0.0415034979),
    *(0.00989546065, -0.00182938338, 0.000186379256),
)


def multiply_add(x: Value, y: Number, z: Number) -> Value:
    return x.intrinsic("fmuladd", y, z)


def library(name: str, *operands: Value) -> Value:
    """A call to the C library for each lane."""
    builder, dtype = operands[0].builder, operands[0].dtype
    operands = tuple(builder.matched(*operands))
    result = operands[0]
    for lane in range(result.lanes):
        one = builder.call(name + "f" * (dtype == FLOAT32), [x.lane(lane) for x in operands], dtype)
        if result.lanes == 1:
            return one
        result = builder.emit(f"insertelement {result}, {one}, i32 {lane}", dtype, result.lanes)
    return result


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _at_most(x: Value, limit: float) -> Value:
    return (x > limit).select(limit, x)


def _at_least(x: Value, limit: float) -> Value:
    return (x < limit).select(limit, x)


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """`(n, q)` such that exp(x) = 2^n (1 + q)."""
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    return shifted.cast("bitcast", INT32) - _ROUNDER_BITS, multiply_add(
        r * r, _polynomial(r, _EXP), r
    )


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).cast("bitcast", FLOAT32)


def _normal_expm1(x: Value) -> Value:
    n, q = _split_exponent(x)
    scale = _power_of_two(n)
    return multiply_add(scale, q, scale - 1)


def exp(x: Value) -> Value:
    n, q = _split_exponent(_at_most(_at_least(x, -104), 89))
    # Scaled in two halves, because 2^n alone leaves the range before the result does.
    half = _power_of_two(n >> 1)
    return multiply_add(q, half, half) * _power_of_two(n - (n >> 1))


def expm1(x: Value) -> Value:
    return (x > 80).select(exp(x), _normal_expm1(_at_least(x, -20)))


def tanh(x: Value) -> Value:
    grown = _normal_expm1(_at_most(x.intrinsic("fabs"), 10) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def logistic(x: Value, exponential: Callable[[Value], Value] = exp) -> Value:
    small = exponential(-x.intrinsic("fabs"))
    return (x < 0).select(small, 1) / (small + 1)


def log(x: Value) -> Value:
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select(x * 2.0**23, x).cast("bitcast", INT32) - _SQRT_HALF_BITS
    n = (bits >> 23).cast("sitofp", FLOAT32) - is_subnormal.select(x.like(23), 0)
    f = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).cast("bitcast", FLOAT32) - 1
    rest = multiply_add(f * f, multiply_add(_polynomial(f, _LOG), f, -0.5), n * _LN2_LOW)
    result = multiply_add(n, _LN2_HIGH, rest + f)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + ((rounded > 0) & (rounded < math.inf)).select(correction, 0)


def erf(x: Value) -> Value:
    size = x.intrinsic("fabs")
    near = multiply_add(_polynomial(x * x, _ERF_NEAR), x, x)
    far = _normal_expm1(_polynomial(_at_most(size, 4) - 1, _ERF_FAR))
    return (size < 1).select(near, far.intrinsic("copysign", x))


def _taylor(powers: range, *, alternating: bool = False) -> list[float]:
    return [(-1) ** (i * alternating) / math.factorial(power) for i, power in enumerate(powers)]


def _sine(x: Value, quarter_turns: int, name: str) -> Value:
    """Whole quarter turns are taken off in float64, where three parts of pi / 2 suffice."""
    wide = x.cast("fpext", FLOAT64)
    shifted = multiply_add(wide, 2 / math.pi, _WIDE_ROUNDER)
    for part in _HALF_PI:
        wide = multiply_add(shifted - _WIDE_ROUNDER, -part, wide)
    r = wide.cast("fptrunc", FLOAT32)
    quadrant = shifted.cast("bitcast", INT64).cast("trunc", INT32) + quarter_turns
    odd = multiply_add(
        r * r * r, -_polynomial(r * r, _taylor(range(3, 11, 2), alternating=True)), r
    )
    even = _polynomial(r * r, _taylor(range(0, 12, 2), alternating=True))
    size = (quadrant & 1).equals(0).select(odd, even)
    result = x.builder.variable((quadrant & 2).equals(0).select(size, -size))
    with x.builder.if_any(is_huge := x.intrinsic("fabs") > 2.0**24):
        result.set(is_huge.select(library(name, x), result.get()))
    return result.get()


def sin(x: Value) -> Value:
    return _sine(x, 0, "sin")


def cos(x: Value) -> Value:
    return _sine(x, 1, "cos")


def power(x: Value, y: Value) -> Value:
    """2 ^ (y log2 |x|) in float64, because the exponent's rounding error is magnified."""
    x, y = x.builder.matched(x, y)
    size = x.intrinsic("fabs")
    bits = size.cast("fpext", FLOAT64).cast("bitcast", INT64) - _WIDE_SQRT_HALF_BITS
    mantissa = ((bits & (1 << 52) - 1) + _WIDE_SQRT_HALF_BITS).cast("bitcast", FLOAT64)
    s = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(s * s, [2 / math.log(2) / n for n in range(1, 15, 2)])
    logarithm = multiply_add(s, series, (bits >> 52).cast("trunc", INT32).cast("sitofp", FLOAT64))
    special = size.equals(0).select(-math.inf, size).cast("fpext", FLOAT64)
    logarithm = ((size > 0) & (size < math.inf)).select(logarithm, special)
    exponent = _at_most(_at_least(logarithm * y.cast("fpext", FLOAT64), -200), 200)
    shifted = exponent + _WIDE_ROUNDER
    scale = ((shifted.cast("bitcast", INT64) + 1023) << 52).cast("bitcast", FLOAT64)
    rest = (exponent - (shifted - _WIDE_ROUNDER)) * math.log(2)
    result = (_polynomial(rest, _taylor(range(9))) * scale).cast("fptrunc", FLOAT32)

    is_whole = y.intrinsic("floor").equals(y)
    is_odd = is_whole & (y * 0.5).intrinsic("floor").differs(y * 0.5)
    result = is_odd.select(result.intrinsic("copysign", x), result)
    result = is_whole.select(result, ((x < 0) & (size < math.inf)).select(math.nan, result))
    is_one = x.equals(1) | y.equals(0) | (size.equals(1) & y.intrinsic("fabs").equals(math.inf))
    return is_one.select(1, result)
