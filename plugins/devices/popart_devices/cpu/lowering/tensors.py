"""A tensor as an expression that has not been stored yet, and views of it as changes of index.

Each dimension is made of one or more axes, so that even a reshape of a transpose needs no copy.
A view that strides cannot express returns None, and the caller stores the tensor first.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import NamedTuple, TypeAlias

from popart.plugin import Shape
from popart_devices.cpu.expressions import Access, Buffer, Expression, load, remap, walk
from popart_devices.cpu.nests import memory_order


class Axis(NamedTuple):
    """An axis of a view: `size` steps of `step` along the axis `source` of the original."""

    size: int
    source: int | None
    step: int = 1


Dimensions: TypeAlias = tuple[Shape, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    dimensions: Dimensions
    """For each dimension the sizes of its axes, outermost first. None has size 1."""
    expression: Expression

    @cached_property
    def sizes(self) -> Shape:
        return tuple(size for dimension in self.dimensions for size in dimension)

    @property
    def shape(self) -> Shape:
        return tuple(map(prod, self.dimensions))

    @cached_property
    def nodes(self) -> list[Expression]:
        return walk([self.expression])

    @cached_property
    def accesses(self) -> list[Access]:
        return [node.access for node in self.nodes if node.access]

    @property
    def access(self) -> Access:
        """Where a tensor that is a plain load lies."""
        assert self.expression.access is not None
        return self.expression.access

    @property
    def axes(self) -> list[list[Axis]]:
        numbers = iter(range(len(self.sizes)))
        return [[Axis(size, next(numbers)) for size in each] for each in self.dimensions]

    def axes_of(self, dimensions: Iterable[int]) -> frozenset[int]:
        bounds = list(accumulate(map(len, self.dimensions), initial=0))
        return frozenset(axis for each in dimensions for axis in range(*bounds[each : each + 2]))

    def viewed(self, dimensions: Sequence[Sequence[Axis]], starts: Shape = ()) -> Tensor:
        kept = [[axis for axis in each if axis.size != 1] for each in dimensions]
        sizes = tuple(tuple(axis.size for axis in each) for each in kept)
        mapping = [(axis.source, axis.step) for each in kept for axis in each]
        if mapping == [(axis, 1) for axis in range(len(self.sizes))] and not any(starts):
            return Tensor(sizes, self.expression)
        return Tensor(sizes, remap([self.expression], mapping, starts)[0])

    def _merge(self, axes: Sequence[Axis]) -> list[Axis]:
        merged: list[Axis] = []
        for axis in axes:
            outer, inner = merged[-1].source if merged else None, axis.source
            if (
                outer is not None
                and inner is not None
                and all(x.strides[outer] == x.strides[inner] * axis.size for x in self.accesses)
            ):
                merged[-1] = Axis(merged[-1].size * axis.size, inner)
            else:
                merged.append(axis)
        return merged

    def merged(self) -> Tensor:
        """With as few axes in each dimension as its accesses allow."""
        if all(len(each) < 2 for each in self.dimensions):
            return self
        return self.viewed([self._merge(each) for each in self.axes])

    def transpose(self, order: Sequence[int]) -> Tensor:
        axes = self.axes
        return self.viewed([axes[dimension] for dimension in order])

    def broadcast(self, shape: Shape) -> Tensor:
        return self.viewed(
            [each or [Axis(n, None)] for each, n in zip(self.axes, shape, strict=True)]
        )

    def reshape(self, shape: Shape) -> Tensor | None:
        carved = _carve(self._merge([axis for each in self.axes for axis in each]), shape)
        return None if carved is None else self.viewed(carved)

    def refined(self, dimensions: Dimensions) -> Tensor:
        """Over finer axes, such as those from `common_dimensions`."""
        if dimensions == self.dimensions:
            return self
        pairs = zip(self.axes, dimensions, strict=True)
        return self.viewed([[x for part in _carve(*pair) or [] for x in part] for pair in pairs])

    def slice(self, starts: Shape, steps: Shape, shape: Shape) -> Tensor | None:
        offsets, dimensions = [0] * len(self.sizes), []
        for axes, start, step, size in zip(self.axes, starts, steps, shape, strict=True):
            kept: list[Axis] = []
            for position, axis in enumerate(axes):
                assert axis.source is not None
                inner = prod(each.size for each in axes[position + 1 :])
                offsets[axis.source], start = divmod(start, inner)
                if inner == 1 or (step == 1 and start == 0 and size % inner == 0):
                    kept = [Axis(size // inner, axis.source, step), *axes[position + 1 :]]
                    break
                if not 0 <= start + (size - 1) * step < inner:
                    return None
            dimensions.append(kept)
        return self.viewed(dimensions, tuple(offsets))

    def windows(
        self, counts: Shape, sizes: Shape, strides: Shape, dilations: Shape
    ) -> Tensor | None:
        leading, sliding = self.axes[: -len(sizes)], self.axes[-len(sizes) :]
        if any(len(each) > 1 for each in sliding):
            return None
        sources = [each[0].source if each else None for each in sliding] * 2
        added = map(Axis, (*counts, *sizes), sources, (*strides, *dilations))
        return self.viewed([*leading, *([axis] for axis in added)])

    @cached_property
    def guide(self) -> Access | None:
        """The load that a copy of this tensor is best laid out like: one that most data follows."""
        sized = [(access, access.footprint(self.sizes)) for access in self.accesses]
        votes: dict[int | None, int] = {}
        for access, footprint in sized:
            inner = innermost(self.sizes, access)
            votes[inner] = votes.get(inner, 0) + footprint
        ranked = [((votes[innermost(self.sizes, x)], size), x) for x, size in sized if size > 1]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def axis_order(self) -> list[int]:
        strides = self.guide.strides if self.guide else (0,) * len(self.sizes)
        return memory_order(self.sizes, strides)

    def dimension_order(self) -> Shape:
        """The dimensions in the order of `axis_order`, outermost first, those of size 1 leading."""
        rank = {axis: position for position, axis in enumerate(self.axis_order())}
        keys = [
            max((rank.get(x, -1) for x in self.axes_of([i])), default=-1)
            for i in range(len(self.shape))
        ]
        return tuple(sorted(range(len(keys)), key=keys.__getitem__))


def innermost(sizes: Shape, access: Access) -> int | None:
    moving = [axis for axis, stride in enumerate(access.strides) if stride and sizes[axis] > 1]
    return min(moving, key=lambda axis: (abs(access.strides[axis]), -sizes[axis]), default=None)


def _carve(axes: Sequence[Axis], shape: Shape) -> list[list[Axis]] | None:
    """Deal a run of axes out to dimensions of `shape`, splitting those that straddle two."""
    pending, dimensions = list(reversed(axes)), []
    for size in shape:
        dimension = []
        while size > 1:
            axis = pending.pop()
            if axis.size % size == 0 and axis.size > size:
                pending.append(axis._replace(size=axis.size // size))
                axis = Axis(size, axis.source, axis.step * axis.size // size)
            elif size % axis.size:
                return None
            dimension.append(axis)
            size //= axis.size
        dimensions.append(dimension)
    return dimensions


def common_axes(splits: Iterable[Shape]) -> Shape | None:
    """The coarsest way to split one dimension that refines all of `splits`, if there is one."""
    bounds = sorted({x for split in splits for x in accumulate(reversed(split), mul, initial=1)})
    if any(outer % inner for inner, outer in pairwise(bounds)):
        return None
    return tuple(outer // inner for inner, outer in pairwise(bounds))[::-1]


def common_dimensions(tensors: Sequence[Tensor]) -> Dimensions | None:
    first = tensors[0].dimensions
    if all(tensor.dimensions == first for tensor in tensors):
        return first
    found = [common_axes(each) for each in zip(*(x.dimensions for x in tensors), strict=True)]
    return None if None in found else tuple(each or () for each in found)


def single_axes(shape: Shape) -> Dimensions:
    return tuple(() if size == 1 else (size,) for size in shape)


def dense_strides(sizes: Shape, order: Sequence[int]) -> Shape:
    """Strides that pack the axes in `order`, outermost first. Other axes do not move."""
    strides, stride = [0] * len(sizes), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * sizes[axis]
    return tuple(strides)


def strided(buffer: Buffer, shape: Shape, strides: Shape, offset: int = 0) -> Tensor:
    moving = tuple(stride for size, stride in zip(shape, strides, strict=True) if size != 1)
    return Tensor(single_axes(shape), load(Access(buffer, offset, moving)))


def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
    return strided(
        buffer, shape, dense_strides(shape, range(len(shape)) if order is None else order)
    )
