"""A position in a nest's box, and the loads and stores of vectors there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from popart.plugin import BOOL, INT64, Shape
from popart_devices.cpu.codegen.builder import Builder, Value
from popart_devices.cpu.expressions import POSITIONS, Access

_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True)
class Cursor:
    builder: Builder
    addresses: Mapping[Access, tuple[str, int]]
    """Each is a pointer and a constant, kept apart so that unrolled code shares the pointer."""
    vector: int | None
    lanes: int
    count: int = 1
    """How many of the lanes are inside the box."""

    def moved(self, axis: int, distance: Value | int) -> Cursor:
        addresses = dict(self.addresses)
        for access, (pointer, offset) in self.addresses.items():
            if step := access.strides[axis] * access.buffer.unit:
                if isinstance(distance, int):
                    addresses[access] = pointer, offset + distance * step
                else:
                    addresses[access] = self.builder.offset(pointer, distance * step), offset
        return replace(self, addresses=addresses)

    def only(self, accesses: Iterable[Access]) -> Cursor:
        return replace(self, addresses={access: self.addresses[access] for access in accesses})

    def including(self, access: Access, pointer: str, offset: int = 0) -> Cursor:
        return replace(self, addresses={**self.addresses, access: (pointer, offset)})

    def blocks(self, axis: int | None, size: int, step: int) -> Iterator[tuple[Cursor, int]]:
        for start, length in self.builder.blocks(size, step):
            yield self if axis is None else self.moved(axis, start), length

    def boxes(
        self, axes: Sequence[int], sizes: Shape, steps: Shape
    ) -> Iterator[tuple[Cursor, dict[int, int]]]:
        """Loops over blocks of `steps` along `axes`. Yields for each shape that a block has."""
        if not axes:
            yield self, {}
            return
        for outer, length in self.blocks(axes[0], sizes[axes[0]], steps[0]):
            for inner, lengths in outer.boxes(axes[1:], sizes, steps[1:]):
                yield inner, {axes[0]: length, **lengths}

    def sweep(self, axes: Sequence[int], sizes: Shape) -> Iterator[Cursor]:
        """Yields once, inside nested loops over `axes`."""
        if not axes:
            yield self
            return
        for cursor, _ in self.blocks(axes[0], sizes[axes[0]], 1):
            yield from cursor.sweep(axes[1:], sizes)

    def vectors(self, length: int) -> list[Cursor]:
        """The next `length` elements of the vector axis, one vector at a time."""
        return [
            replace(
                self if self.vector is None else self.moved(self.vector, start),
                count=min(self.lanes, length - start),
            )
            for start in range(0, length, self.lanes)
        ]

    @property
    def mask(self) -> Value:
        return self.builder.vector([lane < self.count for lane in range(self.lanes)], BOOL)

    def pointer(self, access: Access) -> str:
        return self.builder.offset(*self.addresses[access])

    def _locate(self, access: Access, index: Value | None) -> tuple[str, int | None]:
        """An address with its type, and the stride between lanes: None for an address each."""
        builder, pointer = self.builder, self.pointer(access)
        stride = 0 if self.vector is None or self.lanes == 1 else access.strides[self.vector]
        if index is not None and index.lanes == 1:
            pointer, index = (
                builder.offset(pointer, index * (access.jump * access.buffer.unit)),
                None,
            )
        if index is None and stride in (0, 1) and not (stride and access.buffer is POSITIONS):
            return f"ptr {pointer}", stride
        steps = builder.vector(
            [lane * stride * access.buffer.unit for lane in range(self.lanes)], INT64
        )
        if index is not None:
            steps = steps + index * (access.jump * access.buffer.unit)
        return f"<{self.lanes} x ptr> {builder.offset(pointer, steps)}", None

    def load(self, access: Access, index: Value | None = None) -> Value:
        """A scalar if it is the same in every lane. Lanes outside the box are zero."""
        builder, (address, stride) = self.builder, self._locate(access, index)
        dtype = _BYTE if access.buffer.dtype == BOOL else access.buffer.dtype
        zero = builder.constant(0, dtype, 1 if stride == 0 else self.lanes)
        if access.buffer is POSITIONS:
            return builder.emit(f"ptrtoint {address} to {zero.type}", dtype, zero.lanes)
        if stride == 0 or (stride == 1 and self.count == self.lanes):
            value = builder.emit(f"load {zero.type}, {address}, align 1", dtype, zero.lanes)
        else:
            name = "llvm.masked.load" if stride else "llvm.masked.gather"
            value = builder.call(
                name, [_aligned(address, access), self.mask, zero], dtype, self.lanes
            )
        return value.differs(0) if access.buffer.dtype == BOOL else value

    def store(self, access: Access, value: Value, index: Value | None = None) -> None:
        builder, (address, stride) = self.builder, self._locate(access, index)
        value = value.cast("zext", _BYTE) if value.dtype == BOOL else value
        value = value.lane(0) if stride == 0 else value.splat(self.lanes)
        if stride is None:
            operands = [value, _aligned(address, access), self.mask]
            builder.line(builder.call_text("llvm.masked.scatter", operands, "void"))
            return
        # Not a masked store: the next load of the lanes that it skips would have to wait for it.
        if self.count < value.lanes:
            value = value.shuffle(value, range(self.count)) if self.count > 1 else value.lane(0)
        builder.line(f"store {value}, {address}, align 1")

    def prefetch(self, access: Access, *, for_writing: bool = False, soon: bool = True) -> None:
        """Into the L1 cache if it is needed `soon`, and otherwise the L2."""
        hints = int(for_writing), 3 if soon else 2, 1
        operands = [f"ptr {self.pointer(access)}", *(f"i32 {hint}" for hint in hints)]
        self.builder.line(self.builder.call_text("llvm.prefetch", operands, "void"))


def _aligned(address: str, access: Access) -> str:
    kind, pointer = address.rsplit(" ", 1)
    return f"{kind} align {access.buffer.dtype.alignment} {pointer}"
