"""Runs a table: one native call, with the GIL released, unless the program calls the host."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from popart.plugin import Executable, NDArray, Shape
from popart_devices.cpu.expressions import Buffer
from popart_devices.cpu.nests import Check, HostCall
from popart_devices.cpu.runtime._pool import ffi, lib
from popart_devices.cpu.runtime.memory import zeroed
from popart_devices.cpu.runtime.table import ARENA_SLOT, FIRST_ARGUMENT_SLOT, Table

# Looked up once: a small step takes less time than a few of these lookups.
_run, _from_buffer, _NULL, _BYTES = lib.popart_run, ffi.from_buffer, ffi.NULL, ffi.typeof("char[]")


@dataclass
class Arena:
    """The temporaries of all of a session's programs, of which only one runs at a time."""

    size: int = 0
    memory: Any = ffi.NULL

    def reserve(self, size: int) -> None:
        if size > self.size:
            self.memory, self.size = ffi.from_buffer(zeroed(size)), size


class Recording(dict[Table, tuple[int, Any]]):
    """For each table: how often it has run, and the timings that the pool has added up."""

    def timings_for(self, table: Table) -> Any:
        runs, timings = self.get(table) or (0, ffi.new("int64_t[]", len(table.words)))
        self[table] = runs + 1, timings
        return timings


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


class NativeExecutable(Executable):
    def __init__(self, table: Table, arena: Arena) -> None:
        arena.reserve(table.arena_bytes)
        self.table, self._arena = table, arena
        self._words = ffi.new("int64_t[]", table.words)
        self._slots = ffi.new("char *[]", table.slot_count)

    def run(self, inputs: Sequence[NDArray], anchors: Sequence[NDArray]) -> None:
        slots, table, slot = self._slots, self.table, FIRST_ARGUMENT_SLOT
        slots[ARENA_SLOT] = self._arena.memory
        for array in (*inputs, *anchors):
            slots[slot] = _from_buffer(_BYTES, array)
            slot += 1
        recorded = recording.get()
        timings = _NULL if recorded is None else recorded.timings_for(table)
        position = _run(self._words, table.start, slots, timings)
        while position in table.stops:
            self._serve(table.stops[position])
            position = _run(self._words, position + 1, slots, timings)

    def _view(self, buffer: Buffer, shape: Shape, offset: int = 0) -> NDArray:
        slot, distance = self.table.address(buffer, offset)
        size = int(np.prod(shape)) * buffer.dtype.itemsize
        start = ffi.cast("char *", int(ffi.cast("uintptr_t", self._slots[slot])) + distance)
        return np.frombuffer(ffi.buffer(start, size), buffer.dtype).reshape(shape)

    def _serve(self, stop: Check | HostCall) -> None:
        equation = stop.equation
        if isinstance(stop, Check):
            # Evaluating a check that has failed raises its error.
            equation.evaluate(
                [self._view(x.buffer, (), x.offset) for x in (stop.failed, stop.witness)]
            )
            raise AssertionError("the device stopped at a check that holds")
        operands = map(self._view, stop.inputs, [var.shape for var in equation.inputs])
        for buffer, result in zip(stop.outputs, equation.evaluate(list(operands)), strict=True):
            self._view(buffer, result.shape)[...] = result
