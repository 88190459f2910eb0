"""Conversions between element types."""

import math
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from popart.array import Array, asarray, host_call, is_narrow, stop_gradient, where
from popart.plugin import (
    BFLOAT16,
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    NDArray,
    PopartError,
    TensorType,
    is_float,
    is_integer,
    op,
)
from popart_ops.common import clamp, element_type, one_of, widened

_POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)


def holds_integers(dtype: DType) -> bool:
    return is_integer(dtype) or (is_narrow(dtype) and "int" in dtype.name)


def limits(dtype: DType) -> Any:
    """NumPy's `iinfo` or `finfo`, for the narrow types too."""
    describe: Any = ml_dtypes.iinfo if holds_integers(dtype) else ml_dtypes.finfo
    return describe(dtype)


def _numeric(dtype: DType) -> DType:
    if not (dtype == BOOL or is_integer(dtype) or is_float(dtype) or is_narrow(dtype)):
        raise PopartError(f"needs a type of real numbers, got {dtype}")
    return dtype


def computed(x: Array) -> Array:
    """The same values, in a type that has arithmetic."""
    if not is_narrow(_numeric(x.dtype)):
        return x
    return x.astype(INT32 if holds_integers(x.dtype) else FLOAT32)


def _power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    low, high, size = 2.0**-127, 2.0**127, abs(x.astype(FLOAT64))
    inside = clamp(size, low, high)
    near = inside.astype(_POWERS_OF_TWO).astype(FLOAT64)
    below = where(near > inside, near / 2, near)
    rises = {"up": inside > below, "nearest": inside >= 1.5 * below, "down": asarray(False)}
    rounded = where(rises[one_of("round_mode", round_mode, rises)], 2 * below, below)
    return where(saturate | (size == inside), rounded, math.nan).astype(_POWERS_OF_TWO)


def _as_text(numbers: NDArray) -> NDArray:
    def spelled(number: Any) -> str:
        if not is_float(numbers.dtype):
            return str(int(number))
        exact = np.float32(number) if numbers.dtype == BFLOAT16 else number
        text = np.format_float_positional(exact, trim="-")
        return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)

    return np.array([spelled(each) for each in numbers.flat], object).reshape(numbers.shape)


def _from_text(texts: NDArray, dtype: DType) -> NDArray:
    numbers = np.empty(texts.shape, dtype)
    for index, text in enumerate(texts.flat):
        try:
            # A float would lose the low digits of a large integer.
            is_whole = is_integer(dtype) and text.strip().lstrip("+-").isdigit()
            number = int(text) if is_whole else float(text)
            numbers.flat[index] = dtype.type(int(number) if is_integer(dtype) else number)
        except (ValueError, OverflowError):
            raise PopartError(f"needs text that spells a number of {dtype}, got {text!r}") from None
    return numbers


def convert(x: Array, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Array:
    if x.dtype == dtype:
        return x
    if dtype.hasobject:
        return host_call(_as_text, [stop_gradient(computed(x))], [TensorType(x.shape, dtype)])[0]
    if x.dtype.hasobject:
        whole = dtype if is_integer(dtype) else INT64
        read = TensorType(x.shape, whole if holds_integers(dtype) else FLOAT64)
        (x,) = host_call(partial(_from_text, dtype=read.dtype), [x], [read])
    x = computed(x)
    if not is_narrow(_numeric(dtype)):
        return x.astype(dtype)
    if holds_integers(dtype):
        return (widened(x) if is_float(x.dtype) else x.astype(INT32)).astype(dtype)
    if dtype == _POWERS_OF_TWO:
        return _power_of_two(x, saturate, round_mode)
    largest = float(limits(dtype).max)
    return (clamp(widened(x), -largest, largest) if saturate else widened(x)).astype(dtype)


@op("Cast")
def cast(x: Array, *, to: int | str, saturate: bool = True, round_mode: str = "up") -> Array:
    return convert(x, element_type(to), saturate, round_mode)


@op("CastLike")
def cast_like(x: Array, target: Array, *, saturate: bool = True, round_mode: str = "up") -> Array:
    return convert(x, target.dtype, saturate, round_mode)


def _width(dtype: DType) -> int:
    return int(limits(dtype).bits) if is_narrow(dtype) else 8 * dtype.itemsize


@op("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = element_type(to)
    if dtype.hasobject or x.dtype.hasobject or _width(dtype) != _width(x.dtype):
        raise PopartError(f"needs a type of numbers as wide as {x.dtype}, got {dtype}")
    if {x.dtype.kind, dtype.kind} <= set("biu"):
        return x.astype(dtype)
    # No arithmetic can carry the payload of a NaN across.
    result = TensorType(x.shape, dtype)
    return host_call(lambda bits: bits.view(dtype), [stop_gradient(x)], [result])[0]
