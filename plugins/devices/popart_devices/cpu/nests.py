"""The statements that a program is lowered to: loop nests, and the few things that are not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import NamedTuple, TypeAlias

from popart import primitives as p
from popart.plugin import DType, Shape, is_float
from popart_devices.cpu.expressions import Access, AxisMap, Buffer, Expression, remap, walk


class Store(NamedTuple):
    """`at` is the computed index of `access`, if it has one."""

    access: Access
    value: Expression
    at: Expression | None = None


@dataclass(frozen=True, eq=False)
class Nest:
    """Stores at every point of a box. At each point, all loads come before all stores.

    A store that does not move along the `reduced` axes happens once they are done, and only such
    a store may hold a reduction or a product.
    """

    sizes: Shape
    stores: tuple[Store, ...]
    vector: int | None
    """The axis that vector lanes run along."""
    reduced: frozenset[int] = frozenset()
    serial: frozenset[int] = frozenset()
    """Axes along which stores may collide, so that they run in order."""
    overwrites: bool = False
    """Whether it writes elements that an earlier statement wrote."""
    pinned: bool = False
    """Whether it has to stay where the program put it."""
    origins: tuple[str, ...] = ()

    @cached_property
    def roots(self) -> list[Expression]:
        return [x for store in self.stores for x in (store.value, store.at) if x]

    @cached_property
    def nodes(self) -> list[Expression]:
        return walk(self.roots)

    @cached_property
    def reads(self) -> list[Access]:
        return [node.access for node in self.nodes if node.access]

    @cached_property
    def writes(self) -> list[Access]:
        return [store.access for store in self.stores]

    @cached_property
    def arguments(self) -> list[Access]:
        """Its kernel takes one address for each of these."""
        return list(dict.fromkeys([*self.writes, *self.reads]))

    @cached_property
    def widest(self) -> DType:
        """The type that decides how many lanes a vector has."""
        computed = [node.dtype for node in self.nodes if is_float(node.dtype)]
        return max(computed or [x.buffer.dtype for x in self.writes], key=lambda x: x.itemsize)

    @cached_property
    def product(self) -> Expression | None:
        return next((node for node in self.nodes if node.kind == "product"), None)

    @cached_property
    def factors(self) -> list[Access]:
        """The product's operand that gives a tile its rows, and the one that gives its columns."""
        assert self.product is not None
        return [operand.access for operand in self.product.operands if operand.access]

    @cached_property
    def transposed_axis(self) -> int | None:
        """If it is only a copy that turns a matrix, the axis along which it reads."""
        if self.vector is None or self.reduced or len(self.stores) > 1 or self.serial:
            return None
        [store] = self.stores
        if not store.value.is_plain_load or store.access.strides[self.vector] != 1:
            return None
        strides = self.reads[0].strides
        along = [
            axis for axis, stride in enumerate(strides) if stride == 1 and self.sizes[axis] > 1
        ]
        if abs(strides[self.vector]) < 2 or not along:
            return None
        return max(along, key=self.sizes.__getitem__)

    @property
    def points(self) -> int:
        return prod(self.sizes)

    @property
    def result_bytes(self) -> int:
        """The size of what it reduces to."""
        kept = prod(size for axis, size in enumerate(self.sizes) if axis not in self.reduced)
        return kept * sum(x.dtype.itemsize for x in self.nodes if x.kind in ("reduce", "product"))

    def traffic(self, sizes: Shape) -> int:
        """The bytes that a tile of these sizes reads and writes."""
        return sum(
            x.footprint(sizes) * x.buffer.dtype.itemsize for x in (*self.reads, *self.writes)
        )

    def is_inner(self, access: Access) -> bool:
        return any(access.strides[axis] for axis in self.reduced)

    def remapped(self, sizes: Sequence[int], axes: AxisMap) -> Nest:
        """The same nest over other axes. The vector axis is the one that takes single steps."""
        if tuple(sizes) == self.sizes and list(axes) == [(axis, 1) for axis in range(len(sizes))]:
            return self
        roots = iter(remap(self.roots, axes))
        stores = [
            Store(store.access.remap(axes), next(roots), store.at and next(roots))
            for store in self.stores
        ]

        def following(old: frozenset[int]) -> frozenset[int]:
            return frozenset(new for new, (axis, _) in enumerate(axes) if axis in old)

        lanes = (new for new, source in enumerate(axes) if source == (self.vector, 1))
        return replace(
            self,
            sizes=tuple(sizes),
            stores=tuple(stores),
            vector=None if self.vector is None else next(lanes, None),
            reduced=following(self.reduced),
            serial=following(self.serial),
        )

    def simplified(self) -> Nest:
        """With the axes in memory order, and merged wherever every access allows."""
        if len(self.sizes) < 2 and 1 not in self.sizes:
            return self
        touched = [*self.writes, *self.reads]
        guides = sorted(touched, key=lambda access: -sum(map(bool, access.strides)))
        order = memory_order(self.sizes, guides[0].strides)
        in_sequence = iter(sorted(self.serial))
        order = [next(in_sequence) if axis in self.serial else axis for axis in order]
        sizes: list[int] = []
        kept: list[int] = []
        for inner in reversed(order):
            for position, axis in enumerate(kept):
                if (
                    inner != self.vector
                    and (inner in self.reduced) == (axis in self.reduced)
                    and self.serial.isdisjoint((inner, axis))
                    and all(x.strides[inner] == x.strides[axis] * sizes[position] for x in touched)
                ):
                    sizes[position] *= self.sizes[inner]
                    break
            else:
                sizes.append(self.sizes[inner])
                kept.append(inner)
        if kept[::-1] == list(range(len(self.sizes))):
            return self
        return self.remapped(sizes[::-1], [(axis, 1) for axis in reversed(kept)])


