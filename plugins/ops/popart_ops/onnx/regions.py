"""Pooling over regions of interest, whose sizes decide at run time how many samples a bin has."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from popart.array import (
    Array,
    arange,
    asarray,
    ceil,
    check,
    floor,
    full,
    loop,
    maximum,
    minimum,
    pull_back,
    sign,
    trace_function,
    where,
    zeros,
    zeros_like,
)
from popart.plugin import INT32, INT64, PopartError, Shape, op
from popart_ops.common import at_least, clamp, inner_op, on_axis, one_of, ranked, shaped, widened
from popart_ops.onnx.sampling import Tap, linear_taps, weighted_pixels

_UNBOUNDED = 2**31 - 1


@dataclass(frozen=True, eq=False)
class _Pooling:
    """`sample(images, boxes, chosen, row, column)` gives one sample of every bin, in `shape`."""

    sample: Callable[[Array, Array, Array, Array, Array], Array]
    shape: Shape
    takes_maximum: bool


def _over_samples(
    step: Callable[[list[Array], Array, Array, Array], list[Array]],
    start: list[Array],
    counts: Array,
) -> list[Array]:
    """Repeat `step(carried, number, row, column)` over a grid of `counts` rows and columns."""

    def body(carried: list[Array], _: list[Array]) -> tuple[list[Array], list[Array]]:
        number, row, column, *rest = carried[1:]
        wraps = column + 1 >= counts[1]
        following = where(wraps, row + 1, row), where(wraps, 0, column + 1)
        return [
            following[0] < counts[0],
            number + 1,
            *following,
            *step(rest, number, row, column),
        ], []

    origin = zeros((), counts.dtype)
    first = [(counts > 0).all(), asarray(0, INT32), origin, origin, *start]
    return loop(body, first, length=_UNBOUNDED, guarded=True)[0][4:]


def _combined(operands: Sequence[Array], counts: Array, pooling: _Pooling) -> list[Array]:
    """Each bin's sum; or its maximum, and the number of the first sample that has it."""
    images, boxes, chosen = operands

    def step(carried: list[Array], number: Array, row: Array, column: Array) -> list[Array]:
        sample = pooling.sample(images, boxes, chosen, row, column)
        if not pooling.takes_maximum:
            return [carried[0] + sample]
        return [maximum(carried[0], sample), where(sample > carried[0], number, carried[1])]

    start = [zeros(pooling.shape, images.dtype)]
    if pooling.takes_maximum:
        start = [full(pooling.shape, -math.inf, images.dtype), full(pooling.shape, -1, INT32)]
    return _over_samples(step, start, counts)


@inner_op("PoolRegions")
def _pool(images: Array, boxes: Array, chosen: Array, counts: Array, *, pooling: _Pooling) -> Array:
    return _combined([images, boxes, chosen], counts, pooling)[0]


@_pool.gradient
def _pool_grad(
    dy: Array, images: Array, boxes: Array, chosen: Array, counts: Array, *, pooling: _Pooling
) -> list[Array]:
    """Samples do not depend on each other, so no history of the loop need be kept."""
    winners = _combined([images, boxes, chosen], counts, pooling)[-1]

    def step(totals: list[Array], number: Array, row: Array, column: Array) -> list[Array]:
        arguments = [images, boxes, chosen, row, column]
        program = trace_function(lambda *xs: [pooling.sample(*xs)], [x.type for x in arguments])
        share = where(winners == number, dy, 0) if pooling.takes_maximum else dy
        found = pull_back(program, arguments, [share], [True, True, False, False, False])
        return [old if new is None else old + new for old, new in zip(totals, found, strict=False)]

    return _over_samples(step, [zeros_like(images), zeros_like(boxes)], counts)


def _spans(boxes: Array) -> list[tuple[Array, Array]]:
    """Where each box starts and ends, down and then across, as `[boxes, 1, 1]`."""
    left, top, right, bottom = boxes.T[..., None, None]
    return [(top, bottom), (left, right)]


def _chosen_images(indices: Array, batch: int) -> Array:
    indices = indices.astype(INT64)
    check((indices >= 0) & (indices < batch), indices, f"needs batch indices in [0, {batch})")
    return on_axis(indices, 0, 3)


def _most(counts: Sequence[Array]) -> Array:
    return where(arange(2) == 0, counts[0].max(), counts[1].max())


def _zero_if_empty(maxima: Array) -> Array:
    return where(maxima == -math.inf, 0, maxima)


