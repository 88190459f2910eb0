"""Rewrites a primitive program into the forms that run fastest here."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from popart import primitives as p
from popart.array import Array, bind, positions, record, replay, trace_function, zeros
from popart.plugin import INT64, Shape, is_float
from popart_devices.cpu.lowering import convolution


def decompose(program: p.Program) -> p.Program:
    def function(*arguments: Array) -> list[Array]:
        return list(map(Array, replay(program, [x.var for x in arguments], _Rewriter().rewrite)))

    return p.prune(trace_function(function, [var.type for var in program.inputs]))


class _Rewriter:
    def __init__(self) -> None:
        self._sources: dict[p.Var, tuple[p.Primitive, Sequence[p.Var]]] = {}
        self._rules: dict[p.Primitive, Callable[..., Array | None]] = {
            p.CONVOLVE: convolution.convolve,
            p.CONVOLVE_INPUT_GRADIENT: convolution.input_gradient,
            p.CONVOLVE_WEIGHT_GRADIENT: convolution.weight_gradient,
            p.OVERLAP_ADD: _tiling_windows,
            p.CONTRACT: self._scaled_product,
            p.SCATTER: self._sparse_sum,
        }

    def rewrite(self, equation: p.Equation, operands: Sequence[p.Var]) -> Sequence[p.Var]:
        primitive, parameters = equation.primitive, dict(equation.parameters)
        if primitive is p.LOOP:
            parameters["body"] = decompose(parameters["body"])
        elif primitive in self._rules:
            [result] = equation.outputs
            if all(var.type.size for var in (*operands, result)):
                found = self._rules[primitive](*map(Array, operands), **parameters)
                if found is not None:
                    return [found.var]
            elif primitive is not p.SCATTER:
                return [zeros(*result.type).var]
        results = record(primitive, operands, **parameters)
        self._sources.update(dict.fromkeys(results, (primitive, operands)))
        return results

    def _uniform(self, var: p.Var) -> float | None:
        """The one value that all of a variable's elements are known to have."""
        primitive, operands = self._sources.get(var, (None, [var]))
        value = (operands[0] if primitive is p.BROADCAST else var).value
        if value is None or not is_float(var.dtype) or value.size > p.SMALL_CONSTANT:
            return None
        return float(value.flat[0]) if (value == value.flat[0]).all() else None

    def _scaled_product(self, *operands: Array, **labels: Shape) -> Array | None:
        """A constant factor moves from an operand, where it takes a pass, to the epilogue."""
        bare, factors = list(operands), []
        for position, operand in enumerate(operands):
            primitive, sources = self._sources.get(operand.var, (None, ()))
            factor = self._uniform(sources[1]) if primitive is p.MULTIPLY else None
            # Within these bounds the sums overflow or underflow hardly any sooner.
            if factor and 2**-8 <= abs(factor) <= 2**8:
                bare[position] = Array(sources[0])
                factors.append(factor)
        return bind(p.CONTRACT, *bare, **labels) * float(np.prod(factors)) if factors else None

    def _sparse_sum(self, x: Array, at: Array, updates: Array, **how: Any) -> Array | None:
        """A few rows added into zeros, as in an embedding's gradient, are never stored densely.

        The sums go to a small table, and each row of the result points into it: at a row of
        zeros if nothing was added. That lookup fuses with whatever reads the result.
        """
        axis = how["axis"]
        count, rows = at.shape[axis], x.shape[axis]
        is_sparse = at.size == count and rows >= 4 * count and x.size >= 8 * rows
        if how["combine"] is not p.ADD or not is_sparse or self._uniform(x.var) != 0:
            return None
        none = zeros((rows if i == axis else 1 for i in range(x.ndim)), INT64)
        numbers = (positions(at, axis) + 1).reshape(at.shape)
        pointers = bind(p.SCATTER, none, at, numbers, axis=axis, combine=None)
        table = zeros((count + 1 if i == axis else n for i, n in enumerate(x.shape)), x.dtype)
        table = bind(p.SCATTER, table, bind(p.GATHER, pointers, at, axis=axis), updates, **how)
        return bind(p.GATHER, table, pointers, axis=axis)


def _tiling_windows(x: Array, *, shape: Shape, strides: Shape, dilations: Shape) -> Array | None:
    """Adding back windows that do not overlap, and leave no gaps, is only a view of them."""
    rank, sizes = len(strides), x.shape[len(shape) :]
    if sizes != strides or set(dilations) != {1}:
        return None
    leading = len(shape) - rank
    pairs = [axis for count in range(leading, len(shape)) for axis in (count, count + rank)]
    extents = map(operator.mul, x.shape[leading : len(shape)], sizes)
    tiled = x.transpose(range(leading), pairs).reshape(shape[:leading], extents)
    return convolution.spread(tiled, (0,) * rank, (1,) * rank, shape)
