"""The search for the best way to share a matmul or a convolution out among tiles."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import isqrt
from typing import Any

import numpy as np

from popart.plugin import NDArray
from popart_devices.ipu.chips import Chip

# The matrix unit holds 32 bytes of input channels for each of up to 16 output channels.
_BLOCK_BYTES, _BLOCK_COLUMNS = 32, 16
LOAD_BYTES = 8
_SERIAL_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)


@dataclass(frozen=True)
class Product:
    """`groups` times [rows, depth x taps] by [depth x taps, columns].

    The rows are streamed through the matrix unit, which holds the other operand block by block.
    """

    groups: int
    rows: int
    depth: int
    columns: int
    width: int
    """Bytes in an element of an operand."""
    partial_width: int
    taps: int = 1
    spatial: int = 0
    """How many axes the taps span. A tile's rows then need a halo around them."""
    resident: bool = False
    """Whether the held operand is a weight, which can live on the tiles that use it."""


@dataclass(frozen=True)
class Partition:
    """How many ways each axis is split, and what that costs the busiest tile in one round."""

    groups: int
    rows: int
    depth: int
    columns: int
    rounds: int
    """The split in time, of the columns or else of the depth."""
    serial_depth: bool
    received: int
    """Bytes of operands, as they count against the exchange's rate."""
    multiply: int
    partial_bytes: int
    temporary_bytes: int
    cycles: float
    """An estimate of all rounds, for comparing plans."""

    @property
    def tiles(self) -> int:
        return self.groups * self.rows * self.depth * self.columns


