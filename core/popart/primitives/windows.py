"""Sliding windows over the last axes of a tensor, and their transpose."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from popart.primitives.program import Primitive, require
from popart.tensor_type import NDArray, Shape, TensorType


def window_spans(sizes: Shape, dilations: Shape) -> Shape:
    return tuple((size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True))


def window_counts(extents: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> Shape:
    """How many whole windows fit along each axis."""
    require(
        len(extents) == len(sizes) == len(strides) == len(dilations)
        and all(number > 0 for number in (*sizes, *strides, *dilations)),
        lambda: (
            f"a window over {len(extents)} axes needs a positive size, stride and dilation "
            f"for each, got {list(sizes)}, {list(strides)} and {list(dilations)}"
        ),
    )
    spans = window_spans(sizes, dilations)
    fits = all(span <= extent for span, extent in zip(spans, extents, strict=True))
    require(fits, lambda: f"a window that spans {list(spans)} does not fit in {list(extents)}")
    return tuple(
        (extent - span) // stride + 1
        for extent, span, stride in zip(extents, spans, strides, strict=True)
    )


def _infer_windows(x: TensorType, *, sizes: Shape, strides: Shape, dilations: Shape) -> TensorType:
    """`[..., *extents]` becomes `[..., *window counts, *sizes]`."""
    leading = len(x.shape) - len(sizes)
    counts = window_counts(x.shape[max(leading, 0) :], sizes, strides, dilations)
    return TensorType((*x.shape[:leading], *counts, *sizes), x.dtype)


def _windows(x: NDArray, *, sizes: Shape, strides: Shape, dilations: Shape) -> Any:
    axes: Any = tuple(range(-len(sizes), 0))
    dense: Any = sliding_window_view(x, window_spans(sizes, dilations), axes, writeable=True)
    return dense[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]


WINDOWS = Primitive("windows", _infer_windows, _windows)


def _infer_overlap_add(
    windows: TensorType, *, shape: Shape, strides: Shape, dilations: Shape
) -> TensorType:
    """Adds each window back where `windows` would have taken it from an array of `shape`."""
    result = TensorType(shape, windows.dtype)
    sizes = windows.shape[len(shape) :]
    expected = _infer_windows(result, sizes=sizes, strides=strides, dilations=dilations)
    require(windows == expected, lambda: f"the windows of {result} are {expected}, got {windows}")
    return result


def _overlap_add(windows: NDArray, *, shape: Shape, strides: Shape, dilations: Shape) -> Any:
    result = np.zeros(shape, windows.dtype)
    sizes = windows.shape[len(shape) :]
    places = _windows(result, sizes=sizes, strides=strides, dilations=dilations)
    for tap in np.ndindex(sizes):
        places[(..., *tap)] += windows[(..., *tap)]
    return result


OVERLAP_ADD = Primitive("overlap_add", _infer_overlap_add, _overlap_add)
