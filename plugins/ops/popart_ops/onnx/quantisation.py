"""Linear quantisation, and products of quantised tensors.

A product that is given a float for a quantised operand returns its result unrounded, as a float.
That is how `straight_through` finds its gradient.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from popart.array import Array, maximum, minimum, rint, stop_gradient, where
from popart.plugin import FLOAT32, FLOAT64, INT32, DType, PopartError, is_float, op
from popart_ops.common import (
    clamp,
    element_type,
    fitting,
    inner_op,
    on_axis,
    per_channel,
    shaped,
    single,
    sliced,
    widened,
)
from popart_ops.onnx.casts import computed, convert, holds_integers, limits
from popart_ops.onnx.convolution import conv

_UINT8 = np.dtype(np.uint8)


def _spread(name: str, values: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or zero point, for the tensor, an axis or blocks, that broadcasts against `x`."""
    values = computed(values)
    if values.size == 1 and (not block_size or not values.ndim):
        return values.reshape(())
    axis = x.axis(axis)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if block_size <= 0:
        return on_axis(shaped(name, values, size), axis, x.ndim)
    blocks = -(-size // block_size)
    values = shaped(name, values, *before, blocks, *after).expand_dims(axis + 1)
    repeated = values.broadcast_to((*before, blocks, block_size, *after))
    return sliced(repeated.reshape(before, blocks * block_size, after), axis, 0, size)


def _quantised(steps: Array, zero: Array | None, dtype: DType, saturate: bool = True) -> Array:
    if holds_integers(dtype):
        steps = rint(steps)
    if zero is not None:
        steps = steps + zero.astype(steps.dtype)
    if holds_integers(dtype):
        steps = clamp(steps, int(limits(dtype).min), int(limits(dtype).max)).astype(INT32)
    return convert(steps, dtype, saturate)


def _within_range(steps: Array, dtype: DType) -> Array:
    """`steps`, with no gradient where the type saturates."""
    nearest = rint(steps) if holds_integers(dtype) else steps
    low, high = float(limits(dtype).min), float(limits(dtype).max)
    return where((nearest >= low) & (nearest <= high), steps, stop_gradient(steps))


@inner_op("UnroundedSteps", settings=("scale", "zero"))
def unrounded_steps(
    x: Array, scale: Array, zero: Array | None, *, dtype: DType, axis: int = 1, block_size: int = 0
) -> Array:
    steps = widened(x) / stop_gradient(widened(_spread("a scale", scale, x, axis, block_size)))
    if zero is not None:
        steps = steps + _spread("a zero point", zero, x, axis, block_size).astype(steps.dtype)
    return _within_range(steps, dtype)


@op("QuantizeLinear", settings=("y_scale", "y_zero_point"))
def quantise(
    x: Array,
    y_scale: Array,
    y_zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Array:
    dtype, zero = element_type(output_dtype) if output_dtype else _UINT8, None
    if y_zero_point is not None:
        if output_dtype and dtype != y_zero_point.dtype:
            raise PopartError(f"needs a zero point of {dtype}, got {y_zero_point.type}")
        dtype, zero = y_zero_point.dtype, _spread("a zero point", y_zero_point, x, axis, block_size)
    scale = _spread("a scale", y_scale, x, axis, block_size)
    usual = scale.dtype if is_float(scale.dtype) else FLOAT64
    working = element_type(precision) if precision else usual
    steps = (widened(x.astype(working)) / widened(scale.astype(working))).astype(working)
    return _quantised(widened(steps), zero, dtype, saturate)


@op("DequantizeLinear", settings=("x_scale", "x_zero_point"))
def dequantise(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    scale = _spread("a scale", x_scale, x, axis, block_size)
    working, steps = widened(scale).dtype, computed(x)
    steps = steps.astype(working)
    if x_zero_point is not None:
        steps = steps - _spread("a zero point", x_zero_point, x, axis, block_size).astype(working)
    y = steps * scale.astype(working)
    return y.astype(element_type(output_dtype) if output_dtype else scale.dtype)


@op("DynamicQuantizeLinear")
def quantise_dynamically(x: Array) -> tuple[Array, Array, Array]:
    low, high = minimum(x.min(), 0), maximum(x.max(), 0)
    scale = stop_gradient(where(high == low, 1, (high - low) / 255))
    zero = _quantised(-low / scale, None, _UINT8)
    return _quantised(x / scale, zero, _UINT8), scale, zero


def _exact_type(terms: int, *factors: tuple[Array, Array | None]) -> DType:
    """A float in which a sum of products of the tensors, less their zero points, is exact.

    Floats are what the devices multiply fastest.
    """

    def largest(x: Array, zero: Array | None) -> int:
        low, high = int(limits(x.dtype).min), int(limits(x.dtype).max)
        if zero is not None and zero.value is None:
            return high - low
        zeros = np.asarray(0 if zero is None else zero.value, np.int64)
        return int(max(high - zeros.min(), zeros.max() - low))

    if not all(holds_integers(x.dtype) for x, _ in factors):
        return FLOAT32
    return FLOAT32 if terms * prod(largest(*each) for each in factors) <= 2**24 else FLOAT64


def _centred(x: Array, zero: Array | None, dtype: DType) -> Array:
    steps = computed(x).astype(dtype)
    return (
        steps if zero is None else steps - fitting("a zero point", computed(zero), x).astype(dtype)
    )


def _by_row(values: Array) -> Array:
    return (
        values.reshape(()) if values.size == 1 else values[:, None] if values.ndim == 1 else values
    )


def _by_column(values: Array) -> Array:
    return values.reshape(()) if values.size == 1 else values


def _matrix_product(a: Array, a_zero: Array | None, b: Array, b_zero: Array | None) -> Array:
    dtype = _exact_type(prod(a.shape[-1:]), (a, a_zero), (b, b_zero))
    left = _centred(a, None if a_zero is None else _by_row(a_zero), dtype)
    return left @ _centred(b, None if b_zero is None else _by_column(b_zero), dtype)


def _is_unrounded(*operands: Array) -> bool:
    return any(is_float(x.dtype) for x in operands)


def _accumulated(total: Array, *operands: Array) -> Array:
    return total if _is_unrounded(*operands) else total.astype(INT32)


@op("MatMulInteger")
def integer_matmul(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Array:
    return _accumulated(_matrix_product(a, a_zero_point, b, b_zero_point), a, b)


def _requantised(
    total: Array, scale: Array, y_scale: Array, y_zero_point: Array, unrounded: bool
) -> Array:
    steps = total.astype(FLOAT32) * (scale / widened(single("y_scale", y_scale)))
    zero, dtype = computed(single("y_zero_point", y_zero_point)), y_zero_point.dtype
    return _within_range(steps + zero, dtype) if unrounded else _quantised(steps, zero, dtype)


@op("QLinearMatMul", settings=("a_scale", "b_scale", "y_scale"))
def quantised_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    total = _matrix_product(a, a_zero_point, b, b_zero_point)
    scale = _by_row(widened(a_scale)) * _by_column(widened(b_scale))
    scale = fitting("scales", scale, total)
    return _requantised(total, scale, y_scale, y_zero_point, _is_unrounded(a, b))


@op("ConvInteger")
def integer_conv(
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    x_zero = None if x_zero_point is None else single("x_zero_point", x_zero_point)
    w_zero = None if w_zero_point is None else _spread("w_zero_point", w_zero_point, w, 0)
    dtype = _exact_type(prod(w.shape[1:]), (x, x_zero), (w, w_zero))
    total = conv(
        _centred(x, x_zero, dtype),
        _centred(w, w_zero, dtype),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _accumulated(total, x, w)


@op("QLinearConv", settings=("x_scale", "w_scale", "y_scale"))
def quantised_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    total = integer_conv(
        x,
        w,
        x_zero_point,
        w_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    total = total if b is None else total + per_channel("a bias", b, total)
    scale = single("x_scale", x_scale) * _spread("w_scale", w_scale, total, 1)
    return _requantised(total, scale, y_scale, y_zero_point, _is_unrounded(x, w))
