"""Walks a primitive program, keeping each tensor as an expression until it has to be stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from popart import primitives as p
from popart.plugin import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType, Shape, is_half
from popart_devices.cpu.expressions import Buffer, Storage, apply, constant, cost, load
from popart_devices.cpu.lowering import indexing, products
from popart_devices.cpu.lowering.blocks import Block, positions, uniform
from popart_devices.cpu.lowering.pieces import Piece, Pieces
from popart_devices.cpu.lowering.tensors import Tensor, dense
from popart_devices.cpu.lowering.wishes import Wish
from popart_devices.cpu.nests import Check, HostCall, Loop, Nest

# A tensor with several consumers is computed again by each if it takes no more than this many
# instructions and reads one large operand: that is cheaper than a round trip through memory.
_RECOMPUTED_COST = 6
_LARGEST_EXPRESSION = 80
_LONGEST_VIEW_CHAIN = 16


class Lowering:
    """Lowers one program, or one loop body, into `block`."""

    def __init__(self, block: Block, program: p.Program, wishes: Mapping[p.Var, Wish]) -> None:
        self.block, self.program, self.wishes = block, program, wishes
        self.values: dict[p.Var, Tensor | Pieces] = {}
        self.destinations: dict[p.Var, Tensor] = {}
        """Where some of the outputs will be assigned."""
        # Most views stay references, so that they see their source once it is stored.
        self._views: dict[p.Var, tuple[p.Equation, int]] = {}
        self._uses = Counter(var for each in program.equations for var in set(each.inputs))
        self._uses.update(program.outputs)

    def run(self) -> None:
        for equation in self.program.equations:
            self.block.origin = equation.origin
            empty = [var for var in equation.outputs if not var.type.size]
            if equation.primitive is p.LOOP:
                self._loop(equation, **equation.parameters)
            elif empty and len(empty) == len(equation.outputs):
                self.values.update((var, _zeros(var)) for var in empty)
            elif not _is_native(equation):
                self._on_host(equation)
            elif equation.primitive is p.CHECK:
                failed, witness = (self.stored(var).access for var in equation.inputs)
                self.block.statements.append(Check(failed, witness, equation))
            else:
                self._define(equation)

    def _define(self, equation: p.Equation) -> None:
        [var], source = equation.outputs, equation.inputs[:1]
        is_large_slice = equation.primitive is p.SLICE and 4 * var.type.size >= source[0].type.size
        if is_large_slice or equation.primitive in (p.RESHAPE, p.TRANSPOSE):
            length = self._views[source[0]][1] + 1 if source[0] in self._views else 1
            self._views[var] = equation, length
            if length > _LONGEST_VIEW_CHAIN:
                self._bind(var, self.tensor(var))
        else:
            rule = (
                Lowering._elementwise
                if equation.primitive.elementwise
                else _RULES[equation.primitive]
            )
            self.values[var] = rule(self, equation, *equation.inputs, **equation.parameters)
        value = self.values.get(var)
        is_long = isinstance(value, Tensor) and len(value.nodes) > _LARGEST_EXPRESSION
        if is_long or (self._uses[var] > 1 and not _is_cheap(self.tensor(var))):
            self.stored(var)

    def _bind(self, var: p.Var, tensor: Tensor) -> Tensor:
        self._views.pop(var, None)
        self.values[var] = tensor
        return tensor

    def tensor(self, var: p.Var) -> Tensor:
        if var in self._views:
            equation, _ = self._views[var]
            [source] = equation.inputs
            if equation.primitive is p.TRANSPOSE:
                return self.tensor(source).transpose(equation.parameters["order"])
            if equation.primitive is p.SLICE:
                return self._slice(equation, source, **equation.parameters)
            if reshaped := self.tensor(source).reshape(var.shape):
                return reshaped
            copy = self.block.store_plainly(self.tensor(source), range(len(source.shape)))
            return self._bind(var, dense(copy.access.buffer, var.shape))
        if var not in self.values:
            self.values[var] = self._constant(var)
        value = self.values[var]
        if isinstance(value, Pieces):
            return self._bind(var, value.assemble(self.block, self.wishes.get(var)))
        return value

    def stored(self, var: p.Var) -> Tensor:
        """The tensor as a plain load."""
        tensor = self.tensor(var)
        if tensor.expression.is_plain_load:
            return tensor
        if var in self._views:
            self.stored(self._views[var][0].inputs[0])
            return self.tensor(var)
        return self._bind(var, self.block.store(tensor, self.wishes.get(var)))

    def _constant(self, var: p.Var) -> Tensor:
        data = var.value
        assert data is not None
        if not data.size:
            return _zeros(var)
        if _is_native_type(data.dtype) and (data.size == 1 or not any(data.strides)):
            return uniform(constant(data.flat[0], data.dtype), data.shape)
        wish = self.wishes.get(var)
        order = wish.order if wish and wish.firm else tuple(range(data.ndim))
        return dense(self.block.constants.buffer(data, order), data.shape, order)

    def assign(self, pairs: Sequence[tuple[Tensor, p.Var]]) -> None:
        """Copy each variable to its destination, all at once. Fusion does away with the copies."""
        overwritten = {destination.access.buffer for destination, _ in pairs}
        sources = []
        for destination, var in pairs:
            value = self.values.get(var)
            if isinstance(value, Pieces) and destination.access.buffer.storage is Storage.ARGUMENT:
                self._bind(var, value.fill_in(self.block, destination))
            source = self.tensor(var)
            unchanged = (source.dimensions, source.expression) == (
                destination.dimensions,
                destination.expression,
            )
            if not unchanged and any(x.buffer.root in overwritten for x in source.accesses):
                source = self.block.store(source, Wish(destination.dimension_order()))
            sources.append(None if unchanged else source)
        for (destination, _), each in zip(pairs, sources, strict=True):
            if each:
                self.block.copy(destination, each, overwrites=True)

    def _elementwise(self, equation: p.Equation, *operands: p.Var, **_: Any) -> Tensor | Pieces:
        if equation.primitive is p.ADD:
            first, second = (self.values.get(var) for var in operands)
            if (
                isinstance(first, Pieces)
                and isinstance(second, Pieces)
                and (total := first.plus(second))
            ):
                return total
        aligned = self.block.align([self.tensor(var) for var in operands])
        expressions = [tensor.expression for tensor in aligned]
        value = apply(equation.primitive, *expressions, dtype=equation.outputs[0].dtype)
        return Tensor(aligned[0].dimensions, value)

    def _repeatable(self, var: p.Var) -> Tensor:
        """The tensor in a form that costs little to read many times over."""
        tensor = self.tensor(var)
        is_free = cost(tensor.nodes) <= 1 and not tensor.guide and var.type.size > 1
        return tensor if is_free or not tensor.expression.operands else self.stored(var)

    def _broadcast(self, equation: p.Equation, x: p.Var, *, shape: Shape) -> Tensor:
        return self._repeatable(x).broadcast(shape)

    def _viewed(self, x: p.Var, tensor: Tensor, view: Callable[[Tensor], Tensor | None]) -> Tensor:
        found = view(tensor) or view(self._bind(x, self.block.store_plainly(tensor)))
        assert found is not None
        return found

    def _slice(self, equation: p.Equation, x: p.Var, **box: Shape) -> Tensor:
        return self._viewed(x, self.tensor(x), lambda tensor: tensor.slice(**box))

    def _windows(
        self, equation: p.Equation, x: p.Var, *, sizes: Shape, strides: Shape, dilations: Shape
    ) -> Tensor:
        counts = equation.outputs[0].shape[-2 * len(sizes) : -len(sizes)]
        overlap = equation.outputs[0].type.size > x.type.size
        source = self._repeatable(x) if overlap else self.tensor(x)
        return self._viewed(x, source, lambda each: each.windows(counts, sizes, strides, dilations))

    def _pad(
        self,
        equation: p.Equation,
        x: p.Var,
        *,
        starts: Shape,
        steps: Shape,
        shape: Shape,
        fill: float,
    ) -> Tensor | Pieces:
        pieces = (Piece(self.tensor(x), starts, steps),) if x.type.size else ()
        padded = Pieces(shape, pieces, constant(fill, x.dtype))
        if pieces and self._uses[x] > 1 and prod(shape) < 2 * x.type.size and set(steps) == {1}:
            # Later readers take the middle of the padded copy, so that it is the only one.
            whole = padded.assemble(self.block, self.wishes.get(equation.outputs[0]))
            if whole.dimension_order()[-1] == pieces[0].tensor.dimension_order()[-1]:
                self._bind(x, pieces[0].within(whole))
            return whole
        return padded

    def _concatenate(self, equation: p.Equation, *parts: p.Var, axis: int) -> Pieces:
        [result], pieces, start = equation.outputs, [], 0
        rank = len(result.shape)
        for part in parts:
            starts = tuple(start if dimension == axis else 0 for dimension in range(rank))
            if part.type.size:
                pieces.append(Piece(self.tensor(part), starts, (1,) * rank))
            start += part.shape[axis]
        return Pieces(result.shape, tuple(pieces), constant(0, result.dtype))

    def _iota(self, equation: p.Equation, *, size: int, dtype: DType) -> Tensor:
        counted = positions(size)
        return Tensor(counted.dimensions, apply(p.CONVERT, counted.expression, dtype=dtype))

    def _reduce(
        self, equation: p.Equation, x: p.Var, *, combine: p.Primitive, axes: Shape
    ) -> Tensor:
        if not x.type.size:
            identity = constant(p.identity_of(combine, x.dtype), x.dtype)
            return uniform(identity, equation.outputs[0].shape)
        return self.block.reduce(self.tensor(x), combine, axes)

    def _contract(self, equation: p.Equation, x: p.Var, y: p.Var, **labels: Shape) -> Tensor:
        [result] = equation.outputs
        if not x.type.size:
            return _zeros(result)
        operands = self.stored(x), self.stored(y)
        return products.contract(self.block, operands, wish=self.wishes.get(result), **labels)

    def _gather(self, equation: p.Equation, x: p.Var, indices: p.Var, *, axis: int) -> Tensor:
        return indexing.gather(self.block, self.stored(x), self._repeatable(indices), axis)

    def _scatter(
        self, equation: p.Equation, x: p.Var, at: p.Var, updates: p.Var, **how: Any
    ) -> Tensor:
        operands = self.tensor(x), self._repeatable(at), self.tensor(updates)
        return indexing.scatter(self.block, *operands, **how)

    def _scan(self, equation: p.Equation, x: p.Var, *, combine: p.Primitive, axis: int) -> Tensor:
        return indexing.scan(self.block, self.tensor(x), combine, axis)

    def _barrier(self, equation: p.Equation, x: p.Var, after: p.Var, *, tag: int) -> Tensor:
        """A copy that stays here. What reads it cannot move up to join the original's readers."""
        tensor = self.stored(x)
        if tensor.access.buffer.storage is not Storage.TEMPORARY:
            return tensor
        copy = self.block.store(tensor)
        nest = self.block.statements.pop()
        assert isinstance(nest, Nest)
        self.block.statements.append(replace(nest, pinned=True))
        return copy

    def _overlap_add(self, equation: p.Equation, x: p.Var, **geometry: Shape) -> Tensor:
        return indexing.overlap_add(self.block, self.tensor(x), **geometry)

    def _on_host(self, equation: p.Equation) -> None:
        inputs = [
            self.block.store_plainly(self.tensor(x), range(len(x.shape))) for x in equation.inputs
        ]
        outputs = [self.block.allocate(var.dtype, var.shape) for var in equation.outputs]
        self.values.update(zip(equation.outputs, outputs, strict=True))
        buffers = ([tensor.access.buffer for tensor in each] for each in (inputs, outputs))
        self.block.statements.append(HostCall(equation, *buffers))

    def _loop(
        self,
        equation: p.Equation,
        *,
        body: p.Program,
        length: int,
        carries: int,
        sequences: int,
        reverse: bool,
        guarded: bool,
    ) -> None:
        inner = Lowering(
            Block(self.block.target, self.block.constants, self.block), body, self.wishes
        )
        loop = Loop(inner.block.statements, length)

        def is_the_bodys_own(value: Tensor) -> bool:
            buffer = value.access.buffer if value.expression.is_plain_load else None
            return (
                buffer in inner.block.buffers
                and buffer.storage is Storage.TEMPORARY
                and buffer.size == prod(value.shape)
            )

        def item_of(whole: Tensor, stored: Tensor | None = None) -> Tensor:
            """If the body has `stored` the item just as it would lie, that buffer becomes it."""
            step = sum(whole.access.strides[axis] for axis in whole.axes_of([0]))
            parent, rest = whole.access.buffer, whole.viewed(whole.axes[1:])
            item = Buffer(parent.dtype, parent.size, depth=inner.block.depth)
            if stored and (stored.dimensions, stored.access[1:]) == (
                rest.dimensions,
                rest.access[1:],
            ):
                item = stored.access.buffer
            item.storage, item.parent, item.size = Storage.ITEM, parent, parent.size
            loop.items.append((item, (length - 1) * step, -step) if reverse else (item, 0, step))
            return Tensor(rest.dimensions, load(rest.access._replace(buffer=item)))

        carried = list(map(self._carried, equation.inputs[:carries], equation.outputs))
        self.values.update(zip(equation.outputs, carried, strict=False))
        if not length:
            self.values.update((var, _zeros(var)) for var in equation.outputs[carries:])
            return
        loop.guard = carried[0].access.buffer if guarded else None
        given = list(carried)
        for var in equation.inputs[carries : carries + sequences]:
            whole = self.stored(var)
            given.append(
                item_of(self.block.store_plainly(whole) if len(whole.dimensions[0]) > 1 else whole)
            )
        given += map(self._repeatable, equation.inputs[carries + sequences :])
        inner.values.update(zip(body.inputs, given, strict=True))
        for tensor in carried:
            tensor.access.buffer.depth = inner.block.depth
        inner.run()
        destinations = list(carried)
        for var, item in zip(equation.outputs[carries:], body.outputs[carries:], strict=True):
            value = inner.tensor(item)
            order = [0, *(1 + dimension for dimension in value.dimension_order())]
            self.values[var] = stack = self.block.allocate(var.dtype, var.shape, order)
            if guarded:
                self.block.copy(stack, _zeros(var))
            destinations.append(item_of(stack, value if is_the_bodys_own(value) else None))
        inner.assign(list(zip(destinations, body.outputs, strict=True)))
        self.block.statements.append(loop)

    def _carried(self, first: p.Var, last: p.Var) -> Tensor:
        """State that is only carried through a loop and assigned back is updated where it lies."""
        tensor, destination = self.tensor(first), self.destinations.get(last)
        if destination is tensor and first in self.program.inputs and self._uses[first] == 1:
            return tensor
        return self.block.store_plainly(tensor)


