"""Ops that choose elements by position."""

from popart.array import Array, positions, take, take_along_axis, where, zeros_like
from popart.plugin import PopartError, op
from popart_ops.common import single


@op("Gather")
def gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    return take(data, indices, axis)


@op("GatherElements")
def gather_elements(data: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = data.axis(axis)
    needed = [*indices.shape[:axis], data.shape[axis], *indices.shape[axis + 1 :]]
    if indices.ndim != data.ndim or any(map(int.__gt__, needed, data.shape)):
        raise PopartError(
            f"needs indices of the rank of {data.type}, and no larger except on axis {axis}, "
            f"got {indices.type}"
        )
    return take_along_axis(data[tuple(map(slice, needed))], indices, axis)


@op("Trilu")
def triangle(x: Array, k: Array | None = None, *, upper: bool = True) -> Array:
    diagonal = positions(x, x.axis(-1)) - positions(x, x.axis(-2))
    limit = 0 if k is None else single("k", k)
    return where(diagonal >= limit if upper else diagonal <= limit, x, zeros_like(x))
