"""Ops that make a tensor from shapes and numbers."""

import math
from collections.abc import Sequence

from popart.array import Array, arange, asarray, full, positions, where
from popart.plugin import FLOAT32, INT64, NDArray, PopartError, is_float, op
from popart_ops.common import at_least, element_type, on_axis, ranked, shaped, single


@op("Shape")
def shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return asarray(x.shape[start:end], INT64)


@op("Size")
def size(x: Array) -> Array:
    return asarray(x.size, INT64)


@op("ConstantOfShape")
def constant_of_shape(*, input: Sequence[int], value: NDArray | None = None) -> Array:
    fill = asarray(0, FLOAT32) if value is None else single("value", asarray(value))
    return full(input, fill, fill.dtype)


# Half-precision arithmetic is always done in float32, which is what `stash_type` can ask for.
@op("Range")
def progression(*, start: NDArray, limit: NDArray, delta: NDArray, stash_type: int = 1) -> Array:
    first, step = single("start", asarray(start)), single("delta", asarray(delta))
    single("limit", asarray(limit))
    span, stride = limit.item() - start.item(), delta.item()
    if not (stride and math.isfinite(span / stride)):
        raise PopartError(f"needs a finite range, got {start} to {limit} in steps of {delta}")
    count = math.ceil(span / stride) if is_float(start.dtype) else -(-span // stride)
    return first + arange(max(count, 0), start.dtype) * step


@op("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    diagonal = positions(ranked("an input", x, 2), 1) - positions(x, 0) == k
    return diagonal.astype(x.dtype if dtype is None else element_type(dtype))


def _one_hot(indices: Array, values: Array, depth: int, axis: int, wraps: bool) -> Array:
    depth = at_least("depth", int(depth), 1)
    places = indices.astype(INT64).expand_dims(axis)
    places = where(places < 0, places + depth, places) if wraps else places
    off, on = shaped("values", values, 2)
    return where(places == on_axis(arange(depth), places.axis(axis), places.ndim), on, off)


@op("OneHot", since=11, settings=("indices", "values"))
def one_hot(indices: Array, values: Array, *, depth: int, axis: int = -1) -> Array:
    return _one_hot(indices, values, depth, axis, wraps=True)


@op("OneHot", settings=("indices", "values"))
def one_hot_from_zero(indices: Array, values: Array, *, depth: int, axis: int = -1) -> Array:
    """Until opset 11, a negative index is out of range."""
    return _one_hot(indices, values, depth, axis, wraps=False)
