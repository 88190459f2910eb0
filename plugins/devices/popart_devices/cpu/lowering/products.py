"""Lowers a contraction: chooses the axis for the vector lanes, and so the result's layout."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod

from popart import primitives as p
from popart.plugin import Shape, is_float
from popart_devices.cpu.expressions import Access, apply, expression, load
from popart_devices.cpu.lowering.blocks import Block
from popart_devices.cpu.lowering.tensors import (
    Axis,
    Tensor,
    common_dimensions,
    dense_strides,
    innermost,
)
from popart_devices.cpu.lowering.wishes import Wish
from popart_devices.cpu.nests import Nest, Store, memory_order
from popart_devices.cpu.target import CACHE_LINE

# Cycles for each element that has to be transposed, and that has to be gathered one by one.
_TRANSPOSE_CYCLES = 0.25
_GATHER_CYCLES = 2.0


def contract(
    block: Block,
    operands: Sequence[Tensor],
    left: Shape,
    right: Shape,
    result: Shape,
    wish: Wish | None,
) -> Tensor:
    """`operands` are plain loads."""
    labels = (*result, *(label for label in left if label not in result))
    extents = dict(zip((*left, *right), (*operands[0].shape, *operands[1].shape), strict=True))

    def spread(operand: Tensor, own: Shape) -> Tensor:
        axes = dict(zip(own, operand.axes, strict=True))
        return operand.viewed([axes.get(x, [Axis(extents[x], None)]) for x in labels])

    pair = [spread(operands[0], left), spread(operands[1], right)]
    if common_dimensions(pair) is None:
        pair[1] = spread(block.store_plainly(operands[1]), right)
    first, second = block.align(pair)
    sizes, dtype = first.sizes, first.expression.dtype
    summed = tuple(range(len(result), len(labels)))
    reduced = first.axes_of(summed)

    def in_order(dimensions: Sequence[int]) -> list[int]:
        return [axis for each in dimensions for axis in sorted(first.axes_of([each]))]

    order = in_order(wish.order if wish else range(len(result)))
    preferred = (order if wish and wish.firm else in_order(range(len(result))))[-1:]
    lanes = block.target.lanes(dtype)
    choice = None
    if reduced and is_float(dtype):
        fixed = [x.access for x in (first, second) if _is_hoisted(block, x)]
        choice = _choose(sizes, reduced, first.access, second.access, preferred, lanes, fixed)
    if choice is None:
        terms = Tensor(first.dimensions, apply(p.MULTIPLY, first.expression, second.expression))
        total = block.reduce(terms, p.ADD, summed) if reduced else terms
        return total.viewed(total.axes[: len(result)])

    vector, rows, columns = choice
    columns = _hoisted(block, Tensor(first.dimensions, load(columns)), vector)
    if order[-1] != vector:
        order.sort(key=lambda axis: not rows.strides[axis])
        order.sort(key=lambda axis: axis == vector)
    buffer = block.buffer(dtype, prod(sizes[axis] for axis in order))
    access = Access(buffer, 0, dense_strides(sizes, order))
    value = expression("product", dtype, [load(rows), load(columns)])
    block.add(Nest(sizes, (Store(access, value),), vector, reduced))
    return Tensor(first.dimensions, load(access)).viewed(first.axes[: len(result)]).merged()


def _choose(
    sizes: Shape,
    reduced: frozenset[int],
    first: Access,
    second: Access,
    preferred: list[int],
    lanes: int,
    fixed: list[Access],
) -> tuple[int, Access, Access] | None:
    """The vector axis, the operand that gives the rows of a tile and the one for its columns.

    None means that lanes do best along a summed axis, as in a plain reduction. The `fixed`
    operands are laid out outside a loop, which costs next to nothing.
    """
    points = prod(sizes)
    outputs = points // prod(sizes[axis] for axis in reduced)

    def run_length(axis: int, *operands: Access) -> int:
        """The axis's size, with those of the axes that continue it in all the operands."""
        size = sizes[axis]
        for other in reversed(memory_order(sizes, operands[-1].strides)):
            alike = other != axis and (other in reduced) == (axis in reduced)
            if alike and all(x.strides[other] == x.strides[axis] * size for x in operands):
                size *= sizes[other]
        return size

    def vectors(size: int) -> float:
        return points / size * ceil(size / lanes)

    best, least = None, float("inf")
    for axis in range(len(sizes)):
        for rows, columns in (first, second), (second, first):
            size = run_length(axis, rows, columns)
            if axis in reduced:
                if rows.strides[axis] == columns.strides[axis] == 1:
                    cycles = vectors(size) + 8 * outputs
                    best, least = (None, cycles) if cycles < least else (best, least)
                continue
            if not columns.strides[axis] or rows.strides[axis] not in (0, 1):
                continue
            shared = [n for i, n in enumerate(sizes) if i not in reduced and not columns.strides[i]]
            # Two multiply-adds or two loads in a cycle: with few rows the loads are the limit.
            cycles = vectors(size) * (0.5 + 0.5 / prod(shared) + 0.25 * rows.strides[axis])
            if columns.strides[axis] != 1 and columns not in fixed:
                source = innermost(sizes, columns)
                turnable = source is not None and abs(columns.strides[source]) == 1
                each = _TRANSPOSE_CYCLES if turnable else _GATHER_CYCLES
                cycles += points / prod(shared) * each
            if [axis] != preferred:
                # An unusual layout also costs later kernels more than the one transpose.
                cycles = 1.06 * cycles + outputs * 2 * _TRANSPOSE_CYCLES
            if cycles < least:
                best, least = (axis, rows, columns), cycles
    return best


def _is_hoisted(block: Block, operand: Tensor) -> bool:
    # Overlapping windows would grow by being copied.
    read = prod(n for n, step in zip(operand.sizes, operand.access.strides, strict=True) if step)
    return block.outermost_for(operand) is not block and read <= operand.access.buffer.size


def _hoisted(block: Block, columns: Tensor, vector: int) -> Access:
    """Inside a loop, an operand that does not change is laid out once, before the loop."""
    outer, access, sizes = block.outermost_for(columns), columns.access, columns.sizes
    if not _is_hoisted(block, columns):
        return access
    moving = [axis for axis in memory_order(sizes, access.strides) if access.strides[axis]]
    moving.sort(key=lambda axis: axis == vector)
    # An odd number of cache lines in a row spreads the rows over all the sets of the cache.
    line = CACHE_LINE // access.buffer.dtype.itemsize
    row = (ceil(sizes[vector] / line) | 1) * line
    padded = tuple(row if i == vector else n if i in moving else 1 for i, n in enumerate(sizes))
    copy = Access(outer.buffer(access.buffer.dtype, prod(padded)), 0, dense_strides(padded, moving))
    box = tuple(size if axis in moving else 1 for axis, size in enumerate(sizes))
    outer.add(Nest(box, (Store(copy, columns.expression),), vector))
    return copy
