"""Resizing: along each axis, every output is a weighted sum of inputs known at compile time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from popart.array import Array, asarray, rint, take, where
from popart.plugin import NDArray, PopartError, is_float, op
from popart_ops.common import inner_op, on_axis, one_of, widened
from popart_ops.onnx.sampling import cubic_weights
from popart_ops.onnx.shapes import listed_axes


@dataclass(frozen=True, eq=False)
class _Taps:
    """A sparse matrix: the inputs that each output reads, and their weights."""

    sources: NDArray
    weights: NDArray

    def transposed(self, size: int) -> _Taps:
        outputs, taps = self.weights.nonzero()
        pairs, which = np.unique(
            self.sources[outputs, taps] * len(self.sources) + outputs, return_inverse=True
        )
        inputs, readers = np.divmod(pairs, len(self.sources))
        slots = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
        shape = size, slots.max(initial=0) + 1
        result = _Taps(np.zeros(shape, np.int64), np.zeros(shape))
        result.sources[inputs, slots] = readers
        result.weights[inputs, slots] = np.bincount(which, self.weights[outputs, taps])
        return result


# Up to this many taps are written out, and so fuse with what follows. More are a reduction.
_UNROLLED_TAPS = 8


@inner_op("Resample")
def _resample(x: Array, *, taps: _Taps, axis: int) -> Array:
    def weighted(sources: NDArray, weights: NDArray) -> Array:
        term = take(x, asarray(sources.copy()), axis)
        if (weights == 1).all():
            return term
        factor = asarray(weights.astype(x.dtype)).reshape(weights.shape, [1] * (x.ndim - axis - 1))
        # An infinity must not reach the outputs that give it no weight.
        return term * factor if weights.all() else where(factor == 0, 0, term * factor)

    if taps.sources.shape[1] > _UNROLLED_TAPS:
        return weighted(taps.sources.T, taps.weights.T).sum(axis)
    return reduce(operator.add, map(weighted, taps.sources.T, taps.weights.T))


@_resample.gradient
def _resample_grad(dy: Array, x: Array, *, taps: _Taps, axis: int) -> Array:
    """Gathers, where the derived gradient would scatter one element at a time."""
    return _resample(dy, taps=taps.transposed(x.shape[axis]), axis=axis)


@dataclass(frozen=True)
class _Axis:
    index: int
    old: int
    new: int
    scale: float
    region: tuple[float, float]

    def places(self, mode: str) -> NDArray:
        """Where each output lies among the inputs."""
        outputs, (start, end) = np.arange(self.new), self.region
        spread = outputs * (self.old - 1) / max(self.new - 1, 1)
        centres = (outputs + 0.5) / self.scale
        crop = spread if self.new > 1 else np.full(self.new, (self.old - 1) / 2)
        modes = {
            "half_pixel": centres - 0.5,
            "half_pixel_symmetric": centres - 0.5 + (self.old - self.new / self.scale) / 2,
            "pytorch_half_pixel": (centres - 0.5) * (self.new > 1),
            "tf_half_pixel_for_nn": centres,
            "align_corners": spread,
            "asymmetric": outputs / self.scale,
            "tf_crop_and_resize": start * (self.old - 1) + crop * (end - start),
        }
        places: NDArray = modes[one_of("coordinate_transformation_mode", mode, modes)]
        return places


_ROUNDINGS: dict[str, Callable[[NDArray], NDArray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _nearest(x: Array, axis: _Axis, places: NDArray, rounding: str) -> Array:
    # Scales are float32, so a place that is meant to be whole, or a tie, is one only in that type.
    snapped = (places + 1).astype(np.float32) - 1
    rounded = _ROUNDINGS[one_of("nearest_mode", rounding, _ROUNDINGS)](snapped)
    sources, i = rounded.clip(0, axis.old - 1).astype(np.int64), axis.index
    copies = axis.new // axis.old
    if np.array_equal(sources, np.arange(axis.old).repeat(copies)):
        before, after = x.shape[:i], x.shape[i + 1 :]
        repeated = x.expand_dims(i + 1).broadcast_to((*before, axis.old, copies, *after))
        return repeated.reshape(before, axis.new, after)
    return _resample(x, taps=_Taps(sources[:, None], np.ones((axis.new, 1))), axis=i)


def _filter(
    axis: _Axis, places: NDArray, cubic: float | None, antialias: bool, exclude_outside: bool
) -> _Taps:
    stretch = min(axis.scale, 1) if antialias else 1
    reach = int(np.ceil((1 if cubic is None else 2) / stretch))
    sources = np.floor(places)[:, None] + np.arange(1 - reach, 1 + reach)
    distances = abs(sources - places[:, None]) * stretch
    if cubic is None:
        weights = np.maximum(1 - distances, 0)
    else:
        near, far = cubic_weights(distances, distances, cubic)
        weights = np.select([distances <= 1, distances < 2], [near, far])
    inside = sources.clip(0, axis.old - 1)
    if exclude_outside:
        weights = weights * (inside == sources)
    total = weights.sum(1, keepdims=True)
    return _Taps(inside.astype(np.int64), weights / np.where(total == 0, 1, total))


def _read_axes(
    x: Array,
    listed: list[int],
    roi: Sequence[float],
    scales: Sequence[float],
    sizes: Sequence[int],
    policy: str,
) -> list[_Axis]:
    count, old = len(listed), [x.shape[axis] for axis in listed]
    if sorted([len(scales), len(sizes)]) != [0, count] or len(roi) not in (0, 2 * count):
        raise PopartError(
            f"needs either a scale or a size for each of the axes {listed}, and for a roi two "
            f"numbers each, got scales {list(scales)}, sizes {list(sizes)} and roi {list(roi)}"
        )
    if not all(0 < scale < np.inf for scale in scales) or min(sizes, default=0) < 0:
        raise PopartError(f"needs positive scales or sizes, got {list(scales or sizes)}")
    if scales:
        sizes = [int(np.float32(n) * np.float32(s)) for n, s in zip(old, scales, strict=True)]
    else:
        scales = [new / n if n else 1 for new, n in zip(sizes, old, strict=True)]
        policies = {"stretch": None, "not_larger": min(scales), "not_smaller": max(scales)}
        if common := policies[one_of("keep_aspect_ratio_policy", policy, policies)]:
            scales, sizes = [common] * count, [int(common * n + 0.5) for n in old]
    if any(new and not n for new, n in zip(sizes, old, strict=True)):
        raise PopartError(f"cannot resize an empty axis of {x.type} to {list(sizes)}")
    regions = zip(roi[:count], roi[count:], strict=True) if roi else [(0.0, 1.0)] * count
    return list(map(_Axis, listed, old, sizes, scales, regions))


@op("Resize", since=11)
def resize(
    x: Array,
    *,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    antialias: bool = False,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    listed = listed_axes(x, axes, x.ndim)
    resized = _read_axes(x, listed, roi if crops else (), scales, sizes, keep_aspect_ratio_policy)
    blends = one_of("mode", mode, ("nearest", "linear", "cubic")) != "nearest"
    y, outside = widened(x) if blends else x, []
    # The last axis is the slowest to gather along, so it is resized while the tensor is smallest.
    for axis in sorted(
        resized, key=lambda a: (a.new > a.old, -a.index if a.new > a.old else a.index)
    ):
        if not axis.new:
            y = y[(*[slice(None)] * axis.index, slice(0))]
        elif (axis.old, axis.scale, axis.region) != (axis.new, 1, (0, 1)):
            places = axis.places(coordinate_transformation_mode)
            if blends:
                cubic = cubic_coeff_a if mode == "cubic" else None
                taps = _filter(axis, places, cubic, antialias, exclude_outside)
                y = _resample(y, taps=taps, axis=axis.index)
            else:
                y = _nearest(y, axis, places, nearest_mode)
            if crops:
                beyond = asarray((places < 0) | (places > axis.old - 1))
                outside.append(on_axis(beyond, axis.index, x.ndim))
    for beyond in outside:
        y = where(beyond, asarray(extrapolation_value, y.dtype), y)
    return (rint(y) if blends and not is_float(x.dtype) else y).astype(x.dtype)


@op("Resize")
def resize_from_corner(x: Array, *, scales: Sequence[float], mode: str = "nearest") -> Array:
    """Until opset 11, the first elements line up."""
    _read_axes(x, list(range(x.ndim)), (), scales, (), "stretch")
    for axis, scale in reversed(list(enumerate(scales))):
        x = resize(
            x,
            scales=[scale],
            axes=[axis],
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="ceil" if scale < 1 else "floor",
        )
    return x


@op("Upsample", since=7)
def upsample(x: Array, *, scales: Sequence[float], mode: str = "nearest") -> Array:
    return resize_from_corner(x, scales=scales, mode=mode)


@op("Upsample")
def upsample_image(
    x: Array, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Array:
    scales = 1, 1, height_scale, width_scale
    return upsample(x, scales=scales, mode="linear" if mode == "bilinear" else mode)
