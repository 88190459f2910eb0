"""The traced array: NumPy's operators and methods, recorded as primitives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from popart import primitives as p
from popart.array.tracing import record, tracing
from popart.errors import PopartError
from popart.tensor_type import (
    BOOL,
    FLOAT32,
    INT64,
    DType,
    NDArray,
    Shape,
    TensorType,
    extremes,
    is_float,
    is_half,
    is_integer,
)

Axes: TypeAlias = int | Iterable[int] | None
Operand: TypeAlias = "Array | float | NDArray | np.generic"
_Index: TypeAlias = SupportsIndex | slice | EllipsisType | None


def _operator(primitive: p.Primitive, *, swap: bool = False) -> Callable[[Array, Operand], Array]:
    if swap:
        return lambda self, other: elementwise(primitive, other, self)
    return lambda self, other: elementwise(primitive, self, other)


class Array:
    """A tensor whose shape and type are known, and whose elements are known only if constant."""

    __slots__ = ("var",)
    __array_ufunc__ = None  # Makes `ndarray + Array` come here.

    def __init__(self, var: p.Var) -> None:
        self.var = var

    @property
    def type(self) -> TensorType:
        return self.var.type

    @property
    def shape(self) -> Shape:
        return self.var.shape

    @property
    def dtype(self) -> DType:
        return self.var.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def value(self) -> NDArray | None:
        """The elements, if they are known at compile time."""
        return self.var.value

    def is_always(self, number: float) -> bool:
        """Whether every element is known at compile time to be `number`."""
        return self.value is not None and bool((self.value == number).all())

    def __repr__(self) -> str:
        return f"Array({self.type})"

    def __bool__(self) -> bool:
        if self.value is None:
            raise PopartError(f"Python cannot branch on a traced {self.type}; use `where`")
        return bool(self.value)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    __add__, __radd__ = _operator(p.ADD), _operator(p.ADD, swap=True)
    __sub__, __rsub__ = _operator(p.SUBTRACT), _operator(p.SUBTRACT, swap=True)
    __mul__, __rmul__ = _operator(p.MULTIPLY), _operator(p.MULTIPLY, swap=True)
    __and__, __rand__ = _operator(p.AND), _operator(p.AND, swap=True)
    __or__, __ror__ = _operator(p.OR), _operator(p.OR, swap=True)
    __xor__, __rxor__ = _operator(p.XOR), _operator(p.XOR, swap=True)
    __lshift__, __rshift__ = _operator(p.SHIFT_LEFT), _operator(p.SHIFT_RIGHT)
    __lt__, __gt__ = _operator(p.LESS), _operator(p.LESS, swap=True)
    __le__, __ge__ = _operator(p.LESS_EQUAL), _operator(p.LESS_EQUAL, swap=True)

    def __eq__(self, other: Operand) -> Array:  # type: ignore[override]
        return elementwise(p.EQUAL, self, other)

    def __ne__(self, other: Operand) -> Array:  # type: ignore[override]
        return elementwise(p.NOT_EQUAL, self, other)

    def __neg__(self) -> Array:
        return bind(p.NEGATE, self)

    def __abs__(self) -> Array:
        return bind(p.ABSOLUTE, self)

    def __invert__(self) -> Array:
        return bind(p.NOT, self)

    def __truediv__(self, other: Operand) -> Array:
        """True division: integers give float32. `divide` keeps them integers."""
        return elementwise(p.DIVIDE, *map(_inexact, promote(self, other)))

    def __rtruediv__(self, other: Operand) -> Array:
        return promote(other, self)[0] / self

    def __pow__(self, other: Operand) -> Array:
        base, exponent = promote(self, other)
        if exponent.shape == ():
            for whole in (1, 2, 3, 4):
                if exponent.is_always(whole):
                    return prod([base] * (whole - 1), start=base)
        return elementwise(p.POWER, base, exponent)

    def __rpow__(self, other: Operand) -> Array:
        return elementwise(p.POWER, other, self)

    def __matmul__(self, other: Operand) -> Array:
        x, y = promote(self, other)
        if not (x.ndim and y.ndim):
            raise PopartError(f"a matrix product needs at least vectors, got {x.type} and {y.type}")
        rank = len(batch := broadcast_shapes(x.shape[:-2], y.shape[:-2]))
        row, inner, column = range(rank, rank + 3)

        def labelled(operand: Array, last: Shape) -> tuple[Array, Shape]:
            # An axis that only broadcasts is dropped, so that the operand is not repeated.
            sizes = dict(enumerate(operand.shape[:-2], rank - len(operand.shape[:-2])))
            kept = [axis for axis, size in sizes.items() if size == batch[axis]]
            shape = [*(batch[axis] for axis in kept), *operand.shape[-2:]]
            return operand.reshape(shape), (*kept, *(last if operand.ndim > 1 else (inner,)))

        (x, left), (y, right) = labelled(x, (row, inner)), labelled(y, (inner, column))
        result = tuple(sorted({*left, *right} - {inner}))
        return bind(p.CONTRACT, x, y, left=left, right=right, result=result)

    def __rmatmul__(self, other: Operand) -> Array:
        return asarray(other) @ self

    def astype(self, dtype: npt.DTypeLike) -> Array:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else bind(p.CONVERT, self, dtype=dtype)

    def reshape(self, *sizes: int | Iterable[int]) -> Array:
        shape = _integers(sizes)
        if shape.count(-1) == 1 and (known := -prod(shape)) > 0 and self.size % known == 0:
            shape = tuple(self.size // known if size == -1 else size for size in shape)
        return self if shape == self.shape else bind(p.RESHAPE, self, shape=shape)

    def transpose(self, *axes: int | Iterable[int]) -> Array:
        unchanged = tuple(range(self.ndim))
        order = tuple(self.axis(axis) for axis in _integers(axes)) or unchanged[::-1]
        return self if order == unchanged else bind(p.TRANSPOSE, self, order=order)

    @property
    def T(self) -> Array:
        return self.transpose()

    def moveaxis(self, source: int, destination: int) -> Array:
        order = [axis for axis in range(self.ndim) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(order)

    def broadcast_to(self, sizes: Iterable[int]) -> Array:
        shape = _integers([sizes])
        x = self.reshape((1,) * (len(shape) - self.ndim), self.shape)
        return x if shape == x.shape else bind(p.BROADCAST, x, shape=shape)

    def squeeze(self, axis: Axes = None) -> Array:
        axes = [i for i in self.axes(axis) if axis is not None or self.shape[i] == 1]
        if any(self.shape[i] != 1 for i in axes):
            raise PopartError(f"can only squeeze axes of size 1, got axes {axes} of {self.type}")
        return self.reshape(size for i, size in enumerate(self.shape) if i not in axes)

    def expand_dims(self, axis: int | Iterable[int]) -> Array:
        wanted = _integers([axis])
        rank = self.ndim + len(wanted)
        axes, sizes = normalise_axes(wanted, rank), iter(self.shape)
        return self.reshape(1 if i in axes else next(sizes) for i in range(rank))

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> Array:
        """Basic indexing: integers, slices, None and `...`. For arrays of indices use `take`."""
        items = list(index) if isinstance(index, tuple) else [index]
        if not any(item is ... for item in items):
            items.append(...)
        spare = self.ndim - sum(item is not None and item is not ... for item in items)
        if spare < 0:
            raise PopartError(f"{index} has too many indices for {self.type}")
        ranges: list[range] = []
        shape: list[int] = []
        for item in items:
            if item is None:
                shape.append(1)
            elif item is ... or isinstance(item, slice):
                for each in [slice(None)] * spare if item is ... else [item]:
                    ranges.append(range(self.shape[len(ranges)])[each])
                    shape.append(len(ranges[-1]))
            else:
                position, size = item.__index__(), self.shape[len(ranges)]
                if not -size <= position < size:
                    raise PopartError(f"needs an index in [{-size}, {size}), got {position}")
                ranges.append(range(position % size, position % size + 1))
        if ranges == [range(size) for size in self.shape]:
            return self.reshape(shape)
        starts = tuple(each.start if each else 0 for each in ranges)
        steps = tuple(each.step if len(each) > 1 else 1 for each in ranges)
        sizes = tuple(map(len, ranges))
        return bind(p.SLICE, self, starts=starts, steps=steps, shape=sizes).reshape(shape)

    def axis(self, axis: int) -> int:
        """`axis` counted from the front, checked against the rank."""
        return normalise_axes(axis, self.ndim)[0]

    def axes(self, axis: Axes) -> Shape:
        """Likewise for several axes, sorted. None means all of them."""
        return normalise_axes(axis, self.ndim)

    def _reduce(self, combine: p.Primitive, axis: Axes, keepdims: bool) -> Array:
        axes = self.axes(axis)
        wide = tuple(each for each in axes if self.shape[each] != 1)
        result = bind(p.REDUCE, self, combine=combine, axes=wide) if wide else self
        return result if keepdims else result.squeeze(axes)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Array:
        counted = self.astype(INT64) if self.dtype == BOOL else self
        return counted._reduce(p.ADD, axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._reduce(p.MULTIPLY, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._reduce(p.MAXIMUM, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return self._reduce(p.MINIMUM, axis, keepdims)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return self.astype(BOOL).max(axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return self.astype(BOOL).min(axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Array:
        axes = self.axes(axis)
        total = _inexact(self).sum(axes, keepdims)
        return total / float(prod(self.shape[each] for each in axes))


def _integers(items: Iterable[int | Iterable[int]]) -> Shape:
    return tuple(
        int(each) for item in items for each in (item if isinstance(item, Iterable) else [item])
    )


def _inexact(x: Array) -> Array:
    return x if is_float(x.dtype) else x.astype(FLOAT32)


def normalise_axes(axis: Axes, rank: int) -> Shape:
    given = tuple(range(rank)) if axis is None else _integers([axis])
    axes = {each % rank for each in given if -rank <= each < rank}
    if len(axes) != len(given):
        raise PopartError(f"needs distinct axes in [{-rank}, {rank}), got {list(given)}")
    return tuple(sorted(axes))


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise PopartError(f"shapes {listed} do not broadcast") from None


def bind(primitive: p.Primitive, *operands: Array, **parameters: Any) -> Array:
    """Apply a primitive that has one result."""
    return Array(record(primitive, [x.var for x in operands], **parameters)[0])


def asarray(x: Operand | Sequence[Any], dtype: npt.DTypeLike | None = None) -> Array:
    if isinstance(x, Array):
        return x if dtype is None else x.astype(dtype)
    return Array(p.Var.constant(np.asarray(x, dtype)))


def promote(*operands: Operand) -> list[Array]:
    """Convert to one element type, by PyTorch's rule.

    Floats outrank integers, which outrank booleans. Within a kind, Python numbers yield to
    arrays, and arrays of rank 0 to larger ones, so that a scalar never widens a tensor.
    """

    def standing(x: Operand) -> tuple[int, int, int]:
        array = asarray(x)
        weight = 0 if type(x) in (bool, int, float) else 2 if array.ndim else 1
        return 2 * is_float(array.dtype) + is_integer(array.dtype), weight, array.dtype.itemsize

    leader = max(operands, key=standing)
    dtype = FLOAT32 if type(leader) is float else asarray(leader).dtype
    return [_as_operand(x, dtype) for x in operands]


def _as_operand(x: Operand, dtype: DType) -> Array:
    if is_half(dtype) and isinstance(x, int | float):
        # The arithmetic will be in float32, and an epsilon or a count must get there intact.
        exact = np.asarray(x, FLOAT32)
        with np.errstate(over="ignore"):
            if exact.astype(dtype).astype(FLOAT32) != exact:
                return Array(p.Var(TensorType((), dtype), exact))
    return asarray(x, dtype)


def broadcast_arrays(*arrays: Array) -> list[Array]:
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return [x.broadcast_to(shape) for x in arrays]


_RIGHT_IDENTITIES = {p.ADD: 0, p.SUBTRACT: 0, p.MULTIPLY: 1, p.DIVIDE: 1}


def elementwise(primitive: p.Primitive, first: Operand, second: Operand) -> Array:
    """Apply a binary primitive, with promotion and broadcasting."""
    x, y = promote(first, second)
    if primitive in _RIGHT_IDENTITIES and x.dtype != BOOL:
        identity = _RIGHT_IDENTITIES[primitive]
        if y.shape == () and y.is_always(identity):
            return x
        if primitive in (p.ADD, p.MULTIPLY) and x.shape == () and x.is_always(identity):
            return y
    return bind(primitive, *broadcast_arrays(x, y))


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Array:
    return bind(p.SELECT, *broadcast_arrays(asarray(condition), *promote(chosen, otherwise)))


def check(holds: Array, witness: Array, message: str) -> None:
    """Stop the run unless `holds` everywhere. The error gives `message` and a bad `witness`."""
    worst = where(holds, asarray(extremes(witness.dtype)[0], witness.dtype), witness).max()
    failed = (~holds).any()
    if not failed.is_always(False):
        record(p.CHECK, [failed.var, worst.var], message=message)


def trace_function(
    function: Callable[..., Sequence[Array]], types: Iterable[TensorType]
) -> p.Program:
    """The program that `function` records on arguments of `types`, with what it captures last."""
    with tracing() as trace:
        inputs = [p.Var(each) for each in types]
        outputs = function(*map(Array, inputs))
        return trace.program(inputs, [x.var for x in outputs])
