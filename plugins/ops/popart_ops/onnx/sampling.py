"""Reading images between their pixels, at places that are known only at run time."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from popart.array import Array, asarray, bind, contract, floor, fmod, minimum, rint, where
from popart.plugin import INT64, NDArray, PopartError, is_float, op
from popart.primitives import GATHER
from popart_ops.common import clamp, one_of, shaped, widened

T = TypeVar("T", Array, NDArray)


class Tap(NamedTuple):
    """Along one axis, a pixel for each sample. Its `place` is a whole number held in a float."""

    place: Array
    weight: Array | float
    inside: Array | bool = True


def linear_taps(places: Array) -> list[Tap]:
    below = floor(places)
    return [Tap(below, 1 - (places - below)), Tap(below + 1, places - below)]


def cubic_weights(near: T, far: T, a: float) -> tuple[T, T]:
    """Keys's cubic kernel, at distances of up to 1 and of between 1 and 2."""
    return ((a + 2) * near - (a + 3)) * near * near + 1, a * (far - 1) * (far - 2) * (far - 2)


def _cubic_taps(places: Array) -> list[Tap]:
    below = floor(places)
    past = places - below
    second, first = cubic_weights(past, 1 + past, -0.75)
    third, fourth = cubic_weights(1 - past, 2 - past, -0.75)
    return [Tap(below + i, weight) for i, weight in enumerate((first, second, third, fourth), -1)]


def zero_outside(taps: Sequence[Tap], size: int) -> list[Tap]:
    return [tap._replace(inside=(tap.place >= 0) & (tap.place < size)) for tap in taps]


def weighted_pixels(
    images: Array, neighbours: Sequence[Sequence[Tap]], chosen: Array | None = None
) -> list[Array]:
    """The terms of each sample: one for every way to take a tap on each axis.

    `images` is `[batch, channels, *extents]`, taps broadcast to `[batch, *samples]`, and a term is
    `[batch, *samples, channels]`. With `chosen`, the first axis of the taps goes over its images.
    """
    batch, channels, *extents = images.shape
    shape = (batch, prod(extents)) if chosen is None else (1, batch * prod(extents))
    # With the channels last, each sample reads a row, and its gradient adds to one.
    pixels = images.moveaxis(1, -1).reshape(shape, channels)
    terms = []
    for taps in product(*neighbours):
        flat = asarray(0, INT64) if chosen is None else chosen
        for tap, extent in zip(taps, extents, strict=True):
            flat = flat * extent + clamp(tap.place, 0, extent - 1).astype(np.int32)
        rows = flat.reshape(len(pixels), flat.size // max(len(pixels), 1), 1).astype(INT64)
        values = bind(GATHER, pixels, rows, axis=1).reshape(flat.shape, channels)
        weight = asarray(prod((tap.weight for tap in taps), start=asarray(1, images.dtype)))
        inside = asarray(reduce(operator.and_, (tap.inside for tap in taps)))
        term = values * weight[..., None] if weight.ndim else values
        terms.append(where(inside[..., None], term, 0) if inside.ndim else term)
    return terms


def interpolate(images: Array, neighbours: Sequence[Sequence[Tap]]) -> Array:
    """From `[batch, channels, *extents]` to `[batch, channels, *samples]`."""
    total: Array = reduce(operator.add, weighted_pixels(images, neighbours))
    return total.moveaxis(-1, 1)


def _reflected(places: Array, size: int, align_corners: bool) -> Array:
    margin = 0 if align_corners else 0.5
    period = 2 * (size - 1 + 2 * margin)
    phase = fmod(abs(places + margin), period or 1)
    return minimum(phase, period - phase) - margin


_MODES = {"linear", "bilinear", "nearest", "cubic", "bicubic"}


def _grid_taps(grid: Array, size: int, mode: str, padding: str, align_corners: bool) -> list[Tap]:
    places = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if mode == "nearest":
        if padding == "reflection":
            places = _reflected(places, size, align_corners)
        taps = [Tap(rint(places), 1)]
    else:
        if padding == "border":
            # Far enough out to change no result, and it gives an infinity a weight.
            places = clamp(places, -2, size + 1)
        taps = _cubic_taps(places) if mode.endswith("cubic") else linear_taps(places)
        if padding == "reflection":
            taps = [tap._replace(place=_reflected(tap.place, size, align_corners)) for tap in taps]
    return zero_outside(taps, size) if padding == "zeros" else taps


@op("GridSample", since=20)
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: bool = False,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    one_of("mode", mode, sorted(_MODES))
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if x.ndim < 3 or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), x.ndim - 2):
        raise PopartError(
            f"needs a grid of [batch, ..., a coordinate for each axis of the images] "
            f"for {x.type}, got {grid.type}"
        )
    # A grid lists the last axis first.
    coordinates = zip(widened(grid).moveaxis(-1, 0)[::-1], x.shape[2:], strict=True)
    neighbours = [_grid_taps(*each, mode, padding_mode, align_corners) for each in coordinates]
    blends = mode != "nearest" and not is_float(x.dtype)
    return interpolate(widened(x) if blends else x, neighbours).astype(x.dtype)


@op("GridSample")
def planar_grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: bool = False,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
) -> Array:
    """Until opset 20, the modes are named for two axes."""
    return grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@op("AffineGrid")
def affine_grid(theta: Array, *, size: Sequence[int], align_corners: bool = False) -> Array:
    if len(size) not in (4, 5) or min(size) < 0:
        raise PopartError(f"needs the size of a batch of 2-D or 3-D images, got {list(size)}")
    extents = size[2:]
    matrices = widened(shaped("theta", theta, size[0], len(extents), len(extents) + 1))
    grid = matrices[:, :, -1].expand_dims(range(1, len(extents) + 1))
    for axis, extent in enumerate(extents):
        edge = 1 if align_corners else 1 - 1 / max(extent, 1)
        steps = asarray(np.linspace(-edge, edge, extent), matrices.dtype)
        moves = contract(matrices[:, :, len(extents) - 1 - axis], "bc", steps, "p", "bpc")
        grid = grid + moves.expand_dims(i + 1 for i in range(len(extents)) if i != axis)
    return grid.astype(theta.dtype)