def memory_order(sizes: Shape, strides: Shape) -> list[int]:
    """The axes longer than 1, outermost first. A broadcast one stays beside its neighbour."""
    keys, inner = {}, 0.0
    for axis in reversed(range(len(sizes))):
        if sizes[axis] > 1:
            inner = keys[axis] = abs(strides[axis]) or inner + 0.01
    return sorted(keys, key=lambda axis: (-keys[axis], axis))


@dataclass(eq=False)
class Loop:
    body: list[Statement]
    length: int
    items: list[tuple[Buffer, int, int]] = field(default_factory=list)
    """Each ITEM buffer, with its first offset in its parent and its step."""
    guard: Buffer | None = None
    """A boolean that has to hold for an iteration to start."""


@dataclass(eq=False)
class Check:
    """Stops the run if the byte at `failed` is set."""

    failed: Access
    witness: Access
    equation: p.Equation


@dataclass(eq=False)
class HostCall:
    """An equation that NumPy evaluates, on buffers in C order."""

    equation: p.Equation
    inputs: list[Buffer]
    outputs: list[Buffer]


Statement: TypeAlias = Nest | Loop | Check | HostCall


def leaves(statements: Sequence[Statement]) -> Iterator[Nest | Check | HostCall]:
    for statement in statements:
        yield from leaves(statement.body) if isinstance(statement, Loop) else [statement]


def buffers_of(statement: Statement) -> tuple[list[Buffer], list[Buffer]]:
    """The buffers that a statement reads, and those that it writes."""
    if isinstance(statement, Nest):
        return [x.buffer for x in statement.reads], [x.buffer for x in statement.writes]
    if isinstance(statement, Check):
        return [statement.failed.buffer, statement.witness.buffer], []
    if isinstance(statement, HostCall):
        return statement.inputs, statement.outputs
    inside = list(map(buffers_of, statement.body))
    reads = [x.root for each, _ in inside for x in each] + list(filter(None, [statement.guard]))
    return reads, [x.root for _, each in inside for x in each]
