"""Pooling: a reduction over the axes of each sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from popart.array import (
    Array,
    arange,
    asarray,
    check,
    overlap_add,
    pad,
    put_along_axis,
    where,
    windows,
    zeros,
)
from popart.plugin import INT32, INT64, Output, PopartError, Shape, extremes, op
from popart_ops.common import channel_count, inner_op, shaped
from popart_ops.onnx.reductions import norm
from popart_ops.onnx.windowing import Pads, Window, read_window


@dataclass(frozen=True)
class _Pool:
    window: Window
    extents: Shape
    ceil_mode: bool

    @property
    def axes(self) -> Shape:
        """The axes within a window."""
        return tuple(range(-len(self.extents), 0))

    @property
    def pads(self) -> Pads:
        """The declared pads, and with `ceil_mode` what it takes to complete the last window."""
        window, declared = self.window, self.window.pads_for(self.extents)
        if not self.ceil_mode or window.auto_pad == "VALID":
            return declared
        pads = []
        for extent, (before, after), span, stride in zip(
            self.extents, declared, window.spans, window.strides, strict=True
        ):
            last = -(-(before + extent + after - span) // stride) * stride
            # A window may not start in the padding at the end.
            last -= stride if last >= before + extent else 0
            pads.append((before, max(last, 0) + span - before - extent))
        return tuple(pads)

    def slide(self, padded: Array) -> Array:
        return windows(padded, self.window.sizes, self.window.strides, self.window.dilations)

    def taps(self, x: Array, fill: float = 0) -> Array:
        return self.slide(pad(x, self.pads, fill))

    def divisors(self, count_pads: bool) -> Array:
        """How many elements each window has, which is never more than was declared."""
        counts, window = np.ones((), INT64), self.window
        for axis, (before, after) in enumerate(window.pads_for(self.extents)):
            extent = self.extents[axis]
            low, high = (-before, extent + after) if count_pads else (0, extent)
            stop = extent + self.pads[axis][1] - window.spans[axis] + 1
            starts = np.arange(-before, stop, window.strides[axis])
            places = starts[:, None] + np.arange(window.sizes[axis]) * window.dilations[axis]
            counts = np.multiply.outer(counts, ((places >= low) & (places < high)).sum(1))
        return asarray(counts.max() if counts.min() == counts.max() else counts)


@inner_op("WindowMaximum")
def _window_maximum(padded: Array, *, pool: _Pool) -> Array:
    return pool.slide(padded).max(pool.axes)


def _first_maximum(pool: _Pool, taps: Array, y: Array, numbers: Array) -> Array:
    """The lowest of the `numbers` at which a window holds its maximum, or a NaN."""
    found = (taps == y.expand_dims(pool.axes)) | (taps != taps)
    return where(found, numbers, extremes(numbers.dtype)[1]).min(pool.axes, keepdims=True)


@_window_maximum.gradient
def _window_maximum_grad(dy: Array, y: Output, padded: Array, *, pool: _Pool) -> Array:
    window = pool.window
    numbers = arange(prod(window.sizes), INT32).reshape(window.sizes)
    first = _first_maximum(pool, pool.slide(padded), y, numbers)
    shares = where(numbers == first, dy.expand_dims(pool.axes), 0)
    return overlap_add(shares, padded.shape, window.strides, window.dilations)


@op("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    storage_order: bool = False,
) -> tuple[Array, Array]:
    window = read_window(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    pool = _Pool(window, x.shape[2:], ceil_mode)
    padded = pad(x, pool.pads, extremes(x.dtype)[0])
    y = _window_maximum(padded, pool=pool)

    area, absent = prod(pool.extents), extremes(INT64)[1]
    numbers = pool.taps(arange(area).reshape(pool.extents), absent)
    place = _first_maximum(pool, pool.slide(padded), y, numbers)
    if storage_order:
        by_column = pool.taps(arange(area).reshape(pool.extents[::-1]).T, absent)
        place = where(numbers == place, by_column, absent).min(pool.axes, keepdims=True)
    planes = arange(prod(x.shape[:2])).reshape(x.shape[:2], [1] * len(pool.axes))
    return y, planes * area + place.reshape(y.shape)


@op("MaxUnpool")
def max_unpool(
    x: Array,
    indices: Array,
    *,
    kernel_shape: Sequence[int],
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    window = read_window(x.shape, kernel_shape, strides, (), pads, "NOTSET")
    extents = zip(x.shape[2:], window.strides, window.sizes, window.pads, strict=True)
    reached = [(count - 1) * stride + size - sum(pad) for count, stride, size, pad in extents]
    shape = tuple(output_shape or (*x.shape[:2], *reached))
    if len(shape) != x.ndim or min(shape) < 0:
        raise PopartError(f"needs an output with the rank of {x.type}, got {list(shape)}")
    places = shaped("indices", indices, *x.shape).reshape(x.size)
    check(places >= 0, places, "needs indices that are not negative")
    flat = put_along_axis(zeros([prod(shape)], x.dtype), places, x.reshape(x.size), 0)
    return flat.reshape(shape)


@op("AveragePool")
def average_pool(
    x: Array,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    window = read_window(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    pool = _Pool(window, x.shape[2:], ceil_mode)
    return pool.taps(x).sum(pool.axes) / pool.divisors(count_include_pad)


@op("LpPool")
def lp_pool(
    x: Array,
    *,
    p: float = 2,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: bool = False,
) -> Array:
    window = read_window(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    pool = _Pool(window, x.shape[2:], ceil_mode)
    return norm(pool.taps(x), axes=pool.axes, order=p).squeeze(pool.axes)


def spatial_axes(x: Array) -> Shape:
    channel_count(x)
    return tuple(range(2, x.ndim))


@op("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(spatial_axes(x), keepdims=True)


@op("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return x.mean(spatial_axes(x), keepdims=True)


@op("GlobalLpPool")
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    return norm(x, axes=spatial_axes(x), order=p)
