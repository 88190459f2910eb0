"""Ops that make, cut and rearrange tensors, at fixed places or at places given at run time."""

from collections.abc import Sequence
from enum import IntEnum

import popart
from popart.array import (
    Array,
    arange,
    check,
    flip,
    maximum,
    put_along_axis,
    take,
    where,
    zeros,
    zeros_like,
)
from popart.plugin import INT64, PopartError
from popart_ops.common import at_least, graphcore_op, on_axis, ranked, shaped
from popart_ops.onnx import shapes

InitType = IntEnum("InitType", "NoInit Zero", start=0)


@graphcore_op("Init", builder_name="init")
def init(
    *,
    shape: Sequence[int],
    data_type: int,
    init_type: int,
    batch_axis: int = -1,
    tensor_type: int = 0,
) -> Array:
    """Zeros, even for `NoInit`. The type has PopART's number, not ONNX's."""
    if (dtype := popart.DataType(data_type).dtype) is None:
        raise PopartError("needs an element type, got UNDEFINED")
    return zeros(shape, dtype)


@graphcore_op("Reshape", builder_name="reshape")
def reshape(x: Array, *, shape: Sequence[int]) -> Array:
    return shapes.reshape(x, shape=shape)


@graphcore_op("DepthToSpace", builder_name="depthtospace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    return shapes.depth_to_space(x, blocksize=blocksize, mode=mode)


@graphcore_op("Reverse", builder_name="reverse")
def reverse(x: Array, *, dimensions: Sequence[int]) -> Array:
    return flip(x, dimensions)


@graphcore_op("Slice", builder_name="slice")
def fixed_slice(
    x: Array, *, ends: Sequence[int], starts: Sequence[int], axes: Sequence[int] = ()
) -> Array:
    return shapes.strided_slice(x, starts=starts, ends=ends, axes=axes)


@graphcore_op("Subsample", builder_name="subsample")
def subsample(x: Array, *, strides: Sequence[int]) -> Array:
    return x[tuple(slice(None, None, at_least("each stride", step, 1)) for step in strides)]


def _spans(
    x: Array, index: Array, axes: Sequence[int], sizes: Sequence[int]
) -> list[tuple[int, Array]]:
    """Each axis, with the places along it that the slice covers."""
    if not index.size == len(sizes) == len(x.axes(axes)):
        raise PopartError(
            f"needs an index and a size for each of the axes {list(axes)}, "
            f"got {index.type} and {list(sizes)}"
        )
    starts = index.reshape(index.size).astype(INT64)
    check(starts >= 0, starts, "needs a slice that starts at 0 or later")
    return [(x.axis(a), at + arange(n)) for a, at, n in zip(axes, starts, sizes, strict=True)]


def _read(x: Array, spans: list[tuple[int, Array]]) -> Array:
    for axis, places in spans:
        x = take(x, places, axis)
    return x


def _write(x: Array, spans: list[tuple[int, Array]], part: Array) -> Array:
    if not spans:
        return part
    axis, places = spans[0]
    band = _write(take(x, places, axis), spans[1:], part)
    return put_along_axis(x, on_axis(places, axis, x.ndim), band, axis)


def _like(part: Array, present: Array) -> Array:
    """`part` in the shape of what it replaces, from which it may differ by axes of size 1."""
    if part.squeeze().type != present.squeeze().type:
        raise PopartError(f"needs a slice of {present.type}, got {part.type}")
    return part.reshape(present.shape)


# `no_overlap` lets PopART take a shortcut in the gradient. Here the gradient is always exact.
@graphcore_op("DynamicSlice", builder_name="dynamicslice")
def dynamic_slice(
    x: Array,
    index: Array,
    like: Array | None = None,
    *,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool = False,
) -> Array:
    part = _read(x, _spans(x, index, axes, sizes))
    return part if like is None else _like(part, like)


@graphcore_op("DynamicUpdate", builder_name="dynamicupdate")
def dynamic_update(
    x: Array,
    index: Array,
    part: Array,
    *,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool = False,
) -> Array:
    spans = _spans(x, index, axes, sizes)
    return _write(x, spans, _like(part, _read(x, spans)))


@graphcore_op("DynamicAdd", builder_name="dynamicadd")
def dynamic_add(
    x: Array, index: Array, part: Array, *, axes: Sequence[int], sizes: Sequence[int]
) -> Array:
    spans = _spans(x, index, axes, sizes)
    present = _read(x, spans)
    return _write(x, spans, present + _like(part, present))


@graphcore_op("DynamicZero", builder_name="dynamiczero")
def dynamic_zero(x: Array, index: Array, *, axes: Sequence[int], sizes: Sequence[int]) -> Array:
    spans = _spans(x, index, axes, sizes)
    return _write(x, spans, zeros_like(_read(x, spans)))


@graphcore_op("SequenceSlice", builder_name="sequenceslice")
def sequence_slice(
    source: Array,
    target: Array,
    lengths: Array,
    source_offsets: Array,
    target_offsets: Array,
    *,
    zero_unused: bool = False,
) -> Array:
    """Copies runs of rows. Where runs overlap in the target, the last one stays."""
    runs = len(ranked("lengths", lengths, 1))
    count, start, place = (
        shaped("offsets", each, runs).astype(INT64)
        for each in (lengths, source_offsets, target_offsets)
    )
    shaped("a source", source, len(source), *target.shape[1:])
    for first, whole in ((start, source), (place, target)):
        inside = (count == 0) | ((first >= 0) & (first + count <= len(whole)))
        check(inside, first + count, f"needs runs that end within {len(whole)} rows")
    within = arange(len(target))[:, None] - place
    run = where((within >= 0) & (within < count), arange(runs), -1).max(1)
    rows = where(run < 0, 0, arange(len(target)) + take(start - place, maximum(run, 0)))
    return where(on_axis(run, 0, target.ndim) < 0, 0 if zero_unused else target, take(source, rows))
