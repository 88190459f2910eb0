"""Deals tiles out to threads, and puts a barrier wherever one thread needs another's work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from popart.plugin import Shape
from popart_devices.cpu.codegen.kernels import Kernel
from popart_devices.cpu.expressions import Access, Buffer
from popart_devices.cpu.nests import Check, HostCall, Loop, Nest, Statement
from popart_devices.cpu.scheduling.tiling import Tiled, cycles, tile
from popart_devices.cpu.target import Target

# Memory is reused only from stage to stage, so a stage ends once a barrier costs nothing beside it.
_STAGE_CYCLES = 60_000


class Call(NamedTuple):
    kernel: Kernel
    arguments: list[Access]


@dataclass(eq=False)
class Stage:
    """Tasks that may run at the same time. Task 0 is the calling thread's."""

    tasks: list[list[Call]] = field(default_factory=list)


@dataclass(eq=False)
class Repeat:
    loop: Loop
    body: list[Instruction]


Instruction: TypeAlias = Stage | Repeat | Check | HostCall


def calls_in(instructions: Sequence[Instruction]) -> Iterator[Call]:
    for instruction in instructions:
        if isinstance(instruction, Repeat):
            yield from calls_in(instruction.body)
        elif isinstance(instruction, Stage):
            yield from (call for task in instruction.tasks for call in task)


class _Touches:
    """For each buffer, the range that each task reads and the range that it writes."""

    def __init__(self) -> None:
        self._ranges: defaultdict[Buffer, dict[tuple[int, bool], tuple[int, int]]] = defaultdict(
            dict
        )

    def add(self, buffer: Buffer, task: int, writes: bool, low: int, high: int) -> None:
        old_low, old_high = self._ranges[buffer].get((task, writes), (low, high))
        self._ranges[buffer][task, writes] = min(low, old_low), max(high, old_high)

    def absorb(self, other: _Touches) -> None:
        for buffer, ranges in other._ranges.items():
            for who, span in ranges.items():
                self.add(buffer, *who, *span)

    def races_with(self, other: _Touches) -> bool:
        for buffer, ranges in other._ranges.items():
            mine = self._ranges.get(buffer, {})
            for writers, others in (mine, ranges), (ranges, mine):
                for (task, writes), (low, high) in writers.items():
                    if writes and any(
                        task != rival and low < end and start < high
                        for (rival, _), (start, end) in others.items()
                    ):
                        return True
        return False


class _Planner:
    def __init__(self, threads: int, target: Target) -> None:
        self.instructions: list[Instruction] = []
        self._threads, self._target = threads, target
        self._touches, self._cycles = _Touches(), 0.0

    def add(self, tiled: Tiled) -> None:
        nest, tiles = tiled.nest, list(tiled.tiles())
        kernels: dict[Shape, Kernel] = {}
        touches, calls = _Touches(), []
        for number, each in enumerate(tiles):
            task = number * min(self._threads, len(tiles)) // len(tiles)
            kernel = kernels.setdefault(each.sizes, Kernel(nest, each.sizes, self._target))
            arguments = tiled.accesses(each)
            calls.append((task, Call(kernel, arguments)))
            for position, access in enumerate(arguments):
                touches.add(
                    access.buffer,
                    task,
                    position < len(set(nest.writes)),
                    *access.extent(each.sizes),
                )
        stage = self.instructions[-1] if self.instructions else None
        if (
            not isinstance(stage, Stage)
            or self._cycles > _STAGE_CYCLES
            or self._touches.races_with(touches)
        ):
            self.instructions.append(stage := Stage())
            self._touches, self._cycles = _Touches(), 0.0
        self._touches.absorb(touches)
        self._cycles += sum(cycles(nest, nest.sizes, self._target))
        for task, call in calls:
            stage.tasks += [[] for _ in range(task + 1 - len(stage.tasks))]
            stage.tasks[task].append(call)


def plan(statements: Sequence[Statement], threads: int, target: Target) -> list[Instruction]:
    planner = _Planner(threads, target)
    for statement in statements:
        if isinstance(statement, Nest):
            for tiled in tile(statement, threads, target):
                planner.add(tiled)
        elif isinstance(statement, Loop):
            planner.instructions.append(Repeat(statement, plan(statement.body, threads, target)))
        else:
            planner.instructions.append(statement)
    return planner.instructions
