"""The mapped program: steps on tiles, the buffers that they use, and when those are live."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil

from popart.plugin import Node
from popart_devices.ipu.chips import Chip
from popart_devices.ipu.planner.partition import ceiling
from popart_devices.ipu.simulator import NOTHING, Instruction, Kind, Spread

# A linear mapping deals out grains of 8 bytes, and at least 128 bytes to a tile.
_GRAIN, _LEAST_BYTES = 8, 128
# On every tile: stacks and control code, and what the rules for banks leave unused.
_FLOOR_BYTES, _GAP_BYTES = 3168 + 700, 15_700
# The worst tile loses more to gaps, and has this many times the average exchange code again.
_WORST_GAP_BYTES, _WORST_CODE = 29_400, 1.4
# On the tiles of each distinct step, and once for each kind of kernel.
_EXCHANGE_CODE_BYTES, _VERTEX_STATE_BYTES, _KERNEL_BYTES = 245, 64, 1024


@dataclass(eq=False)
class Buffer:
    name: str
    ipu: int
    spread: Spread
    always_live: bool = False
    section: int | None = None
    """The part of the program that first used it."""
    first: int = -1
    last: int = -1
    """Positions among the instructions, for a buffer that is not always live."""


@dataclass(eq=False)
class Step:
    instruction: Instruction
    node: Node | None
    label: str
    uses: Sequence[Buffer] = ()
    in_place: bool = False
    """Whether its result may overwrite an operand that nothing reads afterwards."""
    end: Step | None = None
    """For a block, its last step."""


@dataclass
class Mapped:
    """A program for the simulator. `steps` says, for each instruction, where it came from."""

    chip: Chip
    ipus: int
    instructions: list[Instruction]
    steps: list[Step | None]
    buffers: list[Buffer]


@dataclass
class Emitter:
    """Collects steps for the `node` that is being mapped, on its `ipu`."""

    chip: Chip
    node: Node | None = None
    ipu: int = 0
    section: int = 0
    steps: list[Step] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    _next_tile: int = 0

    def linear(self, size: int, width: int) -> Spread:
        """Bytes dealt out evenly. Small tensors take turns, so that none of the tiles fills up."""
        total, tiles = size * width, self.chip.tiles
        each = max(ceiling(ceiling(total, tiles), _GRAIN) * _GRAIN, _LEAST_BYTES)
        spread = Spread(self._next_tile, each, total)
        self._next_tile = (self._next_tile + spread.reach) % tiles
        return spread

    def buffer(self, spread: Spread, name: str = "", always_live: bool = False) -> Buffer:
        name = name or f"temporary of {self.node}"
        self.buffers.append(Buffer(name, self.ipu, spread, always_live))
        return self.buffers[-1]

    def add(self, label: str, instruction: Instruction, uses: Iterable[Buffer] = ()) -> Step:
        used = list(dict.fromkeys(uses))
        for buffer in used:
            # What one stage leaves for another has to outlast the turn.
            buffer.always_live |= buffer.section not in (None, self.section)
            buffer.section = self.section
        self.steps.append(Step(instruction, self.node, label, used))
        return self.steps[-1]

    def superstep(
        self,
        label: str,
        uses: Iterable[Buffer],
        work: Spread = NOTHING,
        sent: Spread = NOTHING,
        received: Spread = NOTHING,
    ) -> Step:
        return self.add(
            label, Instruction(Kind.SUPERSTEP, self.ipu, 0, 0, work, sent, received), uses
        )

    def transfer(self, label: str, kind: Kind, buffer: Buffer, other: int = 0) -> None:
        self.add(label, Instruction(kind, self.ipu, other, buffer.spread.total), [buffer])

    def work(self, where: Spread, cycles: float) -> Spread:
        """A compute set on the tiles of `where`, the fullest of which needs that many cycles."""
        return uniform(where, cycles + self.chip.overheads.launch)

    @contextmanager
    def block(self, kind: Kind, count: int, ipu: int) -> Iterator[None]:
        head = self.add(kind.name.lower(), Instruction(kind, ipu, 0, count))
        yield
        head.end = self.steps[-1]

    def finish(self, ipus: int, outlining: bool) -> Mapped:
        """Add the code's memory, and allocate each buffer from its first use to its last."""
        self._add_code(ipus, outlining)
        always = [each for each in self.buffers if each.always_live]
        mapped = Mapped(self.chip, ipus, [], [], self.buffers)
        last = {x: step for step in self.steps for x in step.uses if not x.always_live}

        def account(kind: Kind, buffers: Iterable[Buffer], step: Step | None) -> None:
            for buffer in buffers:
                buffer.last = len(mapped.steps)
                buffer.first = buffer.last if kind is Kind.ALLOCATE else buffer.first
                mapped.instructions.append(Instruction(kind, buffer.ipu, work=buffer.spread))
                mapped.steps.append(step)

        account(Kind.RESERVE, always, None)
        heads: defaultdict[Step, list[int]] = defaultdict(list)
        for step in self.steps:
            born = [x for x in step.uses if x in last and x.first < 0]
            dying = [x for x in step.uses if last.get(x) is step]
            sizes = {x.spread.total for x in born} if step.in_place else set()
            reused = [x for x in dying if x not in born and x.spread.total in sizes][:1]
            account(Kind.RELEASE, reused, step)
            account(Kind.ALLOCATE, born, step)
            if step.end:
                heads[step.end].append(len(mapped.steps))
            mapped.instructions.append(step.instruction)
            mapped.steps.append(step)
            account(Kind.RELEASE, [x for x in dying if x not in reused], step)
            for at in heads.pop(step, ()):
                length = len(mapped.steps) - at - 1
                mapped.instructions[at] = mapped.instructions[at]._replace(other=length)
        return mapped

    def _add_code(self, ipus: int, outlining: bool) -> None:
        """With outlining, equal steps share their code however often they occur."""
        tiles = self.chip.tiles
        computing: list[dict[Hashable, int]] = [{} for _ in range(ipus)]
        exchanging: list[dict[Hashable, int]] = [{} for _ in range(ipus)]
        for step in (each for each in self.steps if not each.end):
            kind, ipu, _, count, work, sent, received = step.instruction
            operation = step.label, step.node and step.node.op_type
            key = (operation, count, work[1:], sent[1:], received[1:]) if outlining else step
            if work.total:
                computing[ipu][key] = ceiling(_VERTEX_STATE_BYTES * work.reach, tiles)
                computing[ipu][operation] = _KERNEL_BYTES
            reach = received.reach if kind is Kind.SUPERSTEP else tiles
            exchanging[ipu][key] = ceiling(_EXCHANGE_CODE_BYTES * reach, tiles)
        for ipu in range(ipus):
            exchange_code = sum(exchanging[ipu].values())
            for name, reach, size in (
                ("code", tiles, exchange_code + sum(computing[ipu].values())),
                ("code", 1, _WORST_CODE * exchange_code),
                ("stacks and gaps", tiles, _FLOOR_BYTES + _GAP_BYTES),
                ("stacks and gaps", 1, _WORST_GAP_BYTES),
            ):
                self.buffers.append(Buffer(name, ipu, uniform(Spread(0, 1, reach), size), True))


def uniform(where: Spread, amount: float) -> Spread:
    """The same amount on each tile that `where` reaches."""
    return Spread(where.first, ceil(amount), ceil(amount) * where.reach)
