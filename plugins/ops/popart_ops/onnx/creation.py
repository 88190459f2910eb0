"""Ops that make a tensor from shapes and numbers."""

import math
from collections.abc import Sequence

from popart.array import Array, arange, asarray, full
from popart.plugin import FLOAT32, INT64, NDArray, PopartError, is_float, op
from popart_ops.common import computable, single


@op("Shape")
def shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return asarray(x.shape[start:end], INT64)


@op("Size")
def size(x: Array) -> Array:
    return asarray(x.size, INT64)


@op("ConstantOfShape")
def constant_of_shape(*, input: Sequence[int], value: NDArray | None = None) -> Array:
    fill = asarray(0, FLOAT32) if value is None else single("value", asarray(value))
    return full(input, fill, computable(fill.dtype))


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
