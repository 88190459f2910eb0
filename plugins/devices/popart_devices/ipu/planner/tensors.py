"""Where a tensor's elements are, and what it costs to have them elsewhere."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from math import prod

from popart.plugin import Shape
from popart_devices.ipu.planner.partition import LOAD_BYTES
from popart_devices.ipu.planner.steps import Buffer, Emitter
from popart_devices.ipu.simulator import NOTHING, Spread

RELAYOUT = "re-layout"
ROWS = "rows"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A view of buffers, or an elementwise expression of them that has not been computed yet."""

    shape: Shape
    width: int
    """Bytes in an element."""
    buffers: tuple[Buffer, ...] = ()
    stored: int = 0
    """How many different elements it has, which is fewer than its size if it is broadcast."""
    mapping: Hashable = None
    """Equal for tensors whose elements are on the same tiles. None is whatever suits a reader."""
    grain: int | None = None
    """The row-major stride of the axis that is contiguous on a tile. None suits any reader."""
    is_weight: bool = False
    pending: Mapping[Hashable, float] = field(default_factory=dict)
    """The cycles per element of each operation that is still to be done."""
    fetched: Mapping[Hashable, float] = field(default_factory=dict)
    """The bytes per element of each of their operands that is on other tiles."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def spread(self) -> Spread:
        spreads = (each.spread for each in self.buffers)
        return max(spreads, key=lambda each: each.total, default=NOTHING)


def stride(shape: Shape, axis: int) -> int:
    return prod(shape[axis + 1 :])


def grain_axis(x: Tensor) -> int | None:
    """The axis that is contiguous, if one is."""
    axes = (axis for axis, size in enumerate(x.shape) if size > 1)
    return next((axis for axis in axes if stride(x.shape, axis) <= (x.grain or 0)), None)


def viewed(x: Tensor, shape: Shape, order: Shape | None = None) -> Tensor:
    """With its axes resized, and perhaps reordered. No element moves."""
    axis, mapping = grain_axis(x), x.mapping
    if axis is not None and order is not None:
        axis = order.index(axis)
    if mapping is not None and (order is not None or prod(shape) < x.size):
        mapping = mapping, order, shape
    grain = None if axis is None else stride(shape, axis)
    return replace(x, shape=shape, stored=min(x.stored, prod(shape)), mapping=mapping, grain=grain)


def fresh(emitter: Emitter, like: Tensor, spread: Spread | None = None) -> Tensor:
    """A new buffer for a tensor of that shape and layout."""
    buffer = emitter.buffer(spread or emitter.linear(like.size, like.width))
    return Tensor(like.shape, like.width, (buffer,), like.size, like.mapping, like.grain)


def copied(emitter: Emitter, x: Tensor, mapping: Hashable, grain: int | None) -> Tensor:
    """In another layout: an exchange if it changes tiles, and a transposition if it turns."""
    result = fresh(emitter, replace(x, mapping=mapping, grain=grain))
    where, overheads = result.spread, emitter.chip.overheads
    turns = None not in (x.grain, grain) and x.grain != grain
    cycles = where.each * (overheads.transpose_per_byte if turns else 1 / LOAD_BYTES)
    moved = where if turns or x.mapping not in (None, mapping) else NOTHING
    uses = *x.buffers, *result.buffers
    emitter.superstep(RELAYOUT, uses, emitter.work(where, cycles), moved, moved)
    return result
