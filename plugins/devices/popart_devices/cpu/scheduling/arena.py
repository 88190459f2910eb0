"""Places each temporary buffer in one block of memory, reusing places as they fall free."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from popart_devices.cpu.expressions import Buffer, Storage
from popart_devices.cpu.nests import buffers_of
from popart_devices.cpu.runtime.memory import padded
from popart_devices.cpu.scheduling.stages import Instruction, Repeat, Stage, calls_in


def _lifetimes(instructions: Sequence[Instruction]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last moment at which each temporary is in use."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    moment = 0

    def visit(block: Sequence[Instruction]) -> Iterator[Buffer]:
        nonlocal moment
        for instruction in block:
            start = moment = moment + 1
            if isinstance(instruction, Repeat):
                inside = set(visit(instruction.body))
                moment += 1
                # What came from before the loop, and what it stacks, lasts through all of it.
                used = [x for x in inside if lifetimes[x][0] < start]
                used += [item.root for item, _, _ in instruction.loop.items]
                used += filter(None, [instruction.loop.guard])
                yield from inside
            elif isinstance(instruction, Stage):
                used = [x.buffer for call in calls_in([instruction]) for x in call.arguments]
            else:
                used = [buffer for each in buffers_of(instruction) for buffer in each]
            for buffer in used:
                if buffer.storage is Storage.TEMPORARY:
                    lifetimes[buffer] = min(start, lifetimes.get(buffer, (start,))[0]), moment
                    yield buffer

    for _ in visit(instructions):
        pass
    return lifetimes


def place(instructions: Sequence[Instruction]) -> tuple[dict[Buffer, int], int]:
    """The offset of each temporary, and the size of the arena."""
    starting, ending = defaultdict(list), defaultdict(list)
    for buffer, (first, last) in _lifetimes(instructions).items():
        starting[first].append(buffer)
        ending[last].append(buffer)
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []
    top = size = 0
    for moment in sorted({*starting, *ending}):
        for buffer in sorted(starting[moment], key=lambda each: -each.nbytes):
            needed = padded(buffer.nbytes)
            fitting = [
                (end - start, i) for i, (start, end) in enumerate(gaps) if end - start >= needed
            ]
            if fitting:
                room, index = min(fitting)
                offsets[buffer], end = gaps[index]
                gaps[index : index + 1] = [(offsets[buffer] + needed, end)] if room > needed else []
            else:
                offsets[buffer], top = top, top + needed
        size = max(size, top)
        for buffer in ending[moment]:
            start, end = offsets[buffer], offsets[buffer] + padded(buffer.nbytes)
            index = bisect(gaps, (start, end))
            if index < len(gaps) and gaps[index][0] == end:
                _, end = gaps.pop(index)
            if index and gaps[index - 1][1] == start:
                index -= 1
                start, _ = gaps.pop(index)
            if end == top:
                top = start
            else:
                gaps.insert(index, (start, end))
    return offsets, size
