"""Spells convolution and its gradients as contractions of windows, channels last."""

from __future__ import annotations

import operator
from functools import reduce
from itertools import chain, product
from math import gcd
from typing import NamedTuple

from popart import primitives as p
from popart.array import Array, bind, pad, windows, zeros
from popart.plugin import Shape


class _Labels(NamedTuple):
    """The geometry's einsum labels, and the orders that suit the weight and the images."""

    windows: Shape
    weight: Shape
    output: Shape

    @property
    def taps_first(self) -> Shape:
        group, filter_, channel, *taps = self.weight
        return (*taps, channel, group, filter_)

    def channels_last(self, labels: Shape) -> Shape:
        return (labels[0], *self.output[3:], *labels[1:3])


def _reorder(x: Array, labels: Shape, wanted: Shape) -> Array:
    return x.transpose(map(labels.index, wanted))


def _input_windows(x: Array, geometry: p.Convolution) -> Array:
    padded = pad(x, geometry.pads)
    grouped = padded.reshape(geometry.grouped(padded.shape, 1))
    return windows(grouped, geometry.kernel, geometry.strides, geometry.dilations)


def _taps_first(weight: Array, geometry: p.Convolution) -> Array:
    labels = _Labels(*geometry.labels)
    grouped = weight.reshape(geometry.grouped(weight.shape, 0))
    return _reorder(grouped, labels.weight, labels.taps_first)


def convolve(x: Array, weight: Array, *, geometry: p.Convolution) -> Array:
    labels = _Labels(*geometry.labels)
    result = labels.channels_last(labels.output)
    operands = _input_windows(x, geometry), _taps_first(weight, geometry)
    y = bind(p.CONTRACT, *operands, left=labels.windows, right=labels.taps_first, result=result)
    return _reorder(y, result, labels.output).reshape(geometry.output)


def weight_gradient(x: Array, dy: Array, *, geometry: p.Convolution) -> Array:
    labels = _Labels(*geometry.labels)
    operands = _input_windows(x, geometry), dy.reshape(geometry.grouped(dy.shape, 1))
    dw = bind(
        p.CONTRACT, *operands, left=labels.windows, right=labels.output, result=labels.taps_first
    )
    return _reorder(dw, labels.taps_first, labels.weight).reshape(geometry.weight)


class _Phase(NamedTuple):
    """Along one axis, the input positions that are equal modulo the stride.

    They all meet the same `taps` of the kernel, so their gradient is a convolution of stride 1.
    """

    positions: range
    taps: range
    first: int
    """The output position that the first position meets through the first tap."""
    dilation: int

    @property
    def stop(self) -> int:
        return self.first + len(self.positions) + (len(self.taps) - 1) * self.dilation


def _phases(extent: int, kernel: int, stride: int, dilation: int, before: int) -> list[_Phase]:
    common, phases = gcd(stride, dilation), []
    for start in range(min(stride, extent)):
        if met := [tap for tap in range(kernel) if (start + before - tap * dilation) % stride == 0]:
            taps = range(met[-1], -1, -(stride // common))
            first = (start + before - met[-1] * dilation) // stride
            phases.append(_Phase(range(start, extent, stride), taps, first, dilation // common))
    return phases


def input_gradient(dy: Array, weight: Array, *, geometry: p.Convolution) -> Array:
    labels = _Labels(*geometry.labels)
    if geometry.kernel == geometry.strides and set(geometry.dilations) == {1}:
        return _patch_gradient(dy, weight, geometry)
    befores = [before for before, _ in geometry.pads]
    spatial = geometry.input[2:], geometry.kernel, geometry.strides, geometry.dilations, befores
    axes = list(map(_phases, *spatial))
    if not all(axes):
        return zeros(geometry.input, dy.dtype)
    margins = [
        (max(0, *(-each.first for each in phases)), max(0, *(each.stop - size for each in phases)))
        for phases, size in zip(axes, dy.shape[2:], strict=True)
    ]
    padded = pad(dy, margins)
    padded = padded.reshape(geometry.grouped(padded.shape, 1))
    weight = _taps_first(weight, geometry)
    image = labels.windows[: len(labels.output)]
    left, result = (*labels.output, *labels.weight[3:]), labels.channels_last(image)
    pieces = []
    for phases in product(*axes):
        spans = [
            slice(x.first + low, x.stop + low) for x, (low, _) in zip(phases, margins, strict=True)
        ]
        sizes, dilations = tuple(len(x.taps) for x in phases), tuple(x.dilation for x in phases)
        seen = windows(padded[(..., *spans)], sizes, (1,) * len(phases), dilations)
        taps = weight[tuple(slice(x.taps.start, None, x.taps.step) for x in phases)]
        piece = bind(p.CONTRACT, seen, taps, left=left, right=labels.taps_first, result=result)
        piece = _reorder(piece, result, image)
        piece = piece.reshape(geometry.input[:2], piece.shape[3:])
        starts = tuple(x.positions.start for x in phases)
        pieces.append(spread(piece, starts, geometry.strides, geometry.input))
    return reduce(operator.add, pieces)


def _patch_gradient(dy: Array, weight: Array, geometry: p.Convolution) -> Array:
    """Windows that tile the input need one contraction, however large the stride is."""
    labels, rank = _Labels(*geometry.labels), len(geometry.kernel)
    places, taps = labels.windows[3 : 3 + rank], labels.windows[3 + rank :]
    image = (*labels.windows[:3], *chain.from_iterable(zip(places, taps, strict=True)))
    result = (image[0], *image[3:], *image[1:3])
    operands = dy.reshape(geometry.grouped(dy.shape, 1)), _taps_first(weight, geometry)
    dx = bind(p.CONTRACT, *operands, left=labels.output, right=labels.taps_first, result=result)
    covered = tuple(map(operator.mul, dy.shape[2:], geometry.kernel))
    dx = _reorder(dx, result, image).reshape(geometry.input[:2], covered)
    extents = zip(geometry.pads, geometry.input[2:], covered, strict=True)
    return pad(dx, [(-before, before + size - have) for (before, _), size, have in extents])


def spread(x: Array, starts: Shape, steps: Shape, shape: Shape) -> Array:
    """Spread the last axes of `x` out in an array of zeros."""
    if x.shape == shape:
        return x
    leading = x.ndim - len(starts)
    starts, steps = (0,) * leading + starts, (1,) * leading + steps
    return bind(p.PAD, x, starts=starts, steps=steps, shape=shape, fill=0)
