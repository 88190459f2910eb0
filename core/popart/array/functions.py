"""Free functions on traced arrays. Those that NumPy also has mean what they mean there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt

from popart import primitives as p
from popart.array.array import (
    Array,
    Operand,
    asarray,
    bind,
    check,
    elementwise,
    promote,
    trace_function,
    where,
)
from popart.array.tracing import record
from popart.errors import PopartError
from popart.tensor_type import INT32, INT64, Shape, TensorType, is_float, is_integer


def _unary(primitive: p.Primitive) -> Callable[[Operand], Array]:
    return lambda x: bind(primitive, asarray(x))


def _binary(primitive: p.Primitive) -> Callable[[Operand, Operand], Array]:
    return lambda x, y: elementwise(primitive, x, y)


sign, sqrt, erf = _unary(p.SIGN), _unary(p.SQRT), _unary(p.ERF)
exp, expm1, log, log1p = _unary(p.EXP), _unary(p.EXPM1), _unary(p.LOG), _unary(p.LOG1P)
sin, cos, tanh, logistic = _unary(p.SIN), _unary(p.COS), _unary(p.TANH), _unary(p.LOGISTIC)
floor, ceil, rint = _unary(p.FLOOR), _unary(p.CEIL), _unary(p.RINT)
stop_gradient = _unary(p.STOP_GRADIENT)
maximum, minimum, atan2 = _binary(p.MAXIMUM), _binary(p.MINIMUM), _binary(p.ATAN2)


def _checked_division(primitive: p.Primitive, x: Operand, y: Operand) -> Array:
    x, y = promote(x, y)
    if is_integer(y.dtype):
        check(y != 0, y, "integer division needs a divisor other than zero")
    return elementwise(primitive, x, y)


def divide(x: Operand, y: Operand) -> Array:
    """Division that keeps the type: integers round toward zero."""
    return _checked_division(p.DIVIDE, x, y)


def fmod(x: Operand, y: Operand) -> Array:
    """The remainder of `divide`, which has the sign of `x`."""
    return _checked_division(p.REMAINDER, x, y)


def chain(gradient: Array, derivative: Operand) -> Array:
    """`gradient * derivative`, but zero where `gradient` is, even if `derivative` is not finite."""
    known = asarray(derivative).value
    if known is not None and np.isfinite(known).all():
        return gradient * derivative
    return where(gradient == 0, 0, gradient * derivative)


def full(shape: Iterable[int], fill: Operand, dtype: npt.DTypeLike) -> Array:
    return asarray(fill, dtype).broadcast_to(shape)


def zeros(shape: Iterable[int], dtype: npt.DTypeLike) -> Array:
    return full(shape, 0, dtype)


def zeros_like(x: Array) -> Array:
    return zeros(x.shape, x.dtype)


def arange(size: int, dtype: npt.DTypeLike = INT64) -> Array:
    return bind(p.IOTA, size=size, dtype=np.dtype(dtype))


def positions(x: Array, axis: int, dtype: npt.DTypeLike = INT64) -> Array:
    """The index along `axis` of each element, in a shape that broadcasts against `x`."""
    return arange(x.shape[axis], dtype).reshape(x.shape[axis], [1] * (x.ndim - x.axis(axis) - 1))


def argmax(x: Array, axis: int, keepdims: bool = False) -> Array:
    """The first position of the largest element, or of a NaN."""
    return _first_match(x, x.max(axis, keepdims=True), axis, keepdims)


def argmin(x: Array, axis: int, keepdims: bool = False) -> Array:
    return _first_match(x, x.min(axis, keepdims=True), axis, keepdims)


def _first_match(x: Array, extreme: Array, axis: int, keepdims: bool) -> Array:
    size = x.shape[axis]
    if not size:
        raise PopartError(f"axis {axis} of {x.type} is empty, so it has no extreme to find")
    matches = (x == extreme) | (x != x) if is_float(x.dtype) else x == extreme
    places = positions(x, axis, INT32 if size < 2**31 else INT64)
    return where(matches, places, size).min(axis, keepdims).astype(INT64)


def argsort(x: Array, axis: int = -1) -> Array:
    """Stable, rising, and with NaN last."""
    return bind(p.ARGSORT, x, axis=x.axis(axis))


def cumsum(x: Array, axis: int) -> Array:
    return bind(p.SCAN, x, combine=p.ADD, axis=x.axis(axis))


def cumprod(x: Array, axis: int) -> Array:
    return bind(p.SCAN, x, combine=p.MULTIPLY, axis=x.axis(axis))


def concatenate(parts: Sequence[Array], axis: int = 0) -> Array:
    return parts[0] if len(parts) == 1 else bind(p.CONCATENATE, *parts, axis=parts[0].axis(axis))


def stack(parts: Sequence[Array], axis: int = 0) -> Array:
    return concatenate([part.expand_dims(axis) for part in parts], axis)


def split(x: Array, sizes: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Cut into that many equal parts, or into parts of the given *sizes*."""
    extent, before = x.shape[x.axis(axis)], (slice(None),) * x.axis(axis)
    sizes = [extent // sizes] * sizes if isinstance(sizes, int) else sizes
    if sum(sizes) != extent or min(sizes) < 0:
        raise PopartError(f"cannot split axis {axis} of {x.type} into parts of {list(sizes)}")
    return [x[(*before, slice(*span))] for span in pairwise(accumulate(sizes, initial=0))]


def flip(x: Array, axis: int | Iterable[int] | None = None) -> Array:
    axes = x.axes(axis)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


def pad(x: Array, widths: Sequence[tuple[int, int]], fill: float = 0) -> Array:
    """Add `(before, after)` elements to each of the last axes. A negative width removes some."""
    widths = [*[(0, 0)] * (x.ndim - len(widths)), *widths]
    extents = list(zip(x.shape, widths, strict=True))
    shape = tuple(int(size + before + after) for size, (before, after) in extents)
    if min(shape, default=0) < 0:
        raise PopartError(f"pads of {widths} remove more than all of {x.type}")
    x = x[tuple(slice(max(-low, 0), max(size + min(high, 0), 0)) for size, (low, high) in extents)]
    if x.shape == shape:
        return x
    starts = tuple(int(max(before, 0)) for before, _ in widths)
    return bind(p.PAD, x, starts=starts, steps=(1,) * x.ndim, shape=shape, fill=fill)


def windows(x: Array, sizes: Shape, strides: Shape, dilations: Shape) -> Array:
    """Sliding windows over the last axes: `[..., *extents]` to `[..., *counts, *sizes]`."""
    return bind(
        p.WINDOWS, x, sizes=tuple(sizes), strides=tuple(strides), dilations=tuple(dilations)
    )


def overlap_add(x: Array, shape: Shape, strides: Shape, dilations: Shape) -> Array:
    """The transpose of `windows`: adds each window into its place in an array of `shape`."""
    return bind(
        p.OVERLAP_ADD, x, shape=tuple(shape), strides=tuple(strides), dilations=tuple(dilations)
    )


def contract(x: Array, left: str, y: Array, right: str, result: str) -> Array:
    """A two-operand einsum in which each letter is in at least two of the three subscripts."""
    letters = left + right + result
    distinct = all(len(set(each)) == len(each) for each in (left, right, result))
    if not distinct or any(letters.count(letter) < 2 for letter in letters):
        raise PopartError(f"{left},{right}->{result} repeats a letter, or uses one only once")
    order = list(dict.fromkeys(letters))
    labels = [tuple(map(order.index, each)) for each in (left, right, result)]
    return bind(p.CONTRACT, *promote(x, y), left=labels[0], right=labels[1], result=labels[2])


def convolve(x: Array, weight: Array, geometry: p.Convolution) -> Array:
    return bind(p.CONVOLVE, x, weight, geometry=geometry)


def convolve_transposed(y: Array, weight: Array, geometry: p.Convolution) -> Array:
    """The transpose of `convolve`: from the geometry's output to its input."""
    return bind(p.CONVOLVE_INPUT_GRADIENT, y, weight, geometry=geometry)


def checked_indices(indices: Array, size: int) -> Array:
    """Count negative indices from the end, and stop the run on one that is out of range."""
    if not is_integer(indices.dtype):
        raise PopartError(f"indices must be integers, got {indices.type}")
    indices = indices.astype(INT64)
    if indices.value is not None and ((indices.value >= 0) & (indices.value < size)).all():
        return indices
    check((indices >= -size) & (indices < size), indices, f"needs indices in [{-size}, {size})")
    return where(indices < 0, indices + size, indices)


def take(x: Array, indices: Array, axis: int = 0) -> Array:
    axis = x.axis(axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if indices.size == 1 and indices.value is not None and is_integer(indices.dtype):
        taken = x[(*[slice(None)] * axis, indices.value.item())]
    else:
        taken = take_along_axis(
            x, indices.reshape([1] * axis, indices.size, [1] * len(after)), axis
        )
    return taken.reshape(before, indices.shape, after)


def take_along_axis(x: Array, indices: Array, axis: int) -> Array:
    axis = x.axis(axis)
    return bind(p.GATHER, x, checked_indices(indices, x.shape[axis]), axis=axis)


def put_along_axis(
    x: Array, indices: Array, updates: Array, axis: int, combine: p.Primitive | None = None
) -> Array:
    """A copy of `x` with `updates` written, or combined by a primitive such as ADD, in order."""
    axis = x.axis(axis)
    indices = checked_indices(indices, x.shape[axis])
    return bind(p.SCATTER, x, indices, updates, axis=axis, combine=combine)


def loop(
    body: Callable[[list[Array], list[Array]], tuple[Sequence[Array], Sequence[Array]]],
    carried: Sequence[Array],
    sequences: Sequence[Array] = (),
    *,
    length: int | None = None,
    reverse: bool = False,
    guarded: bool = False,
) -> tuple[list[Array], list[Array]]:
    """Repeat `carried, results = body(carried, items)` along the first axis of `sequences`.

    Returns the last carried values, and each result stacked in the order of the sequences.
    A `guarded` loop stops once `carried[0]` is false, and leaves zeros in the rest of each stack.
    """
    lengths = {len(each) for each in sequences} | ({length} if length is not None else set())
    if len(lengths) != 1:
        raise PopartError(f"a loop needs one length, got {sorted(lengths)}")
    count = len(carried)

    def flat_body(*arguments: Array) -> list[Array]:
        following, results = body(list(arguments[:count]), list(arguments[count:]))
        return [*following, *results]

    types = [*(x.type for x in carried), *(TensorType(x.shape[1:], x.dtype) for x in sequences)]
    program = trace_function(flat_body, types)
    outputs = record(
        p.LOOP,
        [*(x.var for x in (*carried, *sequences)), *program.inputs[len(types) :]],
        body=program,
        length=lengths.pop(),
        carries=count,
        sequences=len(sequences),
        reverse=reverse,
        guarded=guarded,
    )
    return list(map(Array, outputs[:count])), list(map(Array, outputs[count:]))


def branch(
    condition: Array, chosen: Callable[[], Sequence[Array]], otherwise: Sequence[Array]
) -> list[Array]:
    """`chosen()` if `condition` holds, and `otherwise` if not, when `chosen` is not run at all."""
    start = [condition.reshape(()), *otherwise]
    last, _ = loop(lambda old, _: ([old[0], *chosen()], []), start, length=1, guarded=True)
    return last[1:]


def host_call(
    function: Callable[..., Any], operands: Sequence[Array], results: Sequence[TensorType]
) -> list[Array]:
    """Call a pure function of NumPy arrays while the program runs. It has no derived gradient."""
    declared = tuple(TensorType(tuple(shape), np.dtype(dtype)) for shape, dtype in results)
    outputs = record(p.HOST_CALL, [x.var for x in operands], function=function, results=declared)
    return list(map(Array, outputs))


def sum_to(x: Array, shape: Shape) -> Array:
    """Undo broadcasting: sum over the axes that `shape` lacks or has with size 1."""
    aligned = (1,) * (x.ndim - len(shape)) + shape
    if len(aligned) == x.ndim:
        x = x.sum([axis for axis, size in enumerate(aligned) if size == 1], keepdims=True)
    if x.shape != aligned and (prod(shape) != 1 or x.size != 1):
        raise PopartError(f"a gradient of {x.type} does not fit a tensor of shape {list(shape)}")
    return x.reshape(shape)
