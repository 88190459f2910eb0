"""Elementwise functions of one tensor."""

import math
from collections.abc import Callable

from popart import array
from popart.array import Array, atan2, chain, cos, exp, expm1, log, log1p, sin, sqrt, where
from popart.plugin import FLOAT64, AnyOp, is_float, op
from popart_ops.onnx.casts import computed


def unary(op_type: str, function: Callable[[Array], Array], since: int = 1) -> AnyOp:
    def apply(x: Array) -> Array:
        return function(x)

    return op(op_type, since=since)(apply)


absolute = unary("Abs", abs)
negate = unary("Neg", lambda x: -x)
sign = unary("Sign", array.sign)
reciprocal = unary("Reciprocal", lambda x: 1 / x)
floor = unary("Floor", array.floor)
ceil = unary("Ceil", array.ceil)
nearest = unary("Round", array.rint)
square_root = unary("Sqrt", sqrt)
exponential = unary("Exp", exp)
exponential_minus_one = unary("Expm1", expm1, since=29)
logarithm = unary("Log", log)
logarithm_of_one_plus = unary("Log1p", log1p, since=29)
sine = unary("Sin", sin)
cosine = unary("Cos", cos)
tangent = unary("Tan", lambda x: sin(x) / cos(x))
arctangent = unary("Atan", lambda x: atan2(x, 1))
sinh = unary("Sinh", lambda x: 0.5 * (expm1(x) - expm1(-x)))
cosh = unary("Cosh", lambda x: 0.5 * (exp(x) + exp(-x)))
atanh = unary("Atanh", lambda x: 0.5 * (log1p(x) - log1p(-x)))
logical_not = unary("Not", lambda x: ~x)
bitwise_not = unary("BitwiseNot", lambda x: ~x)
is_nan = unary("IsNaN", lambda x: computed(x) != computed(x))


def in_floats(function: Callable[[Array], Array], x: Array) -> Array:
    """Apply a function of floats to a tensor that ONNX also allows to hold integers."""
    return function(x if is_float(x.dtype) else x.astype(FLOAT64)).astype(x.dtype)


erf = unary("Erf", lambda x: in_floats(array.erf, x))


@cosh.gradient
def cosh_grad(dy: Array, x: Array) -> Array:
    return chain(dy, sinh(x))


def _other_leg(x: Array) -> Array:
    return sqrt((1 - x) * (1 + x))


@op("Asin")
def asin(x: Array) -> Array:
    return atan2(x, _other_leg(x))


@asin.gradient
def asin_grad(dy: Array, x: Array) -> Array:
    return chain(dy, 1 / _other_leg(x))


@op("Acos")
def acos(x: Array) -> Array:
    return atan2(_other_leg(x), x)


@acos.gradient
def acos_grad(dy: Array, x: Array) -> Array:
    return chain(dy, -1 / _other_leg(x))


# Beyond this, adding 1 to a square changes nothing even in float64, and the square may overflow.
_LARGE = 2.0**28


@op("Asinh")
def asinh(x: Array) -> Array:
    size = abs(x)
    moderate = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    return array.sign(x) * where(size > _LARGE, log(size) + math.log(2), moderate)


@asinh.gradient
def asinh_grad(dy: Array, x: Array) -> Array:
    return chain(dy, 1 / where(abs(x) > _LARGE, abs(x), sqrt(1 + x * x)))


@op("Acosh")
def acosh(x: Array) -> Array:
    return where(x > _LARGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@acosh.gradient
def acosh_grad(dy: Array, x: Array) -> Array:
    return chain(dy, 1 / (sqrt(x - 1) * sqrt(x + 1)))


@op("IsInf")
def is_inf(x: Array, *, detect_negative: bool = True, detect_positive: bool = True) -> Array:
    x = computed(x)
    return ((x == -math.inf) & detect_negative) | ((x == math.inf) & detect_positive)
