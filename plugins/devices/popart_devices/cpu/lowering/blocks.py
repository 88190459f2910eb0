"""Stores tensors: chooses their layouts, and writes the nests that fill them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod

from popart import primitives as p
from popart.plugin import DType, Shape
from popart_devices.cpu.expressions import (
    POSITIONS,
    Access,
    Buffer,
    Expression,
    expression,
    load,
    rewrite,
)
from popart_devices.cpu.lowering.tensors import (
    Tensor,
    common_dimensions,
    dense,
    dense_strides,
    innermost,
    single_axes,
)
from popart_devices.cpu.lowering.wishes import Wish
from popart_devices.cpu.nests import Nest, Statement, Store
from popart_devices.cpu.runtime.memory import Constants
from popart_devices.cpu.target import Target

# Below this many elements, gathering a transposed operand costs less than a kernel to turn it.
_SMALLEST_TRANSPOSE = 256


@dataclass(eq=False)
class Block:
    """The statements of the program, or of one loop's body."""

    target: Target
    constants: Constants
    parent: Block | None = None
    statements: list[Statement] = field(default_factory=list)
    buffers: set[Buffer] = field(default_factory=set)
    origin: str = ""

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    def buffer(self, dtype: DType, size: int) -> Buffer:
        self.buffers.add(buffer := Buffer(dtype, size, depth=self.depth))
        return buffer

    def allocate(self, dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
        return dense(self.buffer(dtype, prod(shape)), shape, order)

    def outermost_for(self, tensor: Tensor) -> Block:
        """The block outside all the loops that `tensor` does not change in."""
        block, needed = self, max((x.buffer.depth for x in tensor.accesses), default=0)
        while block.parent and block.depth > needed:
            block = block.parent
        return block

    def add(self, nest: Nest) -> None:
        if nest.points:
            self.statements.append(replace(nest, origins=(self.origin,)).simplified())

    def align(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors, which have one shape, over one set of axes. Any but the first may move."""
        dimensions = common_dimensions(tensors)
        if dimensions is None:
            tensors = [tensors[0], *map(self.store_plainly, tensors[1:])]
            dimensions = tensors[0].dimensions
        return [tensor.refined(dimensions) for tensor in tensors]

    def copy(self, destination: Tensor, source: Tensor, *, overwrites: bool = False) -> None:
        if 0 in destination.shape:
            return
        destination, source = self.align([destination, source])
        sizes, value = destination.sizes, source.expression
        vector = innermost(sizes, destination.access)
        if not value.is_plain_load:
            value = self._turned(source, vector)
        self.add(Nest(sizes, (Store(destination.access, value),), vector, overwrites=overwrites))

    def _turned(self, tensor: Tensor, vector: int | None) -> Expression:
        """The expression, reading transposed copies of large operands that lie across `vector`."""

        def turn(node: Expression) -> Expression | None:
            access = node.access
            if not access or not node.is_plain_load or vector is None:
                return None
            lies_across = access.strides[vector] and innermost(tensor.sizes, access) != vector
            if not lies_across or access.footprint(tensor.sizes) < _SMALLEST_TRANSPOSE:
                return None
            order = sorted(tensor.axis_order(), key=lambda axis: axis == vector)
            order = [axis for axis in order if access.strides[axis]]
            sizes = tuple(n if axis in order else 1 for axis, n in enumerate(tensor.sizes))
            turned = Access(self.buffer(node.dtype, prod(sizes)), 0, dense_strides(sizes, order))
            self.add(Nest(sizes, (Store(turned, node),), vector))
            return load(turned)

        return rewrite([tensor.expression], turn)[0] if len(tensor.sizes) > 1 else tensor.expression

    def store_plainly(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """A copy that has one axis for each dimension, so that it can take any slice."""
        order = tensor.dimension_order() if order is None else order
        stored = self.allocate(tensor.expression.dtype, tensor.shape, order)
        self.copy(stored, tensor)
        return stored

    def store(self, tensor: Tensor, wish: Wish | None = None) -> Tensor:
        """A copy that follows `wish` if that takes no transpose, and otherwise its operands."""
        if wish and (not tensor.guide or ends_alike(tensor, wish.order)):
            return self.store_plainly(tensor, wish.order)
        buffer = self.buffer(tensor.expression.dtype, prod(tensor.sizes))
        strides = dense_strides(tensor.sizes, tensor.axis_order())
        stored = Tensor(tensor.dimensions, load(Access(buffer, 0, strides)))
        self.copy(stored, tensor)
        return stored.merged()

    def reduce(self, tensor: Tensor, combine: p.Primitive, dimensions: Shape) -> Tensor:
        sizes, reduced, dtype = tensor.sizes, tensor.axes_of(dimensions), tensor.expression.dtype
        order = tensor.axis_order()
        kept = [axis for axis in order if axis not in reduced]
        vector = order[-1] if order else None
        if tensor.guide:
            vector = innermost(sizes, tensor.guide)
        buffer = self.buffer(dtype, prod(sizes[axis] for axis in kept))
        access = Access(buffer, 0, dense_strides(sizes, kept))
        value = self._turned(tensor, vector)
        total = expression("reduce", dtype, [value], combine) if reduced else value
        self.add(Nest(sizes, (Store(access, total),), vector, reduced))
        remaining = [[] if i in dimensions else each for i, each in enumerate(tensor.axes)]
        return Tensor(tensor.dimensions, load(access)).viewed(remaining).merged()


def ends_alike(tensor: Tensor, order: Shape) -> bool:
    """Whether a layout in `order` would have the tensor's own innermost axis."""
    wide = [dimension for dimension in order if tensor.dimensions[dimension]]
    return not wide or tensor.axis_order()[-1] == max(tensor.axes_of(wide[-1:]))


def uniform(value: Expression, shape: Shape) -> Tensor:
    return Tensor(single_axes(shape), value)


def positions(size: int) -> Tensor:
    return dense(POSITIONS, (size,))
