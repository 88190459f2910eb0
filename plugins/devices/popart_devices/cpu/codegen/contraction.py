"""The one generator for sums of products: matmul, attention, recurrent cells and convolution.

A tile of the result stays in registers while the summed axes run. Each step loads a few vectors
of one operand, and multiplies them by one element, or one vector, of the other for each row.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from popart.plugin import INT64, Shape
from popart_devices.cpu.codegen.blocking import Blocking
from popart_devices.cpu.codegen.builder import Value
from popart_devices.cpu.codegen.cursor import Cursor
from popart_devices.cpu.codegen.loops import Evaluator, emit_nest, store_all
from popart_devices.cpu.codegen.maths import multiply_add
from popart_devices.cpu.expressions import Access, Buffer, Expression, constant, cost, load, rewrite
from popart_devices.cpu.lowering.tensors import dense_strides
from popart_devices.cpu.nests import Nest, Store
from popart_devices.cpu.target import CACHE_LINE

# An epilogue up to this long is repeated for each register; a longer one is a loop over the tile.
_UNROLLED_EPILOGUE = 8
_SMALLEST_PREFETCHED = 32 * 1024
_PREFETCH_DISTANCE = 8


class Contraction:
    """Scratch memory holds the packed panel, and after it the sums that wait for the epilogue."""

    def __init__(self, nest: Nest, sizes: Shape, blocking: Blocking) -> None:
        assert nest.vector is not None
        assert nest.product is not None
        self.nest, self.sizes, self.blocking = nest, sizes, blocking
        self.vector, self.product = nest.vector, nest.product
        self.left, self.right = nest.factors
        depth = dict(zip(blocking.summed, blocking.depth, strict=True))
        self.is_blocked = any(size < sizes[axis] for axis, size in depth.items())
        self.panel = self._scratch(depth if blocking.packs else {})
        rows = [sizes[axis] for axis in blocking.rows] if self.is_blocked else blocking.tile
        self.sums = self._scratch(dict(zip(blocking.rows, rows, strict=True)))
        self.scratch_bytes = self.panel.buffer.nbytes + self.sums.buffer.nbytes

    def _box(self, extents: Mapping[int, int]) -> Shape:
        return tuple(extents.get(axis, 1) for axis in range(len(self.sizes)))

    def _scratch(self, extents: Mapping[int, int]) -> Access:
        box = self._box({**extents, self.vector: self.blocking.width})
        strides = dense_strides(box, [*extents, self.vector])
        return Access(Buffer(self.product.dtype, prod(box)), 0, strides)

    def emit(self, cursor: Cursor, scratch: str) -> None:
        blocking, sizes = self.blocking, self.sizes
        sums_at = scratch, self.panel.buffer.nbytes
        for matrix in cursor.sweep(blocking.batch, sizes):
            for columns, width in matrix.blocks(self.vector, sizes[self.vector], blocking.width):
                whole = {**{axis: sizes[axis] for axis in blocking.rows}, self.vector: width}
                if self.is_blocked:
                    columns = columns.including(self.sums, *sums_at)
                    self._copy(self.sums, constant(0, self.product.dtype), whole, columns)
                for block, depth in columns.boxes(blocking.summed, sizes, blocking.depth):
                    if blocking.packs:
                        block = block.including(self.panel, scratch)
                        self._copy(
                            self.panel, load(self.right), {**depth, self.vector: width}, block
                        )
                    for corner, rows in block.boxes(blocking.rows, sizes, blocking.tile):
                        if not self.is_blocked:
                            corner = corner.including(self.sums, *sums_at)
                        self._tile(corner, rows, width, depth)
                if self.is_blocked:
                    self._epilogue_from_memory(whole, columns)

    def _copy(self, to: Access, value: Expression, extents: Mapping[int, int], at: Cursor) -> None:
        self._emit_over(Nest(self._box(extents), (Store(to, value),), self.vector), at)

    def _emit_over(self, nest: Nest, at: Cursor) -> None:
        # In a function of its own, or LLVM keeps its constants in the registers that a tile needs.
        with at.builder.outlined([at.pointer(access) for access in nest.arguments]) as builder:
            addresses = {
                x: (name, 0) for x, name in zip(nest.arguments, builder.parameters, strict=True)
            }
            emit_nest(nest, nest.sizes, Cursor(builder, addresses, at.vector, at.lanes))

    def _epilogue_from_memory(self, extents: Mapping[int, int], at: Cursor) -> None:
        values = rewrite(self.nest.roots, lambda x: load(self.sums) if x is self.product else None)
        stores = tuple(map(Store, self.nest.writes, values))
        self._emit_over(Nest(self._box(extents), stores, self.vector), at)

    def _tile(
        self, corner: Cursor, rows: dict[int, int], width: int, depth: dict[int, int]
    ) -> None:
        def places(start: Cursor) -> list[Cursor]:
            cursors = [start]
            for axis, size in rows.items():
                cursors = [each.moved(axis, row) for each in cursors for row in range(size)]
            return [vector for row in cursors for vector in row.vectors(width)]

        builder, results = corner.builder, places(corner)
        steps_taken = builder.variable(builder.constant(0, INT64))
        zero = builder.constant(0, self.product.dtype, corner.lanes)
        sums = [builder.variable(zero) for _ in results]
        right = self.panel if self.blocking.packs else self.right
        for step in corner.only([self.left, right]).sweep(list(depth), self._box(depth)):
            self._prefetch_rows(step, rows, depth)
            if rows and not self.is_blocked:
                self._prefetch_epilogue(
                    corner, rows, width, prod(depth.values()), steps_taken.get()
                )
                steps_taken.set(steps_taken.get() + 1)
            loaded: dict[tuple[Access, tuple[str, int]], Value] = {}
            for place, total in zip(places(step), sums, strict=True):
                keys = [(access, place.addresses[access]) for access in (right, self.left)]
                for key in keys:
                    if key not in loaded:
                        loaded[key] = place.load(key[0]).splat(place.lanes)
                total.set(multiply_add(loaded[keys[1]], loaded[keys[0]], total.get()))

        finished = [(place, total.get()) for place, total in zip(results, sums, strict=True)]
        if self.is_blocked:
            for place, value in finished:
                place.store(self.sums, place.load(self.sums) + value)
        elif cost(self.nest.nodes) + len(self.nest.arguments) - 2 <= _UNROLLED_EPILOGUE:
            for place, value in finished:
                store_all([Evaluator(place, {self.product: value})], self.nest.stores)
        else:
            for place, value in finished:
                place.store(self.sums, value)
            self._epilogue_from_memory({**rows, self.vector: width}, corner)

    def _prefetch_rows(self, step: Cursor, rows: dict[int, int], depth: dict[int, int]) -> None:
        """Where each step reads its rows from a new cache line, fetch later steps' and tiles'."""
        inner = next(reversed(depth), None)
        if inner is None or depth[inner] < 4 * _PREFETCH_DISTANCE:
            return
        if abs(self.left.strides[inner]) * self.left.buffer.unit >= 4 * CACHE_LINE:
            for axis, size in rows.items():
                step = step.moved(axis, size - 1)
            step.moved(inner, _PREFETCH_DISTANCE).prefetch(self.left)
            if rows:
                next_line = CACHE_LINE // self.left.buffer.unit
                step.moved(next(reversed(rows)), next_line).prefetch(self.left, soon=False)

    def _prefetch_epilogue(
        self, corner: Cursor, rows: dict[int, int], width: int, steps: int, step: Value
    ) -> None:
        """Fetch what the epilogue will touch, a vector at each step: a burst would stall."""
        fetched = [
            access
            for access in self.nest.arguments
            if access not in (self.left, self.right)
            and access.strides[self.vector] == 1
            and access.footprint(self.sizes) * access.buffer.unit >= _SMALLEST_PREFETCHED
            and not access.jump
        ]
        if not fetched:
            return
        axis, height = next(reversed(rows.items()))
        column_bits = ((width - 1) // corner.lanes).bit_length()
        number = step >> max((steps // (height << column_bits)).bit_length() - 1, 0)
        place = corner.only(fetched).moved(axis, number >> column_bits)
        place = place.moved(self.vector, (number & (1 << column_bits) - 1) * corner.lanes)
        for access in fetched:
            place.prefetch(access, for_writing=access in self.nest.writes)
