"""Merges two nests that visit the same elements into one, which passes values in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from popart_devices.cpu.expressions import Access, Expression, rewrite
from popart_devices.cpu.lowering.tensors import common_axes
from popart_devices.cpu.nests import Nest, Store

# Past these, a kernel runs out of registers and takes long to compile.
_MOST_NODES = 160
_MOST_ACCESSES = 32


def merge(first: Nest, second: Nest, shared: Access, again: Access) -> Nest | None:
    """One nest that does `first` and then `second`, if there is one.

    `shared` in `first` and `again` in `second` must reach the same elements, each once. They
    decide which axes of the two nests correspond.
    """
    if second.product or any(x.jump for x in (shared, again, *first.writes, *second.writes)):
        return None
    if first.serial or second.serial:
        return None
    if len(first.nodes) + len(second.nodes) > _MOST_NODES or shared.offset != again.offset:
        return None
    follows_reduction = bool(first.reduced) and not first.is_inner(shared)
    if (follows_reduction and second.reduced) or (first.product and not follows_reduction):
        return None
    aligned = _align(
        first, second, shared, again, first.reduced if follows_reduction else frozenset()
    )
    if aligned is None:
        return None
    first, second = aligned
    if first.reduced and second.reduced and first.reduced != second.reduced:
        return None
    if first.vector != second.vector and not (follows_reduction and first.vector in first.reduced):
        return None
    # A transpose has a kernel of its own, far faster than the gathers that merging would take.
    if first.transposed_axis is not None or second.transposed_axis is not None:
        return None

    written = {store.access: store.value for store in first.stores}
    produced = {access.buffer for access in written}
    for access in second.reads:
        is_ready = follows_reduction != (not first.reduced or first.is_inner(access))
        if access.buffer in produced and not (access in written and is_ready):
            return None
    for access in second.writes:
        # Overwriting is safe only at the very element that this point has read.
        if any(x.buffer is access.buffer and x != access for x in first.reads):
            return None
        if second.overwrites and access.buffer in produced:
            return None

    def forwarded(node: Expression) -> Expression | None:
        return written.get(node.access) if node.access else None

    values = rewrite([store.value for store in second.stores], forwarded)
    merged = replace(
        first,
        stores=(*first.stores, *map(Store, second.writes, values)),
        reduced=first.reduced | second.reduced,
        overwrites=first.overwrites or second.overwrites,
        origins=tuple(dict.fromkeys(first.origins + second.origins)),
    )
    return merged.simplified() if len(merged.arguments) <= _MOST_ACCESSES else None


def _runs(nest: Nest, access: Access, axes: Sequence[int]) -> list[tuple[int, list[int]]] | None:
    """The stretches of memory with one stride that `access` walks, each with its axes.

    None if it could reach an element twice.
    """
    runs: list[tuple[int, list[int]]] = []
    following, reach = 0, 0
    for axis in sorted(axes, key=lambda axis: access.strides[axis]):
        stride = access.strides[axis]
        if stride <= reach:
            return None
        if stride == following:
            runs[-1][1].insert(0, axis)
        else:
            runs.append((stride, [axis]))
        following, reach = stride * nest.sizes[axis], reach + stride * (nest.sizes[axis] - 1)
    return runs[::-1]


def _align(
    first: Nest, second: Nest, shared: Access, again: Access, apart: frozenset[int]
) -> tuple[Nest, Nest] | None:
    """Both nests over one set of axes. `apart` are axes of `first` that `second` does not have."""
    mine = _runs(first, shared, [axis for axis in range(len(first.sizes)) if axis not in apart])
    theirs = _runs(second, again, range(len(second.sizes)))
    if mine is None or theirs is None or [x for x, _ in mine] != [x for x, _ in theirs]:
        return None
    sizes = [first.sizes[axis] for axis in sorted(apart)]
    maps: list[list[tuple[int | None, int]]] = [
        [(axis, 1) for axis in sorted(apart)],
        [(None, 0)] * len(apart),
    ]
    for (_, own), (_, other) in zip(mine, theirs, strict=True):
        splits = tuple(first.sizes[x] for x in own), tuple(second.sizes[x] for x in other)
        common = common_axes(splits)
        if common is None or prod(splits[0]) != prod(splits[1]):
            return None
        sizes += common
        for mapping, axes, split in zip(maps, (own, other), splits, strict=True):
            parts = iter(common)
            for axis, remaining in zip(axes, split, strict=True):
                while remaining > 1:
                    remaining //= next(parts)
                    mapping.append((axis, remaining))
    return first.remapped(sizes, maps[0]), second.remapped(sizes, maps[1])