def ceiling(amount: Any, divisor: Any) -> Any:
    return -(-amount // divisor)


def _block(product: Product, chip: Chip) -> tuple[int, int, int]:
    """The depth and the columns of a block, and the cycles that a row takes to go through it."""
    depth, width = max(_BLOCK_BYTES // product.width, 1), min(product.width, 4)
    flops = {1: chip.quarter_flops, 2: chip.half_flops, 4: chip.float_flops}[width]
    columns = _BLOCK_COLUMNS
    if width < 4 and (product.partial_width > 2 or chip.half_flops == chip.mixed_flops):
        flops, columns = flops * chip.mixed_flops // chip.half_flops, columns // 2
    return depth, columns, 2 * depth * columns // flops


def multiply_cycles(
    product: Product, chip: Chip, groups: Any, rows: Any, depth: Any, columns: Any
) -> Any:
    """For one tile's piece, on the matrix unit or, if the blocks would be mostly empty, without."""
    overheads = chip.overheads
    block_depth, block_columns, row_cycles = _block(product, chip)
    refill = overheads.float_pass if product.width >= 4 else overheads.half_pass
    padded_rows = ceiling(rows, chip.workers) * chip.workers
    passes = groups * product.taps * ceiling(depth, block_depth) * ceiling(columns, block_columns)
    matrix = overheads.vertex + passes * (row_cycles * padded_rows + refill)
    vectors = groups * product.taps * padded_rows * depth * columns * product.width / LOAD_BYTES
    return np.minimum(matrix, overheads.vertex + refill + 2 * vectors)


def _splits(pieces: int, tiles: int) -> NDArray:
    """The ways to split that many pieces, leaving out those that make no part smaller."""
    sizes = ceiling(pieces, np.arange(1, min(pieces, tiles) + 1))
    return np.unique(ceiling(pieces, sizes))


def _candidates(product: Product, chip: Chip, depth: int, columns: int) -> NDArray:
    """Splits of groups, rows, depth and columns. The rows take what tiles are left, or fewer."""
    splits = np.ones((0, 1), np.int64)
    for pieces in (product.groups, depth, columns):
        choices = _splits(pieces, chip.tiles)
        old, new = np.nonzero(np.outer(splits.prod(0), choices) <= chip.tiles)
        splits = np.vstack([splits[:, old], choices[new]])
    most = np.minimum(chip.tiles // splits.prod(0), ceiling(product.rows, chip.workers))
    rows = np.concatenate([most, np.ones_like(most)])
    return np.insert(np.tile(splits, 2), 1, ceiling(product.rows, ceiling(product.rows, rows)), 0)


def _search(
    product: Product, chip: Chip, rounds: int, serial_depth: bool, cap: float
) -> Partition | None:
    overheads = chip.overheads
    block_depth, block_columns, _ = _block(product, chip)
    blocks = [ceiling(product.depth, block_depth), ceiling(product.columns, block_columns)]
    if rounds > blocks[not serial_depth]:
        return None
    blocks[not serial_depth] = ceiling(blocks[not serial_depth], rounds)
    splits = _candidates(product, chip, *blocks)
    groups, rows = ceiling(product.groups, splits[0]), ceiling(product.rows, splits[1])
    depth = np.minimum(ceiling(blocks[0], splits[2]) * block_depth, product.depth)
    columns = np.minimum(ceiling(blocks[1], splits[3]) * block_columns, product.columns)

    reach = rows.astype(float)
    if product.spatial:
        halo = product.taps ** (1 / product.spatial) - 1
        reach = (rows ** (1 / product.spatial) + halo) ** product.spatial
    streamed = groups * reach * depth * product.width
    held = groups * depth * product.taps * columns * product.width
    held = np.where(product.resident & (splits[1] == 1), 0, held)
    # Neighbouring tiles differ in their rows or in their columns, and so share one operand.
    shared = np.maximum(streamed * (splits[3] > 1), held * (splits[1] > 1))
    received = streamed + held - shared * chip.pairs_share_exchange / 2
    partials = groups * rows * columns * product.partial_width
    temporary = np.maximum(streamed + held, partials * (splits[2] > 1)) + partials

    rate = chip.exchange_bytes_per_cycle * overheads.exchange_efficiency
    multiply = multiply_cycles(product, chip, groups, rows, depth, columns)
    summing = chip.sync_cycles + overheads.launch + partials / rate + partials / LOAD_BYTES
    cycles = chip.sync_cycles + received / rate + overheads.setup + multiply
    if rounds > 1:
        cycles += overheads.launch + partials / LOAD_BYTES
    cycles = cycles * rounds + summing * (splits[2] > 1) * (1 if serial_depth else rounds)
    best = int(np.where(temporary <= cap, cycles, np.inf).argmin())
    if temporary[best] > cap:
        return None
    ways = (int(x) for x in splits[:, best])
    costs = (int(np.ceil(x[best])) for x in (received, multiply, partials, temporary))
    return Partition(*ways, rounds, serial_depth, *costs, float(cycles[best]))  # type: ignore[call-arg, arg-type]


@lru_cache(maxsize=4096)
def partition(product: Product, chip: Chip, proportion: float) -> Partition:
    """The fastest plan whose temporaries take at most that share of a tile.

    As in PopLibs, the cap doubles until there is such a plan, and is dropped beyond two tiles.
    """
    cap = proportion * chip.tile_bytes if proportion <= 2 else np.inf
    found: list[Partition] = []
    for rounds in _SERIAL_SPLITS:
        # Further rounds only add overhead once the cap no longer binds.
        if found and (found[0].temporary_bytes < cap / 2 or rounds > 4 * found[0].rounds):
            break
        axes = (False, True) if rounds > 1 else (False,)
        found += filter(None, (_search(product, chip, rounds, axis, cap) for axis in axes))
    if not found:
        return partition(product, chip, 2 * proportion)
    return min(found, key=lambda each: each.cycles)


def fan_ins(contributions: int, outputs: int, tiles: int) -> list[int]:
    """How many partial results are added at each stage of a reduction across tiles."""
    if contributions <= 1:
        return []
    if contributions <= 64 or 4 * outputs > tiles:
        return [contributions]
    first = max(isqrt(contributions), ceiling(contributions * outputs, tiles))
    return [first, ceiling(contributions, first)]
