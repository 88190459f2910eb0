"""Encodes a planned program as the table that the thread pool runs. `pool.h` has the format."""

from __future__ import annotations

from collections.abc import Sequence

from popart_devices.cpu.codegen.compiler import Library
from popart_devices.cpu.expressions import POSITIONS, Buffer
from popart_devices.cpu.nests import Check, HostCall, Nest
from popart_devices.cpu.runtime._pool import lib
from popart_devices.cpu.runtime.memory import padded
from popart_devices.cpu.scheduling.arena import place
from popart_devices.cpu.scheduling.stages import Instruction, Repeat, Stage, calls_in

# Slot 0 stays zero, for absolute addresses. The caller's arrays come after the arena.
ABSOLUTE_SLOT, ARENA_SLOT, FIRST_ARGUMENT_SLOT = range(3)


class Table:
    def __init__(
        self,
        instructions: Sequence[Instruction],
        arguments: Sequence[Buffer],
        library: Library,
        threads: int,
    ) -> None:
        self._library, self.threads = library, threads
        self._offsets, self._scratch_start = place(instructions)
        self._scratch_bytes = padded(
            max((x.kernel.scratch_bytes for x in calls_in(instructions)), default=0)
        )
        self.arena_bytes = self._scratch_start + threads * self._scratch_bytes
        self._slots: dict[object, int] = {
            x: i for i, x in enumerate(arguments, FIRST_ARGUMENT_SLOT)
        }
        self.lasting: set[Buffer] = set()
        """Buffers whose addresses are in the table, and which so have to outlive it."""
        self.stops: dict[int, Check | HostCall] = {}
        """Why the run returns at each position where it can, other than the end."""
        self.calls: list[tuple[int, int, Nest]] = []
        """The position, the task and the nest of each call."""
        self.words: list[int] = []
        self._code: list[int] = []
        self._jumps: list[int] = []
        self._encode(instructions)
        # The tasks come first, so that their positions are known as the stages are written.
        self.start = len(self.words)
        for position in self._jumps:
            self._code[position] += self.start
        self.stops = {self.start + position: stop for position, stop in self.stops.items()}
        self.words += [*self._code, lib.POPART_RETURN]

    @property
    def slot_count(self) -> int:
        return FIRST_ARGUMENT_SLOT + len(self._slots)

    def _slot(self, owner: object) -> int:
        return self._slots.setdefault(owner, self.slot_count)

    def address(self, buffer: Buffer, offset: int = 0) -> tuple[int, int]:
        """The slot and the byte offset of the element at `offset`."""
        offset *= buffer.unit
        if buffer in self._offsets:
            return ARENA_SLOT, self._offsets[buffer] + offset
        if buffer.data is not None:
            self.lasting.add(buffer)
            return ABSOLUTE_SLOT, buffer.data.ctypes.data + offset
        return ABSOLUTE_SLOT if buffer is POSITIONS else self._slots[buffer], offset

    def _encode(self, instructions: Sequence[Instruction]) -> None:
        code = self._code
        for instruction in instructions:
            if isinstance(instruction, Stage):
                code += [lib.POPART_STAGE, len(instruction.tasks), *self._tasks(instruction)]
            elif isinstance(instruction, Repeat):
                self._repeat(instruction)
            elif isinstance(instruction, Check):
                self.stops[len(code)] = instruction
                code += [lib.POPART_CHECK, *self.address(*instruction.failed[:2])]
            else:
                self.stops[len(code)] = instruction
                code.append(lib.POPART_RETURN)

    def _tasks(self, stage: Stage) -> list[int]:
        positions = []
        for number, task in enumerate(stage.tasks):
            positions.append(len(self.words))
            for kernel, arguments in task:
                self.calls.append((len(self.words), number, kernel.nest))
                self.words += [self._library.address(kernel), len(arguments) + 1]
                for access in arguments:
                    self.words += self.address(access.buffer, access.offset)
                self.words += [ARENA_SLOT, self._scratch_start + number * self._scratch_bytes]
            self.words.append(0)
        return positions

    def _repeat(self, repeat: Repeat) -> None:
        code, counter = self._code, self._slot(repeat)
        code += [lib.POPART_POINT, counter, ABSOLUTE_SLOT, repeat.loop.length]
        for item, first, _ in repeat.loop.items:
            assert item.parent is not None
            code += [lib.POPART_POINT, self._slot(item), *self.address(item.parent, first)]
        start = len(code)
        if repeat.loop.guard:
            code += [lib.POPART_UNLESS, *self.address(repeat.loop.guard), 0]
            self._jumps.append(len(code) - 1)
        self._encode(repeat.body)
        for item, _, step in repeat.loop.items:
            code += [lib.POPART_POINT, self._slot(item), *self.address(item, step)]
        code += [lib.POPART_AGAIN, counter, start]
        self._jumps.append(len(code) - 1)
        if repeat.loop.guard:
            code[start + 3] = len(code)
