"""Cuts a nest into tiles: to share it among threads, and to keep long sums accurate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import ceil, prod
from typing import NamedTuple

from popart import primitives as p
from popart.plugin import Shape
from popart_devices.cpu.expressions import (
    Access,
    Buffer,
    Expression,
    expression,
    load,
    rewrite,
)
from popart_devices.cpu.lowering.tensors import dense_strides
from popart_devices.cpu.nests import Nest, Store
from popart_devices.cpu.scheduling.costs import REMOTE_BYTES_PER_CYCLE, Costs
from popart_devices.cpu.target import Target


class Tile(NamedTuple):
    starts: Shape
    sizes: Shape


@dataclass(frozen=True)
class Tiled:
    nest: Nest
    steps: Shape
    partials: frozenset[Buffer] = frozenset()
    """Buffers with one layer for each tile along the reduced axes."""

    def tiles(self) -> Iterator[Tile]:
        extents = list(zip(self.nest.sizes, self.steps, strict=True))
        for starts in product(*(range(0, size, step) for size, step in extents)):
            sizes = (min(step, size - at) for at, (size, step) in zip(starts, extents, strict=True))
            yield Tile(starts, tuple(sizes))

    def accesses(self, tile: Tile) -> list[Access]:
        """The nest's arguments, moved to the tile's corner."""
        layer, layers = 0, 1
        for axis in sorted(self.nest.reduced):
            count = ceil(self.nest.sizes[axis] / self.steps[axis])
            layer, layers = layer * count + tile.starts[axis] // self.steps[axis], layers * count
        moved = []
        for access in self.nest.arguments:
            offset = access.offset + sum(map(int.__mul__, tile.starts, access.strides))
            if access.buffer in self.partials:
                offset += layer * access.buffer.size // layers
            moved.append(access._replace(offset=offset))
        return moved


def _prime_factors(number: int) -> list[int]:
    factors, factor = [], 2
    while number > 1:
        while number % factor == 0:
            factors.append(factor)
            number //= factor
        factor += 1
    return factors[::-1]


def _shortened(nest: Nest, steps: Shape, axis: int, parts: int, target: Target) -> Shape:
    unit = target.lanes(nest.widest) if axis == nest.vector else 1
    step = min(steps[axis], ceil(steps[axis] / unit / parts) * unit)
    return (*steps[:axis], step, *steps[axis + 1 :])


def share(nest: Nest, costs: Costs) -> Shape:
    """The size of the tiles with which the threads finish soonest."""

    handover = costs.target.handover_cycles

    def time(steps: Shape) -> float:
        total = costs.cycles(nest, steps) + costs.remote_cycles(nest, steps)
        if any(steps[axis] < nest.sizes[axis] for axis in nest.reduced):
            total += handover / 2 + nest.result_bytes / REMOTE_BYTES_PER_CYCLE
        return total + handover * (steps != nest.sizes)

    # Of two equal cuts, the one that gives each thread whole rows suits later nests better.
    free = [axis for axis in range(len(nest.sizes)) if axis not in nest.serial]
    free.sort(key=lambda axis: -abs(nest.writes[0].strides[axis]))
    best = steps = nest.sizes
    worthwhile = int(time(steps) // handover)
    for parts in _prime_factors(min(costs.threads, worthwhile)) if free else ():
        steps = min((_shortened(nest, steps, axis, parts, costs.target) for axis in free), key=time)
        best = min(best, steps, key=time)
    return best


def sum_parts(nest: Nest, sizes: Shape, target: Target) -> int:
    """Into how many parts a tile's sums have to be cut to stay accurate."""
    if not any(x.kind == "reduce" and x.primitive is p.ADD for x in nest.nodes):
        return 1
    lanes = target.lanes(nest.widest) if nest.vector in nest.reduced else 1
    return ceil(prod(sizes[axis] for axis in nest.reduced) / lanes / target.longest_sum)


def _bound_sums(nest: Nest, steps: Shape, target: Target, whole: int | None) -> Shape:
    for axis in sorted(nest.reduced):
        shorter = _shortened(nest, steps, axis, sum_parts(nest, steps, target), target)
        if axis == whole:
            # A divisor, so that no tile lies across two of the caller's.
            sizes = range(shorter[axis], steps[axis] + 1)
            step = next(size for size in sizes if steps[axis] % size == 0)
            shorter = (*steps[:axis], step, *steps[axis + 1 :])
        steps = shorter
    return steps


def tile(
    nest: Nest, steps: Shape, target: Target, *, whole: int | None = None
) -> tuple[Tiled, Nest | None]:
    """Cut into tiles of at most `steps`, which along the axis `whole` divide `steps`.

    If that cuts a reduced axis, the nest that combines the partial results comes back too.
    """
    steps = _bound_sums(nest, steps, target, whole)
    layers = prod(ceil(nest.sizes[axis] / steps[axis]) for axis in nest.reduced)
    if layers == 1:
        return Tiled(nest, steps), None
    kept = [axis for axis in range(len(steps)) if axis not in nest.reduced]
    kept.sort(key=lambda axis: axis == nest.vector)
    size, strides = prod(nest.sizes[axis] for axis in kept), dense_strides(nest.sizes, kept)
    partials = {
        node: Access(Buffer(node.dtype, layers * size), 0, strides)
        for node in nest.nodes
        if node.kind in ("reduce", "product")
    }
    inner = [store for store in nest.stores if nest.is_inner(store.access)]
    first = replace(nest, stores=(*inner, *(Store(to, node) for node, to in partials.items())))
    outer = tuple(store for store in nest.stores if store not in inner)
    tiled = Tiled(first, steps, frozenset(access.buffer for access in partials.values()))
    if not outer:
        return tiled, None

    # The second nest has one reduced axis, in front, which runs over the layers.
    axes = [(None, 0), *((axis, 1) for axis in kept)]

    def from_partials(node: Expression) -> Expression | Access | None:
        if node not in partials:
            return node.access and node.access.remap(axes)
        layered = partials[node]._replace(strides=(size, *(strides[axis] for axis in kept)))
        return expression("reduce", node.dtype, [load(layered)], node.primitive or p.ADD)

    values = rewrite([store.value for store in outer], from_partials)
    second = Nest(
        (layers, *(nest.sizes[axis] for axis in kept)),
        tuple(Store(x.access.remap(axes), value) for x, value in zip(outer, values, strict=True)),
        vector=len(kept),
        reduced=frozenset([0]),
        serial=frozenset([0]),
        origins=nest.origins,
    )
    return tiled, second.simplified()
