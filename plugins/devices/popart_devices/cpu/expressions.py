"""Buffers, and scalar expressions over the axes of a loop nest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import prod
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from popart import primitives as p
from popart.plugin import INT64, DType, NDArray, Shape

# For each new axis: the old axis that it walks (None for a broadcast), and in steps of how many.
AxisMap: TypeAlias = Sequence[tuple[int | None, int]]


class Storage(Enum):
    TEMPORARY = auto()
    CONSTANT = auto()
    STATE = auto()
    ARGUMENT = auto()
    """An input or an anchor, whose address the caller gives on each run."""
    ITEM = auto()
    """The part of `parent` that one iteration of a loop sees."""


@dataclass(eq=False, repr=False)
class Buffer:
    dtype: DType
    size: int
    storage: Storage = Storage.TEMPORARY
    data: NDArray | None = None
    parent: Buffer | None = None
    depth: int = 0
    """How many of the enclosing loops can change its contents from one iteration to the next."""

    @property
    def root(self) -> Buffer:
        return self.parent.root if self.parent else self

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def unit(self) -> int:
        """How far an address moves for each element."""
        return 1 if self is POSITIONS else self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.storage.name.lower()}{id(self) // 16 % 10000}"


# Reading this gives the offset that was asked for, which makes an iota one more strided access.
POSITIONS = Buffer(INT64, 0, Storage.CONSTANT)


class Access(NamedTuple):
    """The element at `offset + sum(position * strides)`, plus `jump` times a computed index."""

    buffer: Buffer
    offset: int
    strides: Shape
    jump: int = 0

    def remap(self, axes: AxisMap, starts: Shape = ()) -> Access:
        offset = self.offset + sum(a * b for a, b in zip(starts, self.strides, strict=False))
        strides = tuple(0 if old is None else self.strides[old] * step for old, step in axes)
        return Access(self.buffer, offset, strides, self.jump)

    def footprint(self, sizes: Shape) -> int:
        """About how many distinct elements a nest of these sizes touches."""
        if self.buffer is POSITIONS:
            return 0
        if self.jump:
            return min(prod(sizes), self.buffer.size)
        moving = [(size, abs(step)) for size, step in zip(sizes, self.strides, strict=True) if step]
        return min(prod(size for size, _ in moving), 1 + sum((n - 1) * step for n, step in moving))

    def rows(self, sizes: Shape) -> tuple[int, int] | None:
        """The axis that steps through the buffer in separate rows, and the span of all of them.

        Nests that cut such axes of one span into equal shares each touch the same part of it.
        """
        moving = [axis for axis, size in enumerate(sizes) if size > 1 and self.strides[axis]]
        axis = max(moving, key=self.strides.__getitem__, default=None)
        if axis is None or self.jump:
            return None
        low, high = self.extent((*sizes[:axis], 1, *sizes[axis + 1 :]))
        stride = self.strides[axis]
        return (axis, stride * sizes[axis]) if low >= 0 and high <= stride else None

    def extent(self, sizes: Shape) -> tuple[int, int]:
        """The half-open range of offsets that a nest of these sizes stays in."""
        if self.jump:
            return 0, self.buffer.size
        reaches = [(size - 1) * stride for size, stride in zip(sizes, self.strides, strict=True)]
        below, above = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches)
        return self.offset + below, self.offset + above + 1


@dataclass(frozen=True, eq=False)
class Expression:
    """Equal expressions are one object. `kind` is one of:

    - "constant", with the bytes of its `value`;
    - "load" of `access`, whose computed index, if it has one, is the operand;
    - "apply" of the elementwise `primitive`;
    - "reduce" by `primitive` over the nest's reduced axes;
    - "product": the sum over those axes of two loads multiplied.
    """

    kind: str
    dtype: DType
    operands: tuple[Expression, ...] = ()
    primitive: p.Primitive | None = None
    access: Access | None = None
    value: bytes = b""

    @property
    def is_plain_load(self) -> bool:
        return self.access is not None and not self.operands and self.access.buffer is not POSITIONS


_interned: WeakValueDictionary[object, Expression] = WeakValueDictionary()


def expression(
    kind: str,
    dtype: DType,
    operands: Sequence[Expression] = (),
    primitive: p.Primitive | None = None,
    access: Access | None = None,
    value: bytes = b"",
) -> Expression:
    # By identity: a key that held the operands would free long chains by deep recursion.
    key = kind, dtype, tuple(map(id, operands)), primitive, access, value
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Expression(kind, dtype, tuple(operands), primitive, access, value)
    return found


def constant(value: object, dtype: DType) -> Expression:
    return expression("constant", dtype, value=np.asarray(value, dtype).tobytes())


def load(access: Access, index: Expression | None = None) -> Expression:
    return expression("load", access.buffer.dtype, [index] if index else [], access=access)


def apply(primitive: p.Primitive, *operands: Expression, dtype: DType | None = None) -> Expression:
    return expression("apply", operands[0].dtype if dtype is None else dtype, operands, primitive)


def walk(roots: Iterable[Expression]) -> list[Expression]:
    """Every expression under `roots` once, operands first."""
    order: dict[Expression, None] = {}
    for root in roots:
        _visit(root, order)
    return list(order)


def _visit(node: Expression, order: dict[Expression, None]) -> None:
    # Lowering and merging both bound an expression's size, and so the depth of this.
    for operand in node.operands:
        if operand not in order:
            _visit(operand, order)
    order[node] = None


def rewrite(
    roots: Sequence[Expression], change: Callable[[Expression], Expression | Access | None]
) -> list[Expression]:
    """Rebuild `roots`. `change` gives a node's replacement, or its new access, or None."""
    new: dict[Expression, Expression] = {}
    for node in walk(roots):
        changed = change(node)
        if isinstance(changed, Expression):
            new[node] = changed
        else:
            operands, access = [new[each] for each in node.operands], changed or node.access
            new[node] = expression(
                node.kind, node.dtype, operands, node.primitive, access, node.value
            )
    return [new[root] for root in roots]


def remap(roots: Sequence[Expression], axes: AxisMap, starts: Shape = ()) -> list[Expression]:
    return rewrite(roots, lambda node: node.access and node.access.remap(axes, starts))


_COSTS = {
    **dict.fromkeys([p.DIVIDE, p.SQRT], 4),
    **dict.fromkeys([p.EXP, p.EXPM1, p.LOG, p.LOG1P, p.TANH, p.LOGISTIC, p.ERF], 24),
    **dict.fromkeys([p.POWER, p.SIN, p.COS, p.ATAN2, p.REMAINDER], 600),
}


def cost(nodes: Iterable[Expression]) -> int:
    """Roughly the vector instructions that the arithmetic in `nodes` takes."""
    return sum(_COSTS.get(node.primitive, 1) for node in nodes if node.primitive)
