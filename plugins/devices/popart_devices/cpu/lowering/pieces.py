"""Tensors that are assembled from parts: pads, concatenations, and sums of disjoint pads."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from popart.plugin import Shape
from popart_devices.cpu.expressions import Expression
from popart_devices.cpu.lowering.blocks import Block, ends_alike, uniform
from popart_devices.cpu.lowering.tensors import Tensor
from popart_devices.cpu.lowering.wishes import Wish

# Checking that a sum's pieces are disjoint is quadratic in their number.
_MOST_PIECES = 256


class Piece(NamedTuple):
    tensor: Tensor
    starts: Shape
    steps: Shape

    def within(self, whole: Tensor) -> Tensor:
        part = whole.slice(self.starts, self.steps, self.tensor.shape)
        assert part is not None
        return part

    def avoids(self, other: Piece) -> bool:
        """True only if the two share no element."""
        mine = zip(self.starts, self.steps, self.tensor.shape, strict=True)
        theirs = zip(other.starts, other.steps, other.tensor.shape, strict=True)
        return any(
            a + (m - 1) * s < b or b + (n - 1) * t < a or (a - b) % gcd(s, t)
            for (a, s, m), (b, t, n) in zip(mine, theirs, strict=True)
        )


@dataclass(frozen=True)
class Pieces:
    """Disjoint pieces, with `fill` wherever there is none."""

    shape: Shape
    pieces: tuple[Piece, ...]
    fill: Expression

    def plus(self, other: Pieces) -> Pieces | None:
        """The sum, if it needs no addition."""
        zero_filled = not any(self.fill.value + other.fill.value)
        if not zero_filled or len(self.pieces) + len(other.pieces) > _MOST_PIECES:
            return None
        if not all(mine.avoids(theirs) for mine in self.pieces for theirs in other.pieces):
            return None
        return Pieces(self.shape, self.pieces + other.pieces, self.fill)

    def assemble(self, block: Block, wish: Wish | None) -> Tensor:
        if not self.pieces:
            return uniform(self.fill, self.shape)
        largest = max((piece.tensor for piece in self.pieces), key=lambda x: prod(x.shape))
        order = largest.dimension_order()
        if wish and (wish.firm or ends_alike(largest, wish.order)):
            order = wish.order
        return self.fill_in(block, block.allocate(self.fill.dtype, self.shape, order))

    def fill_in(self, block: Block, whole: Tensor) -> Tensor:
        covered = sum(prod(piece.tensor.shape) for piece in self.pieces) == prod(self.shape)
        is_frame = len(self.pieces) == 1 and set(self.pieces[0].steps) == {1}
        if not (covered or is_frame):
            block.copy(whole, uniform(self.fill, self.shape))
        for piece in self.pieces:
            block.copy(piece.within(whole), piece.tensor, overwrites=not (covered or is_frame))
        if is_frame:
            self._fill_frame(block, whole)
        return whole

    def _fill_frame(self, block: Block, whole: Tensor) -> None:
        [piece] = self.pieces
        starts, shape = [0] * len(self.shape), list(self.shape)
        for dimension in whole.dimension_order():
            low, size = piece.starts[dimension], piece.tensor.shape[dimension]
            for start, stop in (0, low), (low + size, self.shape[dimension]):
                starts[dimension], shape[dimension] = start, stop - start
                if stop > start:
                    slab = Piece(uniform(self.fill, tuple(shape)), tuple(starts), piece.steps)
                    block.copy(slab.within(whole), slab.tensor)
            starts[dimension], shape[dimension] = low, size
