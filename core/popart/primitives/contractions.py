"""Reductions, and sums of products: the general contraction and convolution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from popart.errors import PopartError
from popart.primitives.elementwise import ADD, MAXIMUM, MINIMUM, MULTIPLY
from popart.primitives.program import Primitive, require
from popart.primitives.windows import OVERLAP_ADD, WINDOWS, window_counts
from popart.tensor_type import BOOL, DType, NDArray, Shape, TensorType, extremes


def identity_of(combine: Primitive, dtype: DType) -> float:
    """The result of reducing nothing."""
    lowest, highest = extremes(dtype)
    return {ADD: 0, MULTIPLY: 1, MAXIMUM: lowest, MINIMUM: highest}[combine]


def _infer_reduce(x: TensorType, *, combine: Primitive, axes: Shape) -> TensorType:
    """`combine` is ADD, MULTIPLY, MAXIMUM or MINIMUM. The reduced axes stay, with size 1."""
    combine.infer(x, x)
    return TensorType(tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)), x.dtype)


def _reduce(x: NDArray, *, combine: Primitive, axes: Shape) -> Any:
    function: Any = combine.evaluate
    # NumPy sums pairwise only along the last axis; elsewhere float32 would drift.
    dtype = np.float64 if combine is ADD and x.dtype.kind == "f" else x.dtype
    return function.reduce(x, axes, dtype, keepdims=True, initial=identity_of(combine, x.dtype))


REDUCE = Primitive("reduce", _infer_reduce, _reduce)


def _infer_contract(
    x: TensorType, y: TensorType, *, left: Shape, right: Shape, result: Shape
) -> TensorType:
    """An einsum with a number for each axis. Each number is in at least two of the three lists."""
    require(
        x.dtype == y.dtype != BOOL, lambda: f"a product needs one numeric type, got {x} and {y}"
    )
    sizes = dict(zip(left, x.shape, strict=True))
    for label, size in zip(right, y.shape, strict=True):
        if sizes.setdefault(label, size) != size:
            paired = f"paired axes have sizes {sizes[label]} and {size}"
            raise PopartError(f"cannot multiply {x} by {y}: {paired}")
    return TensorType(tuple(sizes[label] for label in result), x.dtype)


def _contract(x: NDArray, y: NDArray, *, left: Shape, right: Shape, result: Shape) -> Any:
    return np.einsum(x, left, y, right, result, optimize=True)


CONTRACT = Primitive("contract", _infer_contract, _contract)


@dataclass(frozen=True)
class Convolution:
    """The geometry that a convolution and its two gradients share.

    `input` is `[batch, channels, *extents]`, and `weight` is
    `[filters, channels / groups, *kernel]`.
    """

    input: Shape
    weight: Shape
    strides: Shape
    dilations: Shape
    pads: tuple[tuple[int, int], ...]
    groups: int

    def __post_init__(self) -> None:
        require(
            len(self.input) == len(self.weight) == len(self.pads) + 2 > 2
            and self.groups > 0
            and self.input[1] == self.weight[1] * self.groups
            and self.weight[0] % self.groups == 0,
            lambda: (
                f"cannot convolve an input of {list(self.input)} with a weight of "
                f"{list(self.weight)} in {self.groups} group(s), "
                f"with pads for {len(self.pads)} axes"
            ),
        )
        require(
            min(map(min, self.pads)) >= 0, lambda: f"pads must not be negative, got {self.pads}"
        )

    @property
    def kernel(self) -> Shape:
        return self.weight[2:]

    @property
    def padded(self) -> Shape:
        return tuple(size + sum(pad) for size, pad in zip(self.input[2:], self.pads, strict=True))

    @property
    def output(self) -> Shape:
        counts = window_counts(self.padded, self.kernel, self.strides, self.dilations)
        return (self.input[0], self.weight[0], *counts)

    @property
    def labels(self) -> tuple[Shape, Shape, Shape]:
        """Einsum labels of the input's windows, the weight and the output, split into groups."""
        batch, group, channel, filter_ = range(4)
        places = range(4, 4 + len(self.kernel))
        taps = range(places.stop, places.stop + len(self.kernel))
        return (
            (batch, group, channel, *places, *taps),
            (group, filter_, channel, *taps),
            (batch, group, filter_, *places),
        )

    def grouped(self, shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], self.groups, shape[axis] // self.groups, *shape[axis + 1 :])


def _convolution_type(first: str, second: str, result: str) -> Any:
    def infer(x: TensorType, y: TensorType, *, geometry: Convolution) -> TensorType:
        needed = [TensorType(getattr(geometry, role), x.dtype) for role in (first, second)]
        require([x, y] == needed, lambda: f"needs {needed[0]} and {needed[1]}, got {x} and {y}")
        return TensorType(getattr(geometry, result), x.dtype)

    return infer


def _input_windows(x: NDArray, geometry: Convolution) -> Any:
    padded = np.pad(x.reshape(geometry.grouped(x.shape, 1)), [(0, 0)] * 3 + list(geometry.pads))
    return WINDOWS.evaluate(
        padded, sizes=geometry.kernel, strides=geometry.strides, dilations=geometry.dilations
    )


def _convolve(x: NDArray, weight: NDArray, *, geometry: Convolution) -> Any:
    windows, weights, outputs = geometry.labels
    weight = weight.reshape(geometry.grouped(weight.shape, 0))
    y = _contract(_input_windows(x, geometry), weight, left=windows, right=weights, result=outputs)
    return y.reshape(geometry.output)


def _input_gradient(dy: NDArray, weight: NDArray, *, geometry: Convolution) -> Any:
    windows, weights, outputs = geometry.labels
    dy = dy.reshape(geometry.grouped(dy.shape, 1))
    weight = weight.reshape(geometry.grouped(weight.shape, 0))
    padded = OVERLAP_ADD.evaluate(
        _contract(dy, weight, left=outputs, right=weights, result=windows),
        shape=geometry.grouped((*geometry.input[:2], *geometry.padded), 1),
        strides=geometry.strides,
        dilations=geometry.dilations,
    )
    extents = zip(geometry.pads, geometry.input[2:], strict=True)
    inside = [slice(before, before + size) for (before, _), size in extents]
    return padded[(..., *inside)].reshape(geometry.input)


def _weight_gradient(x: NDArray, dy: NDArray, *, geometry: Convolution) -> Any:
    windows, weights, outputs = geometry.labels
    dy = dy.reshape(geometry.grouped(dy.shape, 1))
    dw = _contract(_input_windows(x, geometry), dy, left=windows, right=outputs, result=weights)
    return dw.reshape(geometry.weight)


CONVOLVE = Primitive("convolve", _convolution_type("input", "weight", "output"), _convolve)
CONVOLVE_INPUT_GRADIENT = Primitive(
    "convolve_input_gradient", _convolution_type("output", "weight", "input"), _input_gradient
)
CONVOLVE_WEIGHT_GRADIENT = Primitive(
    "convolve_weight_gradient", _convolution_type("input", "output", "weight"), _weight_gradient
)
