"""The four chips, and the overheads of the software that runs on them.

docs/ipu.md gives each figure's source, and says which are fitted and which are assumed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Overheads:
    """In tile cycles, unless the name says otherwise."""

    vertex: float = 120
    """Starting a matrix kernel on the workers."""
    half_pass: float = 202
    """Loading one block of 8-bit or 16-bit weights into the matrix unit, and refilling it."""
    float_pass: float = 314
    """The same for 32-bit weights."""
    setup: float = 1087
    """The copies that lay a product's operands out for its kernel, and clear its partials."""
    launch: float = 288
    """Starting any other compute set."""
    exchange_efficiency: float = 0.87
    """The share of an exchange's cycles in which the busiest tile moves data."""
    transpose_per_byte: float = 0.25
    """Changing which axis is contiguous."""


@dataclass(frozen=True)
class Chip:
    name: str
    version: str
    tiles: int
    tile_bytes: int
    hertz: float
    half_flops: int
    """Per tile and cycle, with float16 partials."""
    mixed_flops: int
    """For float16 operands with float32 partials."""
    float_flops: int
    quarter_flops: int = 0
    """For 8-bit floats, or 0 if the chip has none."""
    workers: int = 6
    sync_cycles: float = 150
    exchange_bytes_per_cycle: float = 4
    pairs_share_exchange: bool = True
    """Whether two neighbouring tiles take the same data at twice the rate."""
    link_bytes_per_second: float = 64e9
    link_seconds: float = 0.52e-6
    hop_seconds: float = 0.16e-6
    host_bytes_per_second: float = 5.5e9
    host_seconds: float = 8.8e-6
    remote_bytes_per_second: float = 5.5e9
    overheads: Overheads = Overheads()


_GC200 = Chip("gc200", "ipu2", 1472, 638_976, 1.325e9, 128, 64, 32)

CHIPS = {
    each.name: each
    for each in (
        Chip(
            "gc2", "ipu1", 1216, 262_144, 1.6e9, 64, 64, 16, sync_cycles=212,
            pairs_share_exchange=False,
        ),
        _GC200,
        replace(_GC200, name="bow", hertz=1.85e9),
        replace(_GC200, name="c600", version="ipu21", hertz=1.5e9, quarter_flops=256),
    )
}  # fmt: skip

# The chip that each of PopART's `ipuVersion`s stands for.
VERSIONS = {"ipu1": "gc2", "ipu2": "gc200", "ipu21": "c600"}
