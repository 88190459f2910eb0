"""Code for elementwise nests, reductions and copies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from math import ceil
from operator import mul

from popart import primitives as p
from popart.plugin import Shape
from popart_devices.cpu.codegen import arithmetic
from popart_devices.cpu.codegen.blocking import block_of
from popart_devices.cpu.codegen.builder import Value, Variable
from popart_devices.cpu.codegen.cursor import Cursor
from popart_devices.cpu.expressions import Expression, cost
from popart_devices.cpu.nests import Nest, Store

# From this many instructions on, an expression is bound by latency unless it is interleaved.
_LONG_CHAIN = 24
_BATCH_OF_TERMS = 256


class Evaluator:
    """Computes expressions at one position, each of them once."""

    def __init__(self, cursor: Cursor, known: Mapping[Expression, Value] | None = None) -> None:
        self.cursor = cursor
        self._values = dict(known or {})

    def __call__(self, node: Expression) -> Value:
        if node not in self._values:
            operands = list(map(self, node.operands))
            if node.access:
                value = self.cursor.load(node.access, *operands)
            elif node.primitive:
                value = arithmetic.apply(node.primitive, operands, node.dtype)
            else:
                value = self.cursor.builder.from_bytes(node.value, node.dtype)
            self._values[node] = value
        return self._values[node]


def store_all(evaluators: Sequence[Evaluator], stores: Sequence[Store]) -> None:
    """Every load comes before any store, which lets a nest overwrite what it reads."""
    pending = [
        (
            evaluate.cursor,
            store.access,
            evaluate(store.value),
            evaluate(store.at) if store.at else None,
        )
        for evaluate in evaluators
        for store in stores
    ]
    for cursor, access, value, index in pending:
        cursor.store(access, value, index)


def emit_nest(nest: Nest, sizes: Shape, cursor: Cursor) -> None:
    """Emit `nest`, which holds no product, over a box of `sizes` that starts at `cursor`."""
    if (across := nest.transposed_axis) is not None and cursor.lanes > 1:
        _transpose(nest, sizes, cursor, across)
    else:
        _Loops(nest, sizes, cursor).emit()


class _Loops:
    """The kept axes run outermost, so that reductions accumulate in registers."""

    def __init__(self, nest: Nest, sizes: Shape, cursor: Cursor) -> None:
        self.nest, self.sizes = nest, sizes
        self.length = 1 if nest.vector is None else sizes[nest.vector]
        self.reductions = [node for node in nest.nodes if node.kind == "reduce"]
        self.inner = [store for store in nest.stores if nest.is_inner(store.access)]
        self.outer = [store for store in nest.stores if store not in self.inner]
        # Several vectors at a time hide the latency of accumulating, and the cost of the loop.
        work = cost(nest.nodes) + len(nest.arguments)
        unroll = (4 if work <= 16 else 2) if self.reductions else 2 if work <= 6 else 1
        if cost(nest.nodes) >= _LONG_CHAIN and cursor.lanes > 1:
            # LLVM splits a wider vector into independent instructions, whose latencies overlap.
            factor = next((n for n in (4, 2) if self.length >= n * cursor.lanes), 1)
            cursor, unroll = replace(cursor, lanes=factor * cursor.lanes), 1
        self.cursor = cursor
        self.step = cursor.lanes * min(unroll, ceil(self.length / cursor.lanes))

    def emit(self) -> None:
        nest, vector = self.nest, self.nest.vector
        kept = [axis for axis in range(len(self.sizes)) if axis not in (vector, *nest.reduced)]
        for row in self.cursor.sweep(kept, self.sizes):
            if vector in nest.reduced:
                partials = zip(*self._reduce(row, self.step), strict=True)
                results = map(_across_lanes, self.reductions, partials)
                store_all(
                    [Evaluator(row, dict(zip(self.reductions, results, strict=True)))], self.outer
                )
                continue
            for block, count in row.blocks(vector, self.length, self.step):
                known = [
                    dict(zip(self.reductions, x, strict=True)) for x in self._reduce(block, count)
                ]
                store_all(list(map(Evaluator, block.vectors(count), known)), self.outer)

    def _reduce(self, start: Cursor, count: int) -> list[list[Value]]:
        """Loop over the reduced axes. Returns each reduction for each of the vectors in `count`."""
        vector, lanes = self.nest.vector, start.lanes
        axes = sorted(self.nest.reduced, key=lambda axis: (axis == vector, axis))
        # Long sums go in batches, because rounding errors grow with the terms added in sequence.
        units = [self.step if axis == vector else 1 for axis in axes]
        turns = [ceil(self.sizes[axis] / unit) for axis, unit in zip(axes, units, strict=True)]
        is_sum = any(node.primitive is p.ADD for node in self.reductions)
        batch = block_of(turns, _BATCH_OF_TERMS) if is_sum else tuple(turns)
        is_batched = batch != tuple(turns)

        def accumulators() -> list[list[Variable]]:
            identities = [_identity(start, node) for node in self.reductions]
            return [list(map(start.builder.variable, identities)) for _ in range(0, count, lanes)]

        totals = accumulators()
        for corner, extents in start.boxes(axes, self.sizes, tuple(map(mul, batch, units))):
            sums = accumulators() if is_batched else totals
            box = tuple(extents.get(axis, 1) for axis in range(len(self.sizes)))
            for place in corner.sweep([axis for axis in axes if axis != vector], box):
                if vector in extents:
                    for block, length in place.blocks(vector, box[vector], self.step):
                        self._accumulate(block.vectors(length), sums)
                else:
                    self._accumulate(place.vectors(count), sums)
            for wholes, parts in zip(totals, sums, strict=True) if is_batched else ():
                for node, total, part in zip(self.reductions, wholes, parts, strict=True):
                    total.set(_combine(node, total.get(), part.get()))
        return [[total.get() for total in each] for each in totals]

    def _accumulate(self, places: list[Cursor], totals: list[list[Variable]]) -> None:
        evaluators = list(map(Evaluator, places))
        for place, evaluate, variables in zip(places, evaluators, totals, strict=False):
            for node, total in zip(self.reductions, variables, strict=True):
                term = evaluate(node.operands[0]).splat(place.lanes)
                if self.nest.vector in self.nest.reduced and place.count < place.lanes:
                    term = place.mask.select(term, total.initial)
                total.set(_combine(node, total.get(), term))
        store_all(evaluators, self.inner)


def _identity(cursor: Cursor, node: Expression) -> Value:
    assert node.primitive is not None
    return cursor.builder.constant(
        p.identity_of(node.primitive, node.dtype), node.dtype, cursor.lanes
    )


def _combine(node: Expression, x: Value, y: Value) -> Value:
    assert node.primitive is not None
    return arithmetic.apply(node.primitive, [x, y], node.dtype)


def _across_lanes(node: Expression, partials: Sequence[Value]) -> Value:
    total = reduce(lambda x, y: _combine(node, x, y), partials)
    while total.lanes > 2:
        half = total.lanes // 2
        low, high = (total.shuffle(total, range(at, at + half)) for at in (0, half))
        total = _combine(node, low, high)
    return _combine(node, total.lane(0), total.lane(1)) if total.lanes == 2 else total


def _transpose(nest: Nest, sizes: Shape, cursor: Cursor, across: int) -> None:
    """Copy square blocks, turning each in registers."""
    assert nest.vector is not None
    [source], [destination], lanes = nest.reads, nest.writes, cursor.lanes
    others = [axis for axis in range(len(sizes)) if axis not in (nest.vector, across)]
    for plane in cursor.sweep(others, sizes):
        for strip, height in plane.blocks(across, sizes[across], lanes):
            for corner, width in strip.blocks(nest.vector, sizes[nest.vector], lanes):
                reader = replace(corner, vector=across, count=height)
                rows = [reader.moved(nest.vector, row).load(source) for row in range(width)]
                rows += [rows[0].like(0)] * (lanes - width)
                for row, value in enumerate(_turn(rows)[:height]):
                    replace(corner.moved(across, row), count=width).store(destination, value)


def _turn(rows: list[Value]) -> list[Value]:
    """Swap the off-diagonal halves, then quarters, and so on."""
    lanes, span = len(rows), len(rows) // 2
    while span:
        low = [lane + (lanes - span if lane & span else 0) for lane in range(lanes)]
        high = [lane + (lanes if lane & span else span) for lane in range(lanes)]
        rows = [
            rows[i & ~span].shuffle(rows[i | span], high if i & span else low) for i in range(lanes)
        ]
        span //= 2
    return rows
