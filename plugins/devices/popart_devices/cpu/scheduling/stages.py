"""Deals tiles out to threads, and puts a barrier wherever one thread needs another's work."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import NamedTuple, TypeAlias

from popart.plugin import Shape
from popart_devices.cpu.codegen.kernels import Kernel
from popart_devices.cpu.expressions import POSITIONS, Access, Buffer, Storage
from popart_devices.cpu.nests import Check, HostCall, Loop, Nest, Statement, buffers_of, leaves
from popart_devices.cpu.scheduling.chains import Chain, find_chains
from popart_devices.cpu.scheduling.costs import Costs
from popart_devices.cpu.scheduling.tiling import Tiled, share, tile
from popart_devices.cpu.target import Target

# Memory is reused only from stage to stage, so a stage ends once a barrier costs nothing beside it.
_STAGE_CYCLES = 60_000
# In handovers. A shorter training step loses more by passing its weights from cache to cache.
_SHORTEST_SHARED_UPDATE = 75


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
    def __init__(self, costs: Costs, users: Counter[Buffer]) -> None:
        self.instructions: list[Instruction] = []
        self._costs, self._users = costs, users
        self._touches, self._cycles = _Touches(), 0.0

    def add_all(self, statements: Sequence[Statement]) -> list[Instruction]:
        for each in find_chains(statements, self._costs):
            if isinstance(each, Nest):
                self._add_nest(each)
            elif isinstance(each, Chain):
                self._add_chain(each)
            elif isinstance(each, Loop):
                inner = _Planner(replace(self._costs, depth=self._costs.depth + 1), self._users)
                self.instructions.append(Repeat(each, inner.add_all(each.body)))
            else:
                self.instructions.append(each)
        return self.instructions

    def _calls(self, tiled: Tiled) -> list[tuple[Shape, Call]]:
        """Each tile's corner, and its call."""
        tiles = list(tiled.tiles())
        kernels = {
            x: Kernel(tiled.nest, x, self._costs.target) for x in {each.sizes for each in tiles}
        }
        return [(each.starts, Call(kernels[each.sizes], tiled.accesses(each))) for each in tiles]

    def _add_nest(self, nest: Nest) -> None:
        steps = share(nest, self._costs)
        tiled, combining = tile(nest, steps, self._costs.target)
        self._costs.note(tiled.nest, steps)
        calls = [call for _, call in self._calls(tiled)]
        tasks = min(self._costs.threads, len(calls)) if steps != nest.sizes else 1
        dealt = [(number * tasks // len(calls), call) for number, call in enumerate(calls)]
        self._append(dealt, self._costs.cycles(nest, nest.sizes))
        if combining:
            self._add_nest(combining)

    def _add_chain(self, chain: Chain) -> None:
        step, threads = chain.step, self._costs.threads
        count = ceil(chain.units / step)
        blocks: list[list[Call]] = [[] for _ in range(count)]
        later: list[Nest] = []
        for nest, axis in chain.members:
            size = nest.sizes[axis] // chain.units * step
            steps = (*nest.sizes[:axis], size, *nest.sizes[axis + 1 :])
            tiled, combining = tile(nest, steps, self._costs.target, whole=axis)
            self._costs.note(tiled.nest, steps)
            for starts, call in self._calls(tiled):
                blocks[starts[axis] // size].append(call)
            later += filter(None, [combining])

        # What only the chain touches shrinks to one block for each thread, and so stays in cache.
        inside = Counter(x for nest, _ in chain.members for x in {y.buffer for y in nest.arguments})
        lengths = {
            buffer: span // chain.units * step
            for buffer, span in chain.spans.items()
            if span
            and buffer.storage is Storage.TEMPORARY
            and inside[buffer] == self._users[buffer]
        }
        local = {x: Buffer(x.dtype, length * threads) for x, length in lengths.items()}

        def moved(access: Access, blocks_back: int) -> Access:
            if access.buffer not in local:
                return access
            offset = access.offset - blocks_back * lengths[access.buffer]
            return access._replace(buffer=local[access.buffer], offset=offset)

        dealt = []
        for number, calls in enumerate(blocks):
            task = number * min(threads, count) // count
            for kernel, arguments in calls:
                dealt.append((task, Call(kernel, [moved(x, number - task) for x in arguments])))
        self._append(dealt, chain.cycles)
        for nest in later:
            self._add_nest(nest)

    def _append(self, calls: list[tuple[int, Call]], cycles: float) -> None:
        """Add calls, each with its task, that do not race with one another."""
        touches = _Touches()
        for task, (kernel, arguments) in calls:
            writes = len(set(kernel.nest.writes))
            for position, access in enumerate(arguments):
                low, high = access.extent(kernel.sizes)
                if access.buffer is not POSITIONS and not 0 <= low < high <= access.buffer.size:
                    raise AssertionError(f"a kernel for {kernel.nest.origins} leaves its buffer")
                touches.add(access.buffer, task, position < writes, low, high)
        stage = self.instructions[-1] if self.instructions else None
        if (
            not isinstance(stage, Stage)
            or self._cycles > _STAGE_CYCLES
            or self._touches.races_with(touches)
        ):
            self.instructions.append(stage := Stage())
            self._touches, self._cycles = _Touches(), 0.0
        self._touches.absorb(touches)
        self._cycles += cycles
        for task, call in calls:
            stage.tasks += [[] for _ in range(task + 1 - len(stage.tasks))]
            stage.tasks[task].append(call)


def plan(statements: Sequence[Statement], threads: int, target: Target) -> list[Instruction]:
    users, written = Counter[Buffer](), set[Buffer]()
    for statement in leaves(statements):
        reads, writes = buffers_of(statement)
        users.update({buffer.root for buffer in (*reads, *writes)})
        written.update(x for x in writes if x.storage is Storage.STATE)
    costs = Costs(target, threads, frozenset(written))
    nests = [each for each in statements if isinstance(each, Nest)]
    is_straight = not any(isinstance(each, Loop) for each in statements)
    brief = _SHORTEST_SHARED_UPDATE * target.handover_cycles
    if written and is_straight and sum(costs.cycles(x, x.sizes) for x in nests) < brief:
        costs = replace(costs, threads=1)
    return _Planner(costs, users).add_all(statements)
