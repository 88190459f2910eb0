"""Decides which nests to merge, and puts the statements in order.

Updating state in place is one case of it: the copy of a new weight over the old one merges into
the nest that computed it, once that nest has moved after every reader of the old one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from popart_devices.cpu.expressions import POSITIONS, Access, Buffer, Storage
from popart_devices.cpu.nests import Check, HostCall, Loop, Nest, Statement, buffers_of, leaves
from popart_devices.cpu.scheduling.merging import merge

_TINY = 16
_RECENT_READERS = 3


@dataclass(eq=False)
class _Group:
    statement: Statement
    position: tuple[int, ...]
    """A tuple, so that there is always room right after another group."""
    successors: set[_Group] = field(default_factory=set)


class _Scheduler:
    def __init__(self) -> None:
        self.groups: list[_Group] = []
        self._writers: defaultdict[Buffer, list[_Group]] = defaultdict(list)
        self._readers: defaultdict[Buffer, list[_Group]] = defaultdict(list)
        self._checks: list[_Group] = []
        self._clock = count(1)

    def add(self, statement: Statement) -> None:
        reads, writes = (dict.fromkeys(x.root for x in each) for each in buffers_of(statement))
        reads.pop(POSITIONS, None)
        needed = {group for buffer in reads for group in self._writers[buffer]}
        for buffer in writes:
            needed.update(self._readers[buffer])
            if not isinstance(statement, Nest) or statement.overwrites:
                needed.update(self._writers[buffer])
            if buffer.storage is Storage.STATE:
                needed.update(self._checks[-1:])
        may_fail = any(isinstance(each, Check | HostCall) for each in leaves([statement]))
        if may_fail:
            needed.update(self._checks[-1:])

        movable = statement if isinstance(statement, Nest) and not statement.pinned else None
        group = self._merged(movable, needed) if movable else None
        if group is None:
            early = movable and _is_best_done_early(movable)
            group = _Group(statement, self._after(needed) if early else (next(self._clock),))
            self.groups.append(group)
        for earlier in needed - {group}:
            earlier.successors.add(group)
        for users, buffers in (self._readers, reads), (self._writers, writes):
            for buffer in buffers:
                users[buffer].append(group)
        if may_fail:
            self._checks.append(group)

    def _after(self, groups: set[_Group]) -> tuple[int, ...]:
        """A position after `groups`, and before anything else that follows them."""
        latest = max((group.position for group in groups), default=(0,))
        return (*latest, -next(self._clock))

    def _candidates(self, nest: Nest) -> Iterator[tuple[_Group, Access, Access]]:
        """Producers of what `nest` reads, the latest first, then recent readers of the same."""
        whole = [x for x in nest.reads if all(x.strides) and x.buffer is not POSITIONS]
        producers = [
            (group, x) for x in whole for group in self._writers[x.buffer.root][-_RECENT_READERS:]
        ]
        for group, access in sorted(producers, key=lambda pair: pair[0].position, reverse=True):
            if isinstance(group.statement, Nest):
                yield from (
                    (group, x, access) for x in group.statement.writes if x.buffer is access.buffer
                )
        for access in whole if nest.points > _TINY else ():
            for group in reversed(self._readers[access.buffer.root][-_RECENT_READERS:]):
                if isinstance(group.statement, Nest) and group.statement.points == nest.points:
                    yield from (
                        (group, x, access)
                        for x in group.statement.reads
                        if x.buffer is access.buffer
                    )

    def _merged(self, nest: Nest, needed: set[_Group]) -> _Group | None:
        for group, shared, again in self._candidates(nest):
            position = group.position
            if any(other.position > position for other in needed):
                position = self._after(needed)
                if any(later.position < position for later in group.successors):
                    continue
            assert isinstance(group.statement, Nest)
            if merged := merge(group.statement, nest, shared, again):
                group.statement, group.position = merged, position
                return group
        return None


def _is_best_done_early(nest: Nest) -> bool:
    """Whether it is tiny, or uses up a temporary as large as its result, which is still warm."""
    if nest.points <= _TINY:
        return True
    used = [x.footprint(nest.sizes) for x in nest.reads if x.buffer.storage is Storage.TEMPORARY]
    return not nest.product and max(used, default=0) >= max(x.buffer.size for x in nest.writes)


def _fuse_block(statements: Sequence[Statement]) -> list[Statement]:
    scheduler = _Scheduler()
    for statement in statements:
        if isinstance(statement, Loop):
            statement.body = _fuse_block(statement.body)
        scheduler.add(statement)
    return [group.statement for group in sorted(scheduler.groups, key=lambda x: x.position)]


def _without_dead_stores(statements: Sequence[Statement], read: set[Buffer]) -> list[Statement]:
    """Works backward. `read` holds the buffers that later statements read, and grows."""
    kept: list[Statement] = []
    for statement in reversed(statements):
        if isinstance(statement, Loop):
            # What one iteration stores, the next may read.
            read.update(buffers_of(statement)[0])
            statement.body = _without_dead_stores(statement.body, read)
        elif isinstance(statement, Nest):
            roots = [(store, store.access.buffer.root) for store in statement.stores]
            live = tuple(
                x for x, root in roots if root.storage is not Storage.TEMPORARY or root in read
            )
            if not live:
                continue
            if len(live) < len(statement.stores):
                statement = replace(statement, stores=live).simplified()
        read.update(buffer.root for buffer in buffers_of(statement)[0])
        kept.append(statement)
    return kept[::-1]


def fuse(statements: Sequence[Statement]) -> list[Statement]:
    return _without_dead_stores(_fuse_block(statements), set())
