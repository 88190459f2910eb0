"""Reads and writes at positions that the data gives.

Indices have the data's rank. Along every axis but `axis` they match the data or have size 1.
They are clamped into range: the traced functions add the check that makes a bad one an error.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from popart.primitives.program import Primitive, require
from popart.tensor_type import INT64, NDArray, TensorType


def _infer_gather(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    fits = len(indices.shape) == len(x.shape) and all(
        position == axis or size in (1, x.shape[position])
        for position, size in enumerate(indices.shape)
    )
    require(
        fits and indices.dtype == INT64, lambda: f"cannot index axis {axis} of {x} with {indices}"
    )
    result = TensorType((*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :]), x.dtype)
    require(x.shape[axis] or not result.size, lambda: f"cannot index the empty axis {axis} of {x}")
    return result


def _positions(x: NDArray, indices: NDArray, axis: int) -> tuple[NDArray, ...]:
    grid: list[NDArray] = list(np.indices(x.shape, sparse=True))
    grid[axis] = indices.clip(0, x.shape[axis] - 1)
    return tuple(grid)


GATHER = Primitive("gather", _infer_gather, lambda x, at, axis: x[_positions(x, at, axis)])


def _infer_scatter(
    x: TensorType, indices: TensorType, updates: TensorType, *, axis: int, combine: Primitive | None
) -> TensorType:
    """Combines `updates` into a copy of `x` in index order. With no `combine`, the last wins."""
    needed = _infer_gather(x, indices, axis=axis)
    require(updates == needed, lambda: f"scatter needs updates of {needed}, got {updates}")
    return x


def _scatter(
    x: NDArray, indices: NDArray, updates: NDArray, *, axis: int, combine: Primitive | None
) -> Any:
    result = x.copy()
    if combine is None:
        result[_positions(x, indices, axis)] = updates
    else:
        function: Any = combine.evaluate
        function.at(result, _positions(x, indices, axis), updates)
    return result


SCATTER = Primitive("scatter", _infer_scatter, _scatter)
