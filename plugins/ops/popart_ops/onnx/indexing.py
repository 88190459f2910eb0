"""Ops that read or write elements by position."""

from collections.abc import Sequence
from math import prod

from popart import primitives as p
from popart.array import (
    Array,
    arange,
    check,
    checked_indices,
    divide,
    fmod,
    full,
    positions,
    put_along_axis,
    take,
    take_along_axis,
    where,
    zeros_like,
)
from popart.plugin import BOOL, INT64, PopartError, Shape, is_float, op
from popart_ops.common import on_axis, one_of, shaped, single, widened


@op("Gather")
def gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    return take(data, indices, axis)


def _addressed(data: Array, indices: Array, axis: int) -> Shape:
    """The shape of the corner of `data` that indices of single elements can reach."""
    needed = (*indices.shape[:axis], data.shape[axis], *indices.shape[axis + 1 :])
    if indices.ndim != data.ndim or any(map(int.__gt__, needed, data.shape)):
        raise PopartError(
            f"needs indices of the rank of {data.type}, and no larger except on axis {axis}, "
            f"got {indices.type}"
        )
    return needed


@op("GatherElements")
def gather_elements(data: Array, indices: Array, *, axis: int = 0) -> Array:
    corner = data[tuple(map(slice, _addressed(data, indices, data.axis(axis))))]
    return take_along_axis(corner, indices, axis)


def _flat_indices(coordinates: Sequence[Array], extents: Shape, shape: Shape) -> Array:
    flat = full(shape, 0, INT64)
    for coordinate, extent in zip(coordinates, extents, strict=True):
        flat = flat * extent + checked_indices(coordinate, extent)
    return flat


def _flat_tuples(indices: Array, data: Array, first: int) -> tuple[Array, Shape, Shape]:
    """Tuples that address the axes from `first` on: flattened, those axes, and the ones after."""
    if not 0 <= first < indices.ndim or first + indices.shape[-1] > data.ndim:
        raise PopartError(
            f"needs tuples of indices into the axes of {data.type} from {first} on, "
            f"got {indices.type}"
        )
    end = first + indices.shape[-1]
    extents = data.shape[first:end]
    flat = _flat_indices(list(indices.moveaxis(-1, 0)), extents, indices.shape[:-1])
    return flat, extents, data.shape[end:]


@op("GatherND")
def gather_slices(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    flat, extents, rest = _flat_tuples(indices, data, batch_dims)
    batch, listed = data.shape[:batch_dims], flat.shape[batch_dims:]
    shaped("indices", indices, *batch, *indices.shape[batch_dims:])
    rows = data.reshape(batch, prod(extents), rest)
    places = flat.reshape(batch, prod(listed), [1] * len(rest))
    return take_along_axis(rows, places, batch_dims).reshape(flat.shape, rest)


_COMBINE = {"none": None, "add": p.ADD, "mul": p.MULTIPLY, "max": p.MAXIMUM, "min": p.MINIMUM}


def _scatter(data: Array, indices: Array, updates: Array, axis: int, reduction: str) -> Array:
    if one_of("reduction", reduction, [*_COMBINE, "mean"]) != "mean":
        if data.dtype == BOOL:
            reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
        return put_along_axis(data, indices, updates, axis, _COMBINE[reduction])
    wide = widened(data).dtype if is_float(data.dtype) else INT64
    total = put_along_axis(data.astype(wide), indices, updates.astype(wide), axis, p.ADD)
    ones = full(data.shape, 1, wide), full(updates.shape, 1, wide)
    count = put_along_axis(ones[0], indices, ones[1], axis, p.ADD)
    mean = divide(total, count)
    return (mean if is_float(wide) else mean - (mean * count > total)).astype(data.dtype)


@op("ScatterElements")
def scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    axis, updates = data.axis(axis), shaped("updates", updates, *indices.shape)
    if _addressed(data, indices, axis) == data.shape:
        return _scatter(data, indices, updates, axis, reduction)
    coordinates = [indices if i == axis else positions(indices, i) for i in range(data.ndim)]
    flat = _flat_indices(coordinates, data.shape, indices.shape)
    data_row, places, updates = (x.reshape(x.size) for x in (data, flat, updates))
    return _scatter(data_row, places, updates, 0, reduction).reshape(data.shape)


@op("Scatter")
def scatter(data: Array, indices: Array, updates: Array, *, axis: int = 0) -> Array:
    """PopART, like PyTorch, leaves out the updates that lie beyond the indices."""
    return scatter_elements(data, indices, updates[tuple(map(slice, indices.shape))], axis=axis)


@op("ScatterND")
def scatter_slices(
    data: Array, indices: Array, updates: Array, *, reduction: str = "none"
) -> Array:
    flat, extents, rest = _flat_tuples(indices, data, 0)
    updates = shaped("updates", updates, *flat.shape, *rest).reshape(flat.size, rest)
    places = on_axis(flat, 0, updates.ndim)
    rows = _scatter(data.reshape(prod(extents), rest), places, updates, 0, reduction)
    return rows.reshape(data.shape)


@op("TensorScatter")
def write_cache(
    cache: Array,
    update: Array,
    write_indices: Array | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Array:
    axis = cache.axis(axis)
    if axis == 0 or update.ndim != cache.ndim or update.shape[axis] > cache.shape[axis]:
        raise PopartError(
            f"needs an axis after the batch's, along which {update.type} fits in {cache.type}, "
            f"got {axis}"
        )
    length, size = update.shape[axis], cache.shape[axis]
    starts = full([len(cache)], 0, INT64) if write_indices is None else write_indices
    starts = on_axis(shaped("write_indices", starts, len(cache)), 0, cache.ndim)
    places = starts + on_axis(arange(length), axis, cache.ndim)
    if one_of("mode", mode, ("linear", "circular")) == "circular":
        return put_along_axis(cache, fmod(places, max(size, 1)), update, axis)
    last = size - length
    check((starts >= 0) & (starts <= last), starts, f"needs write_indices in [0, {last}]")
    return put_along_axis(cache, places, update, axis)


def checked_lengths(lengths: Array, batch: int, steps: int) -> Array:
    within = (shaped("sequence_lens", lengths, batch) >= 0) & (lengths <= steps)
    check(within, lengths, f"needs sequence_lens in [0, {steps}]")
    return lengths


@op("ReverseSequence")
def reverse_sequence(
    x: Array, sequence_lens: Array, *, batch_axis: int = 1, time_axis: int = 0
) -> Array:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2:
        raise PopartError(
            f"needs batch_axis and time_axis to be the first two axes of {x.type}, "
            f"got {batch_axis} and {time_axis}"
        )
    lengths = checked_lengths(sequence_lens, x.shape[batch_axis], x.shape[time_axis])
    lengths, times = on_axis(lengths, batch_axis, x.ndim), positions(x, time_axis)
    return take_along_axis(x, where(times < lengths, lengths - 1 - times, times), time_axis)


@op("Trilu")
def triangle(x: Array, k: Array | None = None, *, upper: bool = True) -> Array:
    diagonal = positions(x, x.axis(-1)) - positions(x, x.axis(-2))
    limit = 0 if k is None else single("k", k)
    return where(diagonal >= limit if upper else diagonal <= limit, x, zeros_like(x))
