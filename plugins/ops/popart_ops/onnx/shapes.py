"""Ops that rearrange a tensor's elements."""

from collections.abc import Sequence
from math import prod

import numpy as np

from popart import array
from popart.array import Array, asarray, broadcast_shapes, concatenate, full, take, where
from popart.plugin import BOOL, PopartError, op
from popart_ops.common import at_least, one_of, ranked, single


@op("Identity")
def identity(x: Array) -> Array:
    return x


@op("Reshape")
def reshape(x: Array, *, shape: Sequence[int], allowzero: bool = False) -> Array:
    if allowzero:
        return x.reshape(shape)
    if 0 in shape[x.ndim :]:
        raise PopartError(f"a 0 in the shape {list(shape)} copies an axis that {x.type} lacks")
    return x.reshape(size or x.shape[axis] for axis, size in enumerate(shape))


@op("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    if abs(axis) > x.ndim:
        raise PopartError(f"needs an axis in [{-x.ndim}, {x.ndim}], got {axis}")
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Array, *, axes: Sequence[int] | None = None) -> Array:
    return x.squeeze(axes or None)


@op("Unsqueeze")
def unsqueeze(x: Array, *, axes: Sequence[int]) -> Array:
    return x.expand_dims(axes)


@op("Transpose")
def transpose(x: Array, *, perm: Sequence[int] = ()) -> Array:
    return x.transpose(perm)


@op("Concat")
def concat(first: Array, *others: Array, axis: int = 1) -> Array:
    return concatenate([first, *others], first.axis(axis))


@op("Split")
def split_up(
    x: Array, *, split: Sequence[int] = (), axis: int = 0, num_outputs: int | None = None
) -> list[Array]:
    if not split and num_outputs:
        extent = x.shape[x.axis(axis)]
        size = -(-extent // num_outputs)
        split = [*[size] * (num_outputs - 1), extent - size * (num_outputs - 1)]
    if not split or len(split) != (num_outputs or len(split)):
        raise PopartError(f"needs a size for each of {num_outputs} outputs, got {list(split)}")
    return array.split(x, split, axis)


def listed_axes(x: Array, axes: Sequence[int] | None, count: int) -> list[int]:
    """`axes` in their given order, and by default the first `count`."""
    listed = range(count) if axes is None else axes
    x.axes(listed)
    return [x.axis(axis) for axis in listed]


@op("Slice")
def strided_slice(
    x: Array,
    *,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Array:
    axes = listed_axes(x, axes or None, len(starts))
    steps = steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise PopartError(
            f"needs a start, an end and a step other than 0 for each of the axes {axes}, "
            f"got {list(starts)}, {list(ends)} and {list(steps)}"
        )
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backward from before the first element, Python takes nothing but ONNX takes that.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


@op("Pad", since=2, settings=("constant_value",))
def pad(
    x: Array,
    constant_value: Array | None = None,
    *,
    pads: Sequence[int],
    axes: Sequence[int] | None = None,
    mode: str = "constant",
    value: float = 0.0,
) -> Array:
    axes = listed_axes(x, axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise PopartError(f"needs two pads for each of the axes {axes}, got {list(pads)}")
    given = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    widths = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if one_of("mode", mode, ("constant", "reflect", "edge", "wrap")) != "constant":
        return _pad_from_itself(x, widths, mode)
    if constant_value is None or not constant_value.size or not any(pads):
        return array.pad(x, widths, value)
    fill = single("constant_value", constant_value)
    if fill.value is not None:
        return array.pad(x, widths, fill.value.item())
    return where(array.pad(full(x.shape, True, BOOL), widths), array.pad(x, widths), fill)


def _pad_from_itself(x: Array, widths: Sequence[tuple[int, int]], mode: str) -> Array:
    x = array.pad(x, [(min(before, 0), min(after, 0)) for before, after in widths])
    for axis, width in enumerate(np.maximum(widths, 0)):
        if width.any():
            if not x.shape[axis]:
                raise PopartError(f"mode {mode!r} needs elements on axis {axis}, got {x.type}")
            sources = np.pad(np.arange(x.shape[axis]), width, mode)  # type: ignore[call-overload]
            x = take(x, asarray(sources), axis)
    return x


@op("Expand")
def expand(x: Array, *, shape: Sequence[int]) -> Array:
    return x.broadcast_to(broadcast_shapes(x.shape, tuple(shape)))


@op("Tile", since=6)
def tile(x: Array, *, repeats: Sequence[int]) -> Array:
    if len(repeats) != x.ndim:
        raise PopartError(f"needs a repeat count for each axis of {x.type}, got {list(repeats)}")
    pairs = list(zip(repeats, x.shape, strict=True))
    copies = x.expand_dims(range(0, 2 * x.ndim, 2)).broadcast_to(n for pair in pairs for n in pair)
    return copies.reshape(map(prod, pairs))


@op("CenterCropPad")
def centre_crop_pad(x: Array, *, shape: Sequence[int], axes: Sequence[int] | None = None) -> Array:
    axes = listed_axes(x, axes, x.ndim)
    if len(shape) != len(axes):
        raise PopartError(f"needs a size for each of the axes {axes}, got {list(shape)}")
    sizes = dict(zip(axes, shape, strict=True))
    changes = [sizes.get(axis, size) - size for axis, size in enumerate(x.shape)]
    return array.pad(x, [(int(change / 2), change - int(change / 2)) for change in changes])


# How each mode orders the axes of [batch, channel, row, row in block, column, column in block].
_DEPTH_ORDERS = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}


@op("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = ranked("an input", x, 4).shape
    if height % at_least("blocksize", blocksize, 1) or width % blocksize:
        raise PopartError(f"needs a height and width that {blocksize} divides, got {x.type}")
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    moved = blocks.transpose(_DEPTH_ORDERS[one_of("mode", mode, _DEPTH_ORDERS)])
    return moved.reshape(batch, channels * blocksize**2, rows, columns)


@op("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, depth, rows, columns = ranked("an input", x, 4).shape
    channels, rest = divmod(depth, at_least("blocksize", blocksize, 1) ** 2)
    if rest:
        raise PopartError(f"needs channels that {blocksize**2} divides, got {x.type}")
    order = _DEPTH_ORDERS[one_of("mode", mode, _DEPTH_ORDERS)]
    sizes = batch, channels, rows, blocksize, columns, blocksize
    blocks = x.reshape(sizes[axis] for axis in order).transpose(map(order.index, range(6)))
    return blocks.reshape(batch, channels, rows * blocksize, columns * blocksize)
