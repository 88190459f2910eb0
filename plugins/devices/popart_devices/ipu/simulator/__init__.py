"""The C simulator, with NumPy arrays for its results. `simulator.h` defines every field."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from popart.plugin import NDArray, PopartError
from popart_devices.ipu.chips import Chip
from popart_devices.ipu.simulator._simulator import ffi, lib


class Kind(IntEnum):
    RESERVE = lib.IPU_RESERVE
    ALLOCATE = lib.IPU_ALLOCATE
    RELEASE = lib.IPU_RELEASE
    SUPERSTEP = lib.IPU_SUPERSTEP
    LINK = lib.IPU_LINK
    COLLECTIVE = lib.IPU_COLLECTIVE
    HOST = lib.IPU_HOST
    REMOTE = lib.IPU_REMOTE
    REPEAT = lib.IPU_REPEAT
    PIPELINE = lib.IPU_PIPELINE
    STAGE = lib.IPU_STAGE


class Spread(NamedTuple):
    first: int = 0
    each: int = 0
    total: int = 0

    @property
    def reach(self) -> int:
        """How many tiles get something."""
        return -(-self.total // self.each) if self.total else 0

    def on(self, tile: int, tiles: int) -> int:
        return max(0, min(self.each, self.total - (tile - self.first) % tiles * self.each))


NOTHING = Spread()


class Instruction(NamedTuple):
    kind: Kind
    ipu: int = 0
    other: int = 0
    amount: int = 0
    """The header's `count`."""
    work: Spread = NOTHING
    sent: Spread = NOTHING
    received: Spread = NOTHING


class Outcome(NamedTuple):
    cycles: float
    records: NDArray
    tiles: NDArray
    """By IPU and tile."""
    events: NDArray


def _table(struct: str, shape: int | tuple[int, int]) -> NDArray:
    fields = ffi.typeof(struct).fields
    return np.zeros(shape, [(x, "f8" if y.type.cname == "double" else "i8") for x, y in fields])


def simulate(chip: Chip, ipus: int, program: Sequence[Instruction]) -> Outcome:
    hertz, stages = chip.hertz, sum(each.kind is Kind.STAGE for each in program)
    machine = (
        ipus,
        chip.tiles,
        (chip.exchange_bytes_per_cycle * chip.overheads.exchange_efficiency, chip.sync_cycles),
        (chip.link_bytes_per_second / hertz, chip.link_seconds * hertz),
        (chip.host_bytes_per_second / hertz, chip.host_seconds * hertz),
        (chip.remote_bytes_per_second / hertz, chip.host_seconds * hertz),
        chip.hop_seconds * hertz,
    )
    shapes = {"IpuRecord": len(program), "IpuTile": (ipus, chip.tiles), "IpuEvent": stages**2}
    records, tiles, events = tables = [_table(*each) for each in shapes.items()]  # type: ignore[arg-type]
    buffers = [ffi.from_buffer(f"{x}[]", y) for x, y in zip(shapes, tables, strict=True)]
    result = ffi.new("IpuResult *", (*buffers, len(events)))
    try:
        instructions = ffi.new("IpuInstruction[]", list(program))
    except OverflowError:
        raise PopartError("cannot simulate a program whose sizes need over 63 bits") from None
    status = lib.ipu_simulate(ffi.new("IpuMachine *", machine), instructions, len(program), result)
    if status != lib.IPU_OK:
        culprit = f", got {program[result.fault_at]}" if result.fault_at >= 0 else ""
        raise PopartError(
            f"cannot simulate: {ffi.string(lib.ipu_describe(status)).decode()}{culprit}"
        )
    return Outcome(result.cycles, records, tiles, events[: result.event_count])
