"""Lowers the primitives that read or write at computed positions, or that write in order."""

from __future__ import annotations

from math import prod

import numpy as np

from popart import primitives as p
from popart.plugin import INT64, Shape
from popart_devices.cpu.expressions import Access, Expression, apply, constant, load
from popart_devices.cpu.lowering.blocks import Block, uniform
from popart_devices.cpu.lowering.tensors import Axis, Tensor, innermost
from popart_devices.cpu.nests import Nest, Store


def _indexed(table: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, Tensor, int]:
    """Both in the shape of the result, the indices clamped, and the table's stride on `axis`."""
    axes = table.axes
    jump = sum(table.access.strides[each] for each in table.axes_of([axis]))
    axes[axis] = [Axis(indices.shape[axis], None)]
    rows = table.viewed(axes)
    above_zero = apply(p.MAXIMUM, indices.expression, constant(0, INT64))
    clamped = apply(p.MINIMUM, above_zero, constant(table.shape[axis] - 1, INT64))
    return rows, Tensor(indices.dimensions, clamped).broadcast(rows.shape), jump


def _element(access: Access, jump: int, index: Expression) -> Expression:
    return load(access._replace(jump=jump), index) if jump else load(access)


def gather(block: Block, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`table` is a plain load."""
    if len(table.dimensions[axis]) > 1:
        table = block.store_plainly(table)
    rows, indices, jump = _indexed(table, indices, axis)
    rows, indices = block.align([rows, indices])
    return Tensor(rows.dimensions, _element(rows.access, jump, indices.expression))


def scatter(
    block: Block,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int,
    combine: p.Primitive | None,
) -> Tensor:
    result = block.store_plainly(x)
    if 0 in updates.shape:
        return result
    rows, indices, jump = _indexed(result, indices, axis)
    updates, indices = block.align([updates, indices])
    rows = rows.refined(updates.dimensions)
    value, index = updates.expression, indices.expression
    if combine:
        value = apply(combine, _element(rows.access, jump, index), value)
    store = Store(rows.access._replace(jump=jump), value, index if jump else None)
    vector = innermost(rows.sizes, rows.access)
    if vector is not None and 0 < jump < rows.access.strides[vector]:
        vector = None  # Lanes across rows would each touch another cache line.
    block.add(Nest(rows.sizes, (store,), vector, serial=rows.axes_of([axis]), overwrites=True))
    return result


def scan(block: Block, x: Tensor, combine: p.Primitive, axis: int) -> Tensor:
    if x.shape[axis] == 1:
        return x
    order = list(x.dimension_order())
    if order[-1] == axis and prod(x.shape) >= 4 * x.shape[axis]:
        # Two transposes cost less than a scalar chain of dependent additions.
        order[-2:] = axis, order[-2]
    result = block.store_plainly(x, order)
    shape = tuple(size - (dimension == axis) for dimension, size in enumerate(x.shape))
    ones, second = (1,) * len(shape), tuple(int(i == axis) for i in range(len(shape)))
    earlier, later = result.slice((0,) * len(shape), ones, shape), result.slice(second, ones, shape)
    assert earlier is not None
    assert later is not None
    store = Store(later.access, apply(combine, earlier.expression, later.expression))
    serial, vector = later.axes_of([axis]), innermost(later.sizes, later.access)
    vector = None if vector in serial else vector
    block.add(Nest(later.sizes, (store,), vector, serial=serial, overwrites=True))
    return result


def overlap_add(block: Block, x: Tensor, shape: Shape, strides: Shape, dilations: Shape) -> Tensor:
    """One pass for each position within the window."""
    rank, dtype = len(shape), x.expression.dtype
    if any(len(each) > 1 for each in x.dimensions[rank:]):
        x = block.store_plainly(x)
    order = [dimension for dimension in x.dimension_order() if dimension < rank]
    result = block.store_plainly(uniform(constant(0, dtype), shape), order)
    sizes, counts = x.shape[rank:], x.shape[rank - len(strides) : rank]
    places = result.windows(counts, sizes, strides, dilations)
    assert places is not None
    for tap in np.ndindex(sizes):
        box = (0,) * rank + tap, (1,) * len(x.shape), x.shape[:rank] + (1,) * len(tap)
        place, term = places.slice(*box), x.slice(*box)
        assert place is not None
        assert term is not None
        place, term = block.align([place, term])
        total = Tensor(place.dimensions, apply(p.ADD, place.expression, term.expression))
        block.copy(place, total, overwrites=True)
    return result
