"""A rough model of time, in cycles, for choosing how to share work among threads."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import ceil, prod

from popart.plugin import Shape
from popart_devices.cpu.expressions import Access, Buffer, Storage, cost
from popart_devices.cpu.nests import Nest
from popart_devices.cpu.target import Target

BYTES_PER_CYCLE = 32
REMOTE_BYTES_PER_CYCLE = 12
"""For data that another core has just written."""


@dataclass
class Costs:
    target: Target
    threads: int
    changing_state: frozenset[Buffer]
    depth: int = 0
    """How many loops enclose the nests that are being planned."""
    _holders: dict[Buffer, str] = field(default_factory=dict)
    """Who wrote each buffer: "one" thread, each thread its own "rows", or "all" in other parts."""

    def cycles(self, nest: Nest, sizes: Shape) -> float:
        """For one tile, on one thread that has its data."""
        vectors, lanes = float(prod(sizes)), self.target.lanes(nest.widest)
        if nest.vector is not None:
            vectors *= ceil(sizes[nest.vector] / lanes) / sizes[nest.vector]
        each = (cost(nest.nodes) + len(nest.arguments)) / 2
        if nest.product:
            # Two multiply-adds or two loads start in a cycle, and a small tile reuses few loads.
            columns = nest.factors[1]
            rows = prod(n for n, step in zip(sizes, columns.strides, strict=True) if not step)
            loads = 1 / rows + 1 / ceil(sizes[nest.vector or 0] / lanes)
            each = max(1, loads) / 2 + each / prod(sizes[axis] for axis in nest.reduced)
        return vectors * each + nest.traffic(sizes) / BYTES_PER_CYCLE

    def remote_cycles(self, nest: Nest, sizes: Shape) -> float:
        """What a tile spends on fetching the data that other threads wrote."""
        total = 0.0
        for access in nest.reads:
            holder = self._holder(access.buffer)
            if access in nest.writes or holder is None:
                share = 0.0
            elif holder == "one":
                share = float(sizes != nest.sizes)
            else:
                share = 0.0 if holder == "rows" and _is_by_rows(nest, sizes, access) else 0.5
            total += share * access.footprint(sizes) * access.buffer.unit
        return total / REMOTE_BYTES_PER_CYCLE

    def _holder(self, buffer: Buffer) -> str | None:
        if self.depth and buffer.depth < self.depth and buffer.storage is not Storage.ITEM:
            return None  # After a loop's first iteration, every thread has a copy.
        if buffer in self.changing_state:
            is_shared = buffer.nbytes > self.target.handover_cycles * BYTES_PER_CYCLE
            return "all" if is_shared else "one"
        return self._holders.get(buffer.root, "one" if buffer.storage is Storage.ARGUMENT else None)

    def note(self, nest: Nest, sizes: Shape) -> None:
        """Remember who writes what, now that the nest is cut into tiles of `sizes`."""
        for access in nest.writes:
            by_rows = "rows" if _is_by_rows(nest, sizes, access) else "all"
            self._holders[access.buffer.root] = "one" if sizes == nest.sizes else by_rows


def _is_by_rows(nest: Nest, sizes: Shape, access: Access) -> bool:
    rows = access.rows(nest.sizes)
    return rows is not None and sizes[rows[0]] < nest.sizes[rows[0]]