_RULES: dict[p.Primitive, Callable[..., Tensor | Pieces]] = {
    p.BROADCAST: Lowering._broadcast,
    p.SLICE: Lowering._slice,
    p.WINDOWS: Lowering._windows,
    p.PAD: Lowering._pad,
    p.CONCATENATE: Lowering._concatenate,
    p.IOTA: Lowering._iota,
    p.REDUCE: Lowering._reduce,
    p.CONTRACT: Lowering._contract,
    p.GATHER: Lowering._gather,
    p.SCATTER: Lowering._scatter,
    p.BARRIER: Lowering._barrier,
    p.SCAN: Lowering._scan,
    p.OVERLAP_ADD: Lowering._overlap_add,
}
_MOVING = {p.RESHAPE, p.TRANSPOSE, p.BROADCAST, p.SLICE, p.WINDOWS, p.PAD, p.CONCATENATE, p.GATHER}


def _zeros(var: p.Var) -> Tensor:
    return uniform(constant(0, var.dtype), var.shape)


def _is_cheap(tensor: Tensor) -> bool:
    large = {
        x.buffer for x in tensor.accesses if 4 * x.footprint(tensor.sizes) > prod(tensor.sizes)
    }
    return cost(tensor.nodes) <= _RECOMPUTED_COST and len(large) <= 1


def _is_native_type(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype in (BOOL, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)


def _is_native(equation: p.Equation) -> bool:
    """Whether there is generated code for it. NumPy serves the rest: rare types, opaque kernels."""
    primitive, dtypes = equation.primitive, {x.dtype for x in (*equation.inputs, *equation.outputs)}
    if primitive in _MOVING or primitive is p.BARRIER:
        return True
    if not all(map(_is_native_type, dtypes)):
        return False
    if any(map(is_half, dtypes)):
        # Ops compute half-precision values in float32. Through it, float64 would round twice.
        return primitive is p.CONVERT and equation.inputs[0].dtype != FLOAT64
    return primitive.elementwise or primitive in _RULES or primitive is p.CHECK
