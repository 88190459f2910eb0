"""A kernel is a nest over one tile, as a function of an array of addresses."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

from popart.plugin import Shape
from popart_devices.cpu.codegen.blocking import choose_blocking
from popart_devices.cpu.codegen.builder import Builder
from popart_devices.cpu.codegen.contraction import Contraction
from popart_devices.cpu.codegen.cursor import Cursor
from popart_devices.cpu.codegen.loops import emit_nest
from popart_devices.cpu.expressions import POSITIONS
from popart_devices.cpu.nests import Nest
from popart_devices.cpu.target import Target


@dataclass(frozen=True, eq=False)
class Kernel:
    """Takes the address of each of the nest's arguments, then that of its scratch memory."""

    nest: Nest
    sizes: Shape
    target: Target

    @cached_property
    def name(self) -> str:
        """A digest of all that decides the code, so that equal kernels are compiled once."""
        nest = self.nest
        slots = {access: number for number, access in enumerate(nest.arguments)}
        numbers = {node: number for number, node in enumerate(nest.nodes)}
        description = (
            (self.sizes, nest.vector, sorted(nest.reduced), sorted(nest.serial)),
            [(x.buffer is POSITIONS, x.buffer.dtype.name, x.strides, x.jump) for x in slots],
            [
                (x.kind, x.dtype.name, x.primitive, x.value, x.access and slots[x.access])
                for x in numbers
            ],
            [[numbers[operand] for operand in x.operands] for x in numbers],
            [(slots[x.access], numbers[x.value], x.at and numbers[x.at]) for x in nest.stores],
            nest.transposed_axis,
        )
        return "kernel_" + hashlib.sha256(repr(description).encode()).hexdigest()[:32]

    @cached_property
    def _lanes(self) -> int:
        if self.nest.vector is None or self.nest.widest.itemsize > 8:
            return 1
        length = self.sizes[self.nest.vector]
        if self.nest.transposed_axis is not None:
            length = max(length, self.sizes[self.nest.transposed_axis])
        return min(self.target.lanes(self.nest.widest), 1 << (length - 1).bit_length())

    @cached_property
    def _contraction(self) -> Contraction | None:
        if not self.nest.product:
            return None
        blocking = choose_blocking(self.nest, self.sizes, self._lanes, self.target)
        return Contraction(self.nest, self.sizes, blocking)

    @property
    def scratch_bytes(self) -> int:
        return self._contraction.scratch_bytes if self._contraction else 0

    def llvm_ir(self) -> str:
        # Without these, LLVM splits 512-bit vectors in two on some processors that have them.
        bits = 8 * self.target.vector_bytes
        builder = Builder(f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"', 1)
        arguments = self.nest.arguments
        *pointers, scratch = (
            builder.named(f"load ptr, ptr {builder.offset(builder.parameters[0], 8 * number)}")
            for number in range(len(arguments) + 1)
        )
        addresses = {access: (x, 0) for access, x in zip(arguments, pointers, strict=True)}
        cursor = Cursor(builder, addresses, self.nest.vector, self._lanes)
        if self._contraction:
            self._contraction.emit(cursor, scratch)
        else:
            emit_nest(self.nest, self.sizes, cursor)
        return builder.module(self.name)