@op("RoiAlign", since=16, settings=("rois",))
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    transformations = "half_pixel", "output_half_pixel"
    centred = (
        one_of("coordinate_transformation_mode", coordinate_transformation_mode, transformations)
        == "half_pixel"
    )
    takes_maximum = one_of("mode", mode, ("avg", "max")) == "max"
    batch, channels, *extents = ranked("images", x, 4).shape
    bins = at_least("output_height", output_height, 1), at_least("output_width", output_width, 1)
    chosen = _chosen_images(ranked("batch_indices", batch_indices, 1), batch)
    boxes = widened(shaped("rois", rois, len(chosen), 4)) * spatial_scale - 0.5 * centred

    def layout(boxes: Array, axis: int) -> tuple[Array, Array, Array]:
        """Along an axis: where the bins start, their size, and the samples in each."""
        start, end = _spans(boxes)[axis]
        size = (end - start if centred else maximum(end - start, 1)) / bins[axis]
        count = full(size.shape, sampling_ratio, size.dtype) if sampling_ratio > 0 else ceil(size)
        return start + on_axis(arange(bins[axis], size.dtype), axis + 1, 3) * size, size, count

    def sample(images: Array, boxes: Array, chosen: Array, *numbers: Array) -> Array:
        neighbours, taken = [], asarray(True)
        for axis, (number, extent) in enumerate(zip(numbers, extents, strict=True)):
            starts, size, count = layout(boxes, axis)
            places = starts + (number + 0.5) * size / maximum(count, 1)
            inside, taken = (places >= -1) & (places <= extent), taken & (number < count)
            taps = linear_taps(clamp(places, 0, extent - 1))
            neighbours.append([tap._replace(inside=inside) for tap in taps])
        # ONNX takes the largest of the four weighted pixels, not the value between them.
        terms = weighted_pixels(images, neighbours, chosen)
        value = reduce(maximum if takes_maximum else operator.add, terms)
        return where(taken[..., None], value, -math.inf if takes_maximum else 0)

    counts = [layout(boxes, axis)[2] for axis in range(2)]
    # A wild box must not keep the loop going for ever.
    limit = max(4 * max(extents), 1024, sampling_ratio)
    for count in counts:
        check(count <= limit, count, f"needs regions whose bins span at most {limit} pixels")
    pooling = _Pooling(sample, (len(boxes), *bins, channels), takes_maximum)
    y = _pool(widened(x), boxes, chosen, _most(counts), pooling=pooling)
    y = _zero_if_empty(y) if takes_maximum else y / maximum(counts[0] * counts[1], 1)[..., None]
    return y.moveaxis(-1, 1).astype(x.dtype)


@op("RoiAlign", settings=("rois",))
def uncentred_roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    """Until opset 16, boxes are not moved by half a pixel."""
    return roi_align(
        x,
        rois,
        batch_indices,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


@op("MaxRoiPool", settings=("rois",))
def max_roi_pool(
    x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    batch, channels, *extents = ranked("images", x, 4).shape
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise PopartError(f"needs a pooled_shape of two positive sizes, got {list(pooled_shape)}")
    rois = widened(shaped("rois", rois, len(ranked("rois", rois, 2)), 5))
    scaled = rois[:, 1:] * spatial_scale
    boxes = sign(scaled) * floor(abs(scaled) + 0.5)

    def bounds(boxes: Array, axis: int) -> tuple[Array, Array]:
        start, end = _spans(boxes)[axis]
        size = maximum(end - start + 1, 1) / pooled_shape[axis]
        bins = on_axis(arange(pooled_shape[axis], size.dtype), axis + 1, 3)
        low, high = start + floor(bins * size), start + ceil((bins + 1) * size)
        return maximum(low, 0), minimum(high, extents[axis])

    def sample(images: Array, boxes: Array, chosen: Array, *numbers: Array) -> Array:
        (top, bottom), (left, right) = bounds(boxes, 0), bounds(boxes, 1)
        row, column = top + numbers[0], left + numbers[1]
        (value,) = weighted_pixels(images, [[Tap(row, 1)], [Tap(column, 1)]], chosen)
        return where(((row < bottom) & (column < right))[..., None], value, -math.inf)

    counts = [high - low for low, high in (bounds(boxes, 0), bounds(boxes, 1))]
    pooling = _Pooling(sample, (len(boxes), *pooled_shape, channels), takes_maximum=True)
    chosen = _chosen_images(rois[:, 0], batch)
    y = _zero_if_empty(_pool(widened(x), boxes, chosen, _most(counts), pooling=pooling))
    return y.moveaxis(-1, 1).astype(x.dtype)
