"""Ops that sort, and that gather or scatter in groups."""

from collections.abc import Sequence
from enum import Enum
from math import prod

from popart import primitives
from popart.array import (
    Array,
    argsort,
    full,
    pad,
    put_along_axis,
    stop_gradient,
    take_along_axis,
    where,
    zeros,
)
from popart.plugin import INT32, PopartError, extremes
from popart_ops.common import at_least, graphcore_op, one_of, sliced
from popart_ops.onnx.ordering import top_k

ScatterReduction = Enum(
    "ScatterReduction",
    {"Sum": "sum", "Max": "max", "Min": "min", "Mul": "mul", "NoReduction": "none"},
)
_COMBINE = {
    "sum": primitives.ADD,
    "max": primitives.MAXIMUM,
    "min": primitives.MINIMUM,
    "mul": primitives.MULTIPLY,
    "none": None,
}


@graphcore_op("Sort", builder_name="sort")
def sort(
    x: Array, *, axis: int = -1, descending: bool = False, stable: bool = False
) -> tuple[Array, Array]:
    """It is stable whether or not that is asked for."""
    values, places = top_k(x, k=x.shape[x.axis(axis)], axis=axis, largest=descending)
    return values, places.astype(INT32)


@graphcore_op("ReduceMedian", builder_name="reducemedian")
def median(
    x: Array, *, axes: Sequence[int] | None = None, keepdims: bool = True
) -> tuple[Array, Array]:
    """The lower of two middle elements, and its flat index among those that are reduced."""
    reduced = x.axes(axes)
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    count = at_least("the number of reduced elements", prod(x.shape[i] for i in reduced), 1)
    rows = x.transpose(kept, reduced).reshape(x.size // count, count)
    places = sliced(argsort(stop_gradient(rows)), 1, (count - 1) // 2, (count + 1) // 2)
    shape = [size if i in kept else 1 for i, size in enumerate(x.shape) if keepdims or i in kept]
    return take_along_axis(rows, places, 1).reshape(shape), places.astype(INT32).reshape(shape)


def _check_groups(group_size: int, axis: int, *operands: Array) -> None:
    if group_size > 1 and (axis == 0 or any(x.shape[:1] != (group_size,) for x in operands)):
        raise PopartError(
            f"needs a first axis of {group_size} groups and another axis to index, "
            f"got {', '.join(str(x.type) for x in operands)} and axis {axis}"
        )


@graphcore_op("GroupedGather", builder_name="groupedgather")
def grouped_gather(x: Array, indices: Array, *, axis: int = 0, group_size: int = 1) -> Array:
    axis, grouped = x.axis(axis), int(group_size > 1)
    _check_groups(group_size, axis, x, indices)
    own, after = indices.shape[grouped:], x.shape[axis + 1 :]
    shape = [group_size] * grouped, [1] * (axis - grouped), prod(own), [1] * len(after)
    return take_along_axis(x, indices.reshape(*shape), axis).reshape(x.shape[:axis], own, after)


def _corner(x: Array, sizes: Sequence[int]) -> Array:
    return x[tuple(map(slice, sizes))]


def _matched(x: Array, indices: Array, axis: int, broadcast: bool) -> tuple[Array, Array]:
    """The elements that are scattered, with an index for each."""
    given = indices.type
    if indices.ndim == 1 and x.ndim > 1:
        indices = indices.reshape([1] * axis, indices.size)
    indices = indices.reshape(indices.shape, [1] * (x.ndim - indices.ndim))
    pairs = list(zip(indices.shape, x.shape, strict=False))
    if indices.ndim == x.ndim:
        if broadcast and all(size in (1, whole) for size, whole in pairs):
            return x, indices.broadcast_to(x.shape)
        if not broadcast and all(size <= whole for size, whole in pairs):
            return _corner(x, indices.shape), indices
    relation = "broadcast to" if broadcast else "lie within"
    raise PopartError(f"needs indices that {relation} {list(x.shape)}, got {given}")


@graphcore_op("ScatterReduce", builder_name="scatterreduce")
def scatter_reduce(
    x: Array,
    indices: Array,
    initial: Array | None = None,
    *,
    axis_size: int,
    axis: int = -1,
    reduction: str = "sum",
    enable_index_broadcast: bool = True,
    group_size: int = 1,
) -> Array:
    """Without initial values, a place that no index names holds 0, or 1 in a product."""
    axis, combine = x.axis(axis), _COMBINE[one_of("reduction", reduction, _COMBINE)]
    _check_groups(group_size, axis, x, indices)
    x, indices = _matched(x, indices, axis, enable_index_broadcast)
    shape = (*x.shape[:axis], at_least("axis_size", axis_size, 1), *x.shape[axis + 1 :])

    def scattered(start: Array, values: Array, how: primitives.Primitive | None) -> Array:
        sizes = [*x.shape[:axis], start.shape[axis], *x.shape[axis + 1 :]]
        corner = put_along_axis(_corner(start, sizes), indices, values, axis, how)
        if corner.shape == start.shape:
            return corner
        margins = [(0, whole - size) for whole, size in zip(start.shape, sizes, strict=True)]
        return where(pad(full(sizes, True, bool), margins), pad(corner, margins), start)

    if initial is not None:
        return scattered(initial, x, combine)
    if reduction not in ("max", "min"):
        return scattered(full(shape, int(reduction == "mul"), x.dtype), x, combine)
    y = scattered(full(shape, extremes(x.dtype)[reduction == "min"], x.dtype), x, combine)
    return where(scattered(zeros(shape, INT32), full(x.shape, 1, INT32), None) == 0, 0, y)


@graphcore_op("GroupedScatterReduce", builder_name="groupedscatterreduce")
def grouped_scatter_reduce(
    x: Array,
    indices: Array,
    initial: Array | None = None,
    *,
    axis_size: int,
    axis: int = -1,
    reduction: str = "sum",
    group_size: int = 1,
    enable_index_broadcast: bool = True,
) -> Array:
    _check_groups(group_size, x.axis(axis), x, indices)
    if group_size > 1 and indices.ndim == 2:
        indices = indices.reshape(group_size, [1] * (x.axis(axis) - 1), indices.shape[1])
    return scatter_reduce(
        x,
        indices,
        initial,
        axis_size=axis_size,
        axis=axis,
        reduction=reduction,
        enable_index_broadcast=enable_index_broadcast,
    )
