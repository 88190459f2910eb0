"""Finds runs of nests that pass rows to one another, to be run a block of rows at a time.

A block then stays in one core's cache from the first nest to the last, with no barrier. This is
what fuses the passes of a softmax or a normalisation, attention, and convolution with pooling.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil, gcd

from popart_devices.cpu.expressions import POSITIONS, Access, Buffer
from popart_devices.cpu.nests import Nest, Statement, buffers_of
from popart_devices.cpu.scheduling.costs import REMOTE_BYTES_PER_CYCLE, Costs
from popart_devices.cpu.scheduling.tiling import sum_parts

# How much longer a nest may take in blocks, each of which reads its other operands again.
_SLOWDOWN = 1.05
_CALL_CYCLES = 150
_IMBALANCE = 1.15
_LONGEST = 48


@dataclass
class _Footprint:
    """The buffers that some statements read and write."""

    reads: set[Buffer] = field(default_factory=set)
    writes: set[Buffer] = field(default_factory=set)

    def conflicts(self, nest: Nest) -> set[Buffer]:
        reads, writes = map(set, buffers_of(nest))
        return (reads & self.writes) | (writes & (self.reads | self.writes))

    def add(self, accesses: Sequence[Access], nest: Nest) -> None:
        for access in accesses:
            (self.writes if access in nest.writes else self.reads).add(access.buffer)


class Chain:
    """`members` are cut along their axes into the same shares of `units` equal parts.

    Nests that came between them, but cannot be cut so, run `before` or `after` all the blocks.
    """

    def __init__(self, costs: Costs) -> None:
        self.members: list[tuple[Nest, int]] = []
        self.before: list[Nest] = []
        self.after: list[Nest] = []
        self.units = 0
        self.step = 0
        """The units in one block."""
        self.spans: dict[Buffer, int | None] = {}
        """For each buffer that all members reach by rows, the span of those rows."""
        self._costs = costs
        self._inside, self._deferred = _Footprint(), _Footprint()
        self._bytes: dict[Buffer, int] = {}

    @property
    def cycles(self) -> float:
        return sum(self._costs.cycles(nest, nest.sizes) for nest, _ in self.members)

    def take(self, nest: Nest) -> bool:
        """Whether there is a place for the nest, in the chain or beside it."""
        shared, waits = self._inside.conflicts(nest), bool(self._deferred.conflicts(nest))
        if not waits and len(self.members) < _LONGEST and self._join(nest, shared):
            return True
        if (
            not self.members
            or self._costs.cycles(nest, nest.sizes) > self._costs.target.handover_cycles
        ):
            return False
        if shared or waits:
            self.after.append(nest)
            self._deferred.add(nest.arguments, nest)
        else:
            self.before.append(nest)
        return True

    def _join(self, nest: Nest, shared: set[Buffer]) -> bool:
        threads, target, sizes = self._costs.threads, self._costs.target, nest.sizes
        arguments = [x for x in nest.arguments if x.buffer is not POSITIONS]
        rows = {access: access.rows(sizes) for access in arguments}
        linked = [x for x in arguments if x.buffer in shared]
        related = linked or [x for x in arguments if x.buffer in self._bytes]
        if self.members and not related:
            return False
        found = rows[max(related or arguments, key=lambda x: x.footprint(sizes))]
        if found is None or found[0] in nest.serial:
            return False
        axis = found[0]
        # Later members need each block's results, which a sum in parts has only at the very end.
        if axis not in nest.reduced and sum_parts(nest, sizes, target) > 1:
            return False
        spans = {x: each[1] if each and each[0] == axis else None for x, each in rows.items()}
        if any(spans[x] is None or spans[x] != self.spans[x.buffer] for x in linked):
            return False
        units = gcd(self.units, sizes[axis])
        if ceil(units / threads) * threads > _IMBALANCE * units or units == 1:
            return False

        footprints = {x: x.footprint(sizes) * x.buffer.unit for x in arguments}
        moving = {x.buffer: size for x, size in footprints.items() if x.strides[axis]}
        touched = self._bytes | {x: max(n, self._bytes.get(x, 0)) for x, n in moving.items()}
        share = ceil(units / threads)
        wanted = min(ceil(units * target.cache_bytes / 2 / sum(touched.values())), share)
        step = next((n for n in range(wanted, wanted // 2, -1) if share % n == 0), wanted)
        recut = self.members if step * self.units != self.step * units else []
        if not all(self._suits(*member, step / units) for member in [(nest, axis), *recut]):
            return False

        self.members.append((nest, axis))
        self.units, self.step, self._bytes = units, step, touched
        for access, span in spans.items():
            self.spans[access.buffer] = (
                span if self.spans.get(access.buffer, span) == span else None
            )
        # What follows a reduction along the axis happens once all the blocks are done.
        late = [x for x in nest.writes if not x.strides[axis]]
        self._inside.add([x for x in arguments if x not in late], nest)
        if late:
            self._deferred.add(
                [x for x in arguments if axis in nest.reduced and not nest.is_inner(x)], nest
            )
        return True

    def _suits(self, nest: Nest, axis: int, fraction: float) -> bool:
        """Whether the nest is about as fast in blocks of that fraction as it is on its own."""
        sizes = (*nest.sizes[:axis], round(nest.sizes[axis] * fraction), *nest.sizes[axis + 1 :])
        block = self._costs.cycles(nest, sizes)
        if axis in nest.reduced:
            block += nest.result_bytes / REMOTE_BYTES_PER_CYCLE
        return block <= _SLOWDOWN * fraction * self._costs.cycles(nest, nest.sizes) + _CALL_CYCLES


def find_chains(statements: Sequence[Statement], costs: Costs) -> Iterator[Statement | Chain]:
    """The statements in a valid order, some of them gathered into chains."""

    def finished(chain: Chain) -> Iterator[Nest | Chain]:
        yield from chain.before
        if len(chain.members) > 1 and chain.cycles > 2 * costs.target.handover_cycles:
            yield chain
        else:
            yield from (nest for nest, _ in chain.members)
        yield from chain.after

    chain = Chain(costs)
    for statement in statements:
        if isinstance(statement, Nest) and chain.members and chain.take(statement):
            continue
        yield from finished(chain)
        chain = Chain(costs)
        if not (isinstance(statement, Nest) and chain.take(statement)):
            yield statement
    yield from finished(chain)
