"""Elementwise primitives. Operands have one shape: broadcasting is a primitive of its own.

Each is defined on all of its inputs, so that no device can crash on one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from popart.errors import PopartError
from popart.primitives.program import Primitive, require
from popart.tensor_type import BOOL, DType, NDArray, TensorType, extremes, is_float, is_integer

_ACCEPTS: dict[str, Callable[[DType], bool]] = {
    "floating-point": is_float,
    "numeric": lambda dtype: dtype != BOOL,
    "integer": is_integer,
    "integer or boolean": lambda dtype: dtype.kind in "iub",
    "any": lambda dtype: True,
}


def _elementwise(
    name: str, evaluate: Callable[..., Any], accepts: str, result: DType | None = None
) -> Primitive:
    def infer(first: TensorType, *others: TensorType) -> TensorType:
        for other in others:
            if other != first:
                raise PopartError(f"{name} needs operands of one type, got {first} and {other}")
        require(
            _ACCEPTS[accepts](first.dtype), lambda: f"{name} needs {accepts} operands, got {first}"
        )
        return first if result is None else TensorType(first.shape, result)

    return Primitive(name, infer, evaluate, elementwise=True)


def _divide(x: NDArray, y: NDArray) -> Any:
    """Integers round toward zero, and give 0 for a divisor of 0."""
    return x / y if is_float(x.dtype) else (x - np.fmod(x, y)) // y


def _logistic(x: NDArray) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


ADD = _elementwise("add", np.add, "numeric")
SUBTRACT = _elementwise("subtract", np.subtract, "numeric")
MULTIPLY = _elementwise("multiply", np.multiply, "numeric")
DIVIDE = _elementwise("divide", _divide, "numeric")
REMAINDER = _elementwise("remainder", np.fmod, "numeric")
NEGATE = _elementwise("negate", np.negative, "numeric")
ABSOLUTE = _elementwise("absolute", np.abs, "numeric")
SIGN = _elementwise("sign", np.sign, "numeric")
MAXIMUM = _elementwise("maximum", np.maximum, "any")
MINIMUM = _elementwise("minimum", np.minimum, "any")

POWER = _elementwise("power", np.power, "floating-point")
SQRT = _elementwise("sqrt", np.sqrt, "floating-point")
EXP = _elementwise("exp", np.exp, "floating-point")
EXPM1 = _elementwise("expm1", np.expm1, "floating-point")
LOG = _elementwise("log", np.log, "floating-point")
LOG1P = _elementwise("log1p", np.log1p, "floating-point")
TANH = _elementwise("tanh", np.tanh, "floating-point")
LOGISTIC = _elementwise("logistic", _logistic, "floating-point")
ERF = _elementwise("erf", np.vectorize(math.erf, otypes=[float]), "floating-point")
SIN = _elementwise("sin", np.sin, "floating-point")
COS = _elementwise("cos", np.cos, "floating-point")
ATAN2 = _elementwise("atan2", np.arctan2, "floating-point")
FLOOR = _elementwise("floor", np.floor, "floating-point")
CEIL = _elementwise("ceil", np.ceil, "floating-point")
RINT = _elementwise("rint", np.rint, "floating-point")

EQUAL = _elementwise("equal", np.equal, "any", BOOL)
NOT_EQUAL = _elementwise("not_equal", np.not_equal, "any", BOOL)
LESS = _elementwise("less", np.less, "any", BOOL)
LESS_EQUAL = _elementwise("less_equal", np.less_equal, "any", BOOL)

AND = _elementwise("and", np.bitwise_and, "integer or boolean")
OR = _elementwise("or", np.bitwise_or, "integer or boolean")
XOR = _elementwise("xor", np.bitwise_xor, "integer or boolean")
NOT = _elementwise("not", np.invert, "integer or boolean")
SHIFT_LEFT = _elementwise("shift_left", np.left_shift, "integer")
SHIFT_RIGHT = _elementwise("shift_right", np.right_shift, "integer")

STOP_GRADIENT = _elementwise("stop_gradient", lambda x: x, "any")


def _infer_select(condition: TensorType, chosen: TensorType, otherwise: TensorType) -> TensorType:
    require(
        condition == (chosen.shape, BOOL),
        lambda: f"select needs a boolean condition, got {condition}",
    )
    require(
        chosen == otherwise,
        lambda: f"select needs choices of one type, got {chosen} and {otherwise}",
    )
    return chosen


SELECT = Primitive("select", _infer_select, np.where, elementwise=True)


def _convert(x: NDArray, *, dtype: DType) -> Any:
    """From a float to an integer: toward zero, saturating, and 0 for NaN."""
    if not (is_float(x.dtype) and is_integer(dtype)):
        return x.astype(dtype)
    low, high = extremes(dtype)
    wide = x.astype(np.float64)
    inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype)
    return np.where(wide >= high, dtype.type(high), np.where(wide <= low, dtype.type(low), inside))


CONVERT = Primitive(
    "convert", lambda x, dtype: TensorType(x.shape, dtype), _convert, elementwise=True
)
