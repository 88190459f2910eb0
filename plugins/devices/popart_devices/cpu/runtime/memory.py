"""Aligned arrays in a chosen memory order."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from popart.plugin import NDArray, PopartError, Shape
from popart_devices.cpu.expressions import Buffer, Storage
from popart_devices.cpu.target import CACHE_LINE

_PAGE, _HUGE_PAGE = 4096, 2 << 20
_SMALLEST_MAPPING = 128 << 10


def padded(size: int) -> int:
    """Whole cache lines, and never whole pages: equal offsets in pages collide in the L1 cache."""
    size = -(-size // CACHE_LINE) * CACHE_LINE
    return size if size % _PAGE else size + 5 * CACHE_LINE


def zeroed(size: int) -> NDArray:
    """Bytes that start on a cache line. Large blocks take memory only as they are written."""
    if size < _SMALLEST_MAPPING:
        block = np.zeros(size + CACHE_LINE, np.uint8)
        return block[-block.ctypes.data % CACHE_LINE :][:size]
    try:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise PopartError(f"needs a block of {size:,} bytes, which the system refused") from None
    if size >= _HUGE_PAGE:
        with suppress(AttributeError, OSError):  # Only Linux has them, and only if they are on.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def places_for(arrays: Sequence[tuple[NDArray, Shape]]) -> list[NDArray]:
    """In one block, zeros like each array, with dimensions in memory in the order beside it."""
    if any(data.dtype.hasobject for data, _ in arrays):
        raise PopartError("the cpu device holds only numbers, not strings")
    *starts, size = accumulate((padded(data.nbytes) for data, _ in arrays), initial=0)
    block, places = zeroed(size), []
    for start, (data, order) in zip(starts, arrays, strict=True):
        flat = block[start : start + data.nbytes].view(data.dtype)
        stored = flat.reshape([data.shape[dimension] for dimension in order])
        places.append(stored.transpose([order.index(each) for each in range(data.ndim)]))
    return places


def laid_out(data: NDArray, order: Shape | None = None) -> NDArray:
    """A copy of `data` whose dimensions lie in memory in `order`, outermost first."""
    [copy] = places_for([(data, tuple(range(data.ndim)) if order is None else order)])
    copy[...] = data
    return copy


class Constants:
    """Lays each constant out once, for all the programs that are in use."""

    def __init__(self) -> None:
        self._buffers: WeakValueDictionary[object, Buffer] = WeakValueDictionary()
        # Holding its source keeps another array from turning up at a buffer's key.
        self._sources: WeakKeyDictionary[Buffer, NDArray] = WeakKeyDictionary()

    def buffer(self, data: NDArray, order: Shape) -> Buffer:
        key = data.ctypes.data, data.shape, data.strides, data.dtype, order
        found = self._buffers.get(key)
        if found is None:
            found = Buffer(data.dtype, data.size, Storage.CONSTANT, laid_out(data, order))
            self._buffers[key], self._sources[found] = found, data
        return found
