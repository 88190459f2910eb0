"""Primitives that move elements without computing on them."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from popart.errors import PopartError
from popart.primitives.program import Primitive, require
from popart.tensor_type import DType, NDArray, Shape, TensorType


def _infer_reshape(x: TensorType, *, shape: Shape) -> TensorType:
    fits = prod(shape) == x.size and all(size >= 0 for size in shape)
    require(fits, lambda: f"cannot reshape {list(x.shape)} to {list(shape)}")
    return TensorType(shape, x.dtype)


RESHAPE = Primitive("reshape", _infer_reshape, lambda x, shape: x.reshape(shape))


def _infer_transpose(x: TensorType, *, order: Shape) -> TensorType:
    is_permutation = sorted(order) == list(range(len(x.shape)))
    require(is_permutation, lambda: f"{list(order)} is not an order of the axes of {x}")
    return TensorType(tuple(x.shape[axis] for axis in order), x.dtype)


TRANSPOSE = Primitive("transpose", _infer_transpose, lambda x, order: x.transpose(order))


def _infer_broadcast(x: TensorType, *, shape: Shape) -> TensorType:
    """Stretches axes of size 1; the rank does not change."""
    fits = len(shape) == len(x.shape) and all(
        old in (1, new) and new >= 0 for old, new in zip(x.shape, shape, strict=True)
    )
    require(fits, lambda: f"cannot broadcast {list(x.shape)} to {list(shape)}")
    return TensorType(shape, x.dtype)


BROADCAST = Primitive("broadcast", _infer_broadcast, np.broadcast_to)


def _infer_slice(x: TensorType, *, starts: Shape, steps: Shape, shape: Shape) -> TensorType:
    for extent, start, step, size in zip(x.shape, starts, steps, shape, strict=True):
        inside = size == 0 or (0 <= start < extent and 0 <= start + (size - 1) * step < extent)
        require(
            inside and step != 0, lambda: f"a slice of {list(shape)} from {list(starts)} leaves {x}"
        )
    return TensorType(shape, x.dtype)


def _slice(x: NDArray, *, starts: Shape, steps: Shape, shape: Shape) -> Any:
    onward = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return onward[tuple(map(slice, shape))]


SLICE = Primitive("slice", _infer_slice, _slice)


def _infer_pad(
    x: TensorType, *, starts: Shape, steps: Shape, shape: Shape, fill: float
) -> TensorType:
    """The reverse of a slice: places `x` in an array of `shape` that is otherwise `fill`."""
    require(all(step > 0 for step in steps), lambda: f"pad needs positive steps, got {list(steps)}")
    result = TensorType(shape, x.dtype)
    _infer_slice(result, starts=starts, steps=steps, shape=x.shape)
    return result


def _pad(x: NDArray, *, starts: Shape, steps: Shape, shape: Shape, fill: float) -> Any:
    result = np.full(shape, fill, x.dtype)
    _slice(result, starts=starts, steps=steps, shape=x.shape)[...] = x
    return result


PAD = Primitive("pad", _infer_pad, _pad)


def _infer_concatenate(*parts: TensorType, axis: int) -> TensorType:
    def resized(part: TensorType, size: int) -> TensorType:
        return TensorType((*part.shape[:axis], size, *part.shape[axis + 1 :]), part.dtype)

    for part in parts:
        if len(part.shape) <= axis or resized(part, 0) != resized(parts[0], 0):
            raise PopartError(f"cannot join {parts[0]} and {part} along axis {axis}")
    return resized(parts[0], sum(part.shape[axis] for part in parts))


CONCATENATE = Primitive(
    "concatenate", _infer_concatenate, lambda *parts, axis: np.concatenate(parts, axis)
)


def _iota(*, size: int, dtype: DType) -> Any:
    return np.arange(size).astype(dtype)


IOTA = Primitive("iota", lambda size, dtype: TensorType((size,), dtype), _iota)
