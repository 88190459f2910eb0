"""Aligned arrays in a chosen memory order."""

from __future__ import annotations

from math import prod

import numpy as np

from popart.plugin import DType, NDArray, PopartError, Shape
from popart_devices.cpu.target import CACHE_LINE

_HUGE_PAGE = 2 << 20


def aligned(shape: Shape, dtype: DType) -> NDArray:
    size = prod(shape) * dtype.itemsize
    # NumPy asks for huge pages for a large block, and gets them for the aligned part of it.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else CACHE_LINE
    try:
        block = np.empty(size + alignment, np.uint8)
    except (MemoryError, ValueError):
        raise PopartError(f"needs a block of {size:,} bytes, which the system refused") from None
    start = -block.ctypes.data % alignment
    return block[start : start + size].view(dtype).reshape(shape)


def laid_out(data: NDArray, order: Shape) -> NDArray:
    """A copy of `data` whose dimensions lie in memory in `order`, outermost first."""
    if data.dtype.hasobject:
        raise PopartError("the cpu device holds only numbers, not strings")
    copy = aligned(tuple(data.shape[dimension] for dimension in order), data.dtype)
    copy = copy.transpose([order.index(dimension) for dimension in range(data.ndim)])
    copy[...] = data
    return copy
