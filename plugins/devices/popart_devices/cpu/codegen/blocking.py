"""Chooses how a contraction is blocked for registers and caches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import ceil, prod

from popart.plugin import Shape
from popart_devices.cpu.nests import Nest
from popart_devices.cpu.target import CACHE_LINE, Target

_L1_BYTES = 32 * 1024
_L1_SETS, _L1_WAYS = 64, 8


@dataclass(frozen=True)
class Blocking:
    """The loops of a contraction, outermost first.

    They run over `batch`, over panels of `width` along the vector axis, over blocks of the summed
    axes, over `rows`, and over the `depth` of one block. The innermost holds a tile in registers.
    """

    batch: Shape
    width: int
    summed: Shape
    depth: Shape
    """The size of one block along each of the summed axes."""
    rows: Shape
    tile: Shape
    """The size of the tile along each of `rows`."""
    packs: bool
    """Whether each panel is first copied into scratch memory, in the order it is read."""


def choose_blocking(nest: Nest, sizes: Shape, lanes: int, target: Target) -> Blocking:
    assert nest.vector is not None
    left, right = nest.factors
    item = right.buffer.dtype.itemsize
    wide = [axis for axis, size in enumerate(sizes) if size > 1 and axis != nest.vector]
    wide.sort(key=lambda axis: -abs(left.strides[axis]))
    summed = [axis for axis in wide if axis in nest.reduced]
    rows = [axis for axis in wide if axis not in summed and not right.strides[axis]]
    batch = [axis for axis in wide if axis not in summed and axis not in rows]

    tiled = tuple((sizes[axis], left.strides[axis] * item) for axis in rows[-2:])
    vectors, tile = _register_tile(
        tiled, ceil(sizes[nest.vector] / lanes), bool(left.strides[nest.vector]), target.registers
    )
    width = vectors * lanes
    tile = (1,) * (len(rows) - len(tile)) + tile

    passes = prod(ceil(sizes[axis] / size) for axis, size in zip(rows, tile, strict=True))
    panel = tuple(
        n if i in summed else min(n, width) if i == nest.vector else 1 for i, n in enumerate(sizes)
    )
    low, high = right.extent(panel)
    is_scattered = high - low > max(2 * prod(panel), _L1_BYTES // item)
    packs = right.strides[nest.vector] != 1 or (is_scattered and passes >= 6)
    if not packs:
        summed.sort(key=lambda axis: -abs(right.strides[axis]))

    # Every tile of rows reads the panel of columns again, so the panel has to stay in cache.
    depth = block_of([sizes[axis] for axis in summed], target.cache_bytes // 4 // (width * item))
    return Blocking(tuple(batch), width, tuple(summed), depth, tuple(rows), tile, packs)


def block_of(sizes: Sequence[int], room: int) -> Shape:
    """A block of at most `room` points, filled from the last axis, and even if it can be."""
    block = []
    for size in reversed(sizes):
        parts = ceil(size / max(room, 1))
        exact = next((n for n in range(parts, 2 * parts) if size % n == 0), parts)
        block.append(ceil(size / exact))
        room = room // size if parts == 1 else 1
    return tuple(reversed(block))


@lru_cache(maxsize=1024)
def _register_tile(
    rows: tuple[tuple[int, int], ...], columns: int, loads_vectors: bool, registers: int
) -> tuple[int, Shape]:
    """The vectors and rows of the tile that covers the result in the fewest cycles.

    `rows` has the size and the byte stride of up to two axes. `columns` is counted in vectors.
    """

    def pieces(size: int, step: int) -> list[tuple[int, int]]:
        return [each for each in [(step, size // step), (size % step, 1)] if all(each)]

    def cycles(choice: tuple[int, Shape]) -> float:
        vectors, tile = choice
        axes = [
            pieces(columns, vectors),
            *(pieces(n, t) for (n, _), t in zip(rows, tile, strict=True)),
        ]
        total = 0.0
        for kind in product(*axes):
            across, down = kind[0][0], prod(size for size, _ in kind[1:])
            loads = across + down * (across if loads_vectors else 1)
            # Two multiply-adds or two loads start in a cycle, and a multiply-add takes four.
            step = max(across * down / 2, loads / 2, 4) + 0.05 * loads + 0.02 * across + 0.3
            total += step * prod(times for _, times in kind)
        places = product(
            *(range(0, t * stride, stride or 1) for (_, stride), t in zip(rows, tile, strict=True))
        )
        sets = Counter(line % _L1_SETS for line in {sum(place) // CACHE_LINE for place in places})
        thrashes = max(sets.values(), default=0) > _L1_WAYS
        # Each kind of tile is more code to compile.
        return total * (1.5 if thrashes else 1) * (1 + 0.004 * prod(map(len, axes)))

    choices = [
        (vectors, tile)
        for vectors in range(1, min(columns, 8) + 1)
        for tile in product(*(range(1, min(size, registers // vectors) + 1) for size, _ in rows))
        if (prod(tile) + 1) * vectors + 1 <= registers
    ]
    return min(choices, key=cycles)
