"""Code for elementwise nests, reductions and copies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from popart import primitives as p
from popart.plugin import Shape
from popart_devices.cpu.codegen import arithmetic
from popart_devices.cpu.codegen.builder import Value, Variable
from popart_devices.cpu.codegen.cursor import Cursor
from popart_devices.cpu.expressions import Expression, cost
from popart_devices.cpu.nests import Nest, Store

# From this many instructions on, an expression is bound by latency unless it is interleaved.
_LONG_CHAIN = 24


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
        return
    vector, length = nest.vector, 1 if nest.vector is None else sizes[nest.vector]
    others = [axis for axis in range(len(sizes)) if axis != vector]
    reduced = [axis for axis in others if axis in nest.reduced]
    reductions = [node for node in nest.nodes if node.kind == "reduce"]
    inner = [store for store in nest.stores if nest.is_inner(store.access)]
    outer = [store for store in nest.stores if store not in inner]
    # Several vectors at a time hide the latency of accumulating, and the cost of the loop.
    work = cost(nest.nodes) + len(nest.arguments)
    unroll = (4 if work <= 16 else 2 if work <= 40 else 1) if reductions else 2 if work <= 6 else 1
    if cost(nest.nodes) >= _LONG_CHAIN and cursor.lanes > 1:
        # LLVM splits a wider vector into independent instructions, which overlap their latencies.
        factor = next((n for n in (4, 2) if length >= n * cursor.lanes), 1)
        cursor, unroll = replace(cursor, lanes=factor * cursor.lanes), 1
    step = cursor.lanes * min(unroll, -(-length // cursor.lanes))

    def start(count: int) -> list[list[Variable]]:
        identities = [_identity(cursor, node) for node in reductions]
        return [list(map(cursor.builder.variable, identities)) for _ in range(count)]

    def accumulate(place: Cursor, count: int, totals: list[list[Variable]]) -> None:
        evaluators = list(map(Evaluator, place.vectors(count)))
        for evaluate, variables in zip(evaluators, totals, strict=False):
            for node, total in zip(reductions, variables, strict=True):
                term = evaluate(node.operands[0]).splat(place.lanes)
                if vector in nest.reduced and evaluate.cursor.count < place.lanes:
                    term = evaluate.cursor.mask.select(term, total.initial)
                total.set(_combine(node, total.get(), term))
        store_all(evaluators, inner)

    for row in cursor.sweep([axis for axis in others if axis not in reduced], sizes):
        if vector in nest.reduced:
            totals = start(step // cursor.lanes)
            for place in row.sweep(reduced, sizes):
                for block, count in place.blocks(vector, length, step):
                    accumulate(block, count, totals)
            results = map(_across_lanes, reductions, zip(*totals, strict=True))
            store_all([Evaluator(row, dict(zip(reductions, results, strict=True)))], outer)
            continue
        for block, count in row.blocks(vector, length, step):
            places = block.vectors(count)
            totals = start(len(places))
            if reductions or inner:
                for place in block.sweep(reduced, sizes):
                    accumulate(place, count, totals)
            known = [{x: y.get() for x, y in zip(reductions, each, strict=True)} for each in totals]
            store_all(list(map(Evaluator, places, known)), outer)


def _identity(cursor: Cursor, node: Expression) -> Value:
    assert node.primitive is not None
    return cursor.builder.constant(
        p.identity_of(node.primitive, node.dtype), node.dtype, cursor.lanes
    )


def _combine(node: Expression, x: Value, y: Value) -> Value:
    assert node.primitive is not None
    return arithmetic.apply(node.primitive, [x, y], node.dtype)


def _across_lanes(node: Expression, partials: Sequence[Variable]) -> Value:
    total = reduce(lambda x, y: _combine(node, x, y), [each.get() for each in partials])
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
