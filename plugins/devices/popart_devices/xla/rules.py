"""Each primitive that has one result, in JAX. No rule is asked for an empty result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from popart import primitives as p
from popart.plugin import Shape, is_float

# Up to this size a window is made of slices, which fuse. A longer one is gathered.
_MOST_SLICES = 16


def _zero_by_zero(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(x, y) if is_float(x.dtype) else jnp.where(y, function(x, y), 0)


def _slice(x: Any, *, starts: Shape, steps: Shape, shape: Shape) -> Any:
    ends = [
        start + (size - 1) * step for start, step, size in zip(starts, steps, shape, strict=True)
    ]
    lowest, beyond = list(map(min, starts, ends)), [n + 1 for n in map(max, starts, ends)]
    rising = lax.slice(x, lowest, beyond, list(map(abs, steps)))
    return lax.rev(rising, [axis for axis, step in enumerate(steps) if step < 0])


def _pad(x: Any, *, starts: Shape, steps: Shape, shape: Shape, fill: float) -> Any:
    filler = np.full((), fill, x.dtype)
    if not x.size:
        return jnp.full(shape, filler)
    widths = [
        (start, size - 1 - start - (count - 1) * step, step - 1)
        for start, step, size, count in zip(starts, steps, shape, x.shape, strict=True)
    ]
    return lax.pad(x, filler, widths)


def _reduce(x: Any, *, combine: p.Primitive, axes: Shape) -> Any:
    identity = np.array(p.identity_of(combine, x.dtype), x.dtype)
    return jnp.expand_dims(lax.reduce(x, identity, RULES[combine], axes), axes)


def _contract(x: Any, y: Any, *, left: Shape, right: Shape, result: Shape) -> Any:
    return jnp.einsum(x, left, y, right, result, preferred_element_type=x.dtype)


def _gather(x: Any, indices: Any, *, axis: int) -> Any:
    clamped = indices.clip(0, x.shape[axis] - 1)
    return jnp.take_along_axis(x, clamped, axis, mode="promise_in_bounds")


def _scatter(x: Any, indices: Any, updates: Any, *, axis: int, combine: p.Primitive | None) -> Any:
    if not updates.size:
        return x
    if combine is None:
        # XLA leaves open which of two writes to one place wins.
        nobody = jnp.full((*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :]), -1)
        turns = lax.broadcasted_iota(nobody.dtype, indices.shape, axis)
        last = _scatter(nobody, indices, turns, axis=axis, combine=p.MAXIMUM)
        return jnp.where(last < 0, x, _gather(updates, last, axis=axis))
    # Along an axis where the indices have size 1, whole rows move together.
    indexed = [i for i, size in enumerate(indices.shape) if i == axis or size > 1]
    front = range(len(indexed))
    grid: list[Any] = list(jnp.indices([indices.shape[i] for i in indexed], sparse=True))
    clamped = indices.clip(0, x.shape[axis] - 1)
    grid[indexed.index(axis)] = clamped.reshape([indices.shape[i] for i in indexed])
    at = jnp.moveaxis(x, indexed, front).at[tuple(grid)]
    methods: dict[p.Primitive, Callable[..., Any]]
    methods = {p.ADD: at.add, p.MULTIPLY: at.multiply, p.MAXIMUM: at.max, p.MINIMUM: at.min}
    combined = methods[combine](jnp.moveaxis(updates, indexed, front), mode="promise_in_bounds")
    return jnp.moveaxis(combined, front, indexed)


def _places(count: int, size: int, stride: int, dilation: int) -> Any:
    return jnp.arange(count)[:, None] * stride + jnp.arange(size) * dilation


def _windows(x: Any, *, sizes: Shape, strides: Shape, dilations: Shape) -> Any:
    axes = range(x.ndim - len(sizes), x.ndim)
    counts = p.window_counts(x.shape[axes.start :], sizes, strides, dilations)
    for axis, count, size, stride, gap in zip(axes, counts, sizes, strides, dilations, strict=True):
        if size > _MOST_SLICES:
            x = jnp.moveaxis(jnp.take(x, _places(count, size, stride, gap), axis), axis + 1, -1)
        else:
            span, starts = (count - 1) * stride + 1, range(0, size * gap, gap)
            x = jnp.stack([lax.slice_in_dim(x, i, i + span, stride, axis) for i in starts], -1)
    return x


def _overlap_add(x: Any, *, shape: Shape, strides: Shape, dilations: Shape) -> Any:
    axes = range(len(shape) - len(strides), len(shape))
    for axis, stride, gap in reversed(list(zip(axes, strides, dilations, strict=True))):
        x = jnp.moveaxis(x, axis, 0)
        count, size, rest = len(x), x.shape[-1], x.shape[1:-1]
        wider = (shape[axis], *rest)
        if size > _MOST_SLICES:
            places = _places(count, size, stride, gap)
            x = jnp.zeros(wider, x.dtype).at[places].add(jnp.moveaxis(x, -1, 1))
        else:
            spread = partial(_pad, steps=(stride, *[1] * len(rest)), shape=wider, fill=0)
            taps = (spread(x[..., i], starts=(i * gap, *[0] * len(rest))) for i in range(size))
            x = reduce(lax.add, taps)
        x = jnp.moveaxis(x, 0, axis)
    return x


def _channels_last(x: Any, weight: Any, strides: Shape, pads: Any, **details: Any) -> Any:
    """On a CPU, XLA has a fast convolution for this layout only. It would move to it by itself,
    but not inside a loop."""
    rank = x.ndim
    data, kernel = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    y = lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1),
        jnp.moveaxis(weight, (0, 1), (-1, -2)),
        strides,
        pads,
        dimension_numbers=lax.ConvDimensionNumbers(data, kernel, data),
        **details,
    )
    return jnp.moveaxis(y, -1, 1)


def _convolve(x: Any, weight: Any, *, geometry: p.Convolution) -> Any:
    details = {"rhs_dilation": geometry.dilations, "feature_group_count": geometry.groups}
    return _channels_last(x, weight, geometry.strides, geometry.pads, **details)


def _unreached(geometry: p.Convolution) -> list[int]:
    """How much of the padded input lies beyond the last window, along each axis."""
    spans = p.window_spans(geometry.kernel, geometry.dilations)
    return [int(n) for n in np.subtract(geometry.padded, spans) % geometry.strides]


def _input_gradient(dy: Any, weight: Any, *, geometry: p.Convolution) -> Any:
    swapped = weight.reshape(geometry.grouped(weight.shape, 0)).swapaxes(1, 2)
    flipped = lax.rev(lax.collapse(swapped, 0, 2), range(2, weight.ndim))
    spans = p.window_spans(geometry.kernel, geometry.dilations)
    edges = zip(spans, geometry.pads, _unreached(geometry), strict=True)
    return _channels_last(
        dy,
        flipped,
        (1,) * len(spans),
        [(span - 1 - before, span - 1 - after + rest) for span, (before, after), rest in edges],
        lhs_dilation=geometry.strides,
        rhs_dilation=geometry.dilations,
        feature_group_count=geometry.groups,
    )


def _weight_gradient(x: Any, dy: Any, *, geometry: p.Convolution) -> Any:
    if geometry.groups > 1:
        padded = jnp.pad(x.reshape(geometry.grouped(x.shape, 1)), [(0, 0)] * 3 + [*geometry.pads])
        steps = {"strides": geometry.strides, "dilations": geometry.dilations}
        seen = _windows(padded, sizes=geometry.kernel, **steps)
        windows, weights, outputs = geometry.labels
        dy = dy.reshape(geometry.grouped(dy.shape, 1))
        dw = _contract(seen, dy, left=windows, right=outputs, result=weights)
        return dw.reshape(geometry.weight)
    edges = zip(geometry.pads, _unreached(geometry), strict=True)
    pads = [(before, after - rest) for (before, after), rest in edges]
    x, dy = x.swapaxes(0, 1), dy.swapaxes(0, 1)
    dw = _channels_last(x, dy, geometry.dilations, pads, rhs_dilation=geometry.strides)
    return dw.swapaxes(0, 1)


RULES: dict[p.Primitive, Callable[..., Any]] = {
    p.ABSOLUTE: jnp.abs,
    p.ADD: lax.add,
    p.AND: lax.bitwise_and,
    p.ARGSORT: lambda x, axis: jnp.argsort(x, axis, stable=True).astype(np.int64),
    p.ATAN2: lax.atan2,
    p.BARRIER: lambda x, after, tag: lax.optimization_barrier((x, after))[0],
    p.BROADCAST: lambda x, shape: jnp.broadcast_to(x, shape),
    p.CEIL: lax.ceil,
    p.CONCATENATE: lambda *parts, axis: lax.concatenate(parts, axis),
    p.CONTRACT: _contract,
    p.CONVERT: lambda x, dtype: lax.convert_element_type(x, dtype),
    p.CONVOLVE: _convolve,
    p.CONVOLVE_INPUT_GRADIENT: _input_gradient,
    p.CONVOLVE_WEIGHT_GRADIENT: _weight_gradient,
    p.COS: lax.cos,
    p.DIVIDE: _zero_by_zero(lax.div),
    p.EQUAL: lax.eq,
    p.ERF: lax.erf,
    p.EXP: lax.exp,
    p.EXPM1: lax.expm1,
    p.FLOOR: lax.floor,
    p.GATHER: _gather,
    p.IOTA: lambda size, dtype: jnp.arange(size).astype(dtype),
    p.LESS: lax.lt,
    p.LESS_EQUAL: lax.le,
    p.LOG: lax.log,
    p.LOG1P: lax.log1p,
    p.LOGISTIC: lax.logistic,
    p.MAXIMUM: lax.max,
    p.MINIMUM: lax.min,
    p.MULTIPLY: lax.mul,
    p.NEGATE: jnp.negative,
    p.NOT: lax.bitwise_not,
    p.NOT_EQUAL: lax.ne,
    p.OR: lax.bitwise_or,
    p.OVERLAP_ADD: _overlap_add,
    p.PAD: _pad,
    p.POWER: lax.pow,
    p.REDUCE: _reduce,
    p.REMAINDER: _zero_by_zero(lax.rem),
    p.RESHAPE: lambda x, shape: x.reshape(shape),
    p.RINT: jnp.rint,
    p.SCAN: lambda x, combine, axis: (lax.cumsum if combine is p.ADD else lax.cumprod)(x, axis),
    p.SCATTER: _scatter,
    p.SELECT: lax.select,
    p.SHIFT_LEFT: lax.shift_left,
    p.SHIFT_RIGHT: jnp.right_shift,
    p.SIGN: lax.sign,
    p.SIN: lax.sin,
    p.SLICE: _slice,
    p.SQRT: lax.sqrt,
    p.SUBTRACT: lax.sub,
    p.TANH: lax.tanh,
    p.TRANSPOSE: lambda x, order: lax.transpose(x, order),
    p.WINDOWS: _windows,
    p.XOR: lax.bitwise_xor,
}
