"""Two ways to keep the small updates that rounding to half precision would lose."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from popart import primitives as p
from popart.array import (
    Array,
    Random,
    maximum,
    record,
    replay,
    sign,
    trace_function,
    where,
)
from popart.plugin import FLOAT32, RESIDUAL, DType, Graph, Node, Plan, Value, is_half, transform
from popart_transforms.editing import limits_of, random_state


def _without_rounding(each: p.Equation, operands: Sequence[p.Var]) -> Sequence[p.Var]:
    if each.primitive is p.CONVERT:
        dtype = each.parameters["dtype"]
        return [Array(operands[0]).astype(FLOAT32 if is_half(dtype) else dtype).var]
    return record(each.primitive, operands, **each.parameters)


def _unrounded(program: p.Program, arguments: Sequence[Array]) -> list[Array]:
    return list(map(Array, replay(program, [x.var for x in arguments], _without_rounding)))


def _finish_with(node: Node, extra: Value, finish: Callable[[Array, Array, Value], Array]) -> None:
    """Make each half-precision output `finish(its value before rounding, extra, the output)`."""
    program = node.program

    def function(*arguments: Array) -> list[Array]:
        results = zip(_unrounded(program, arguments[:-1]), node.outputs, strict=True)
        return [
            finish(x.astype(FLOAT32), arguments[-1], value) if is_half(value.dtype) else x
            for x, value in results
        ]

    extra.uses[node, len(node.inputs)] = None
    node.inputs.append(extra)
    node.program = trace_function(function, [x.type for x in node.operands])


@transform("Compensation", after=["Optimizer"], before=["LossScaleSkipping"])
def compensate(graph: Graph, plan: Plan) -> None:
    """A weight and its float32 residual add up to the weight of float32 training."""
    if not plan.compensated:
        return
    for name, weight in list(graph.variables.items()):
        node = weight.updated.value.producer if weight.updated else None
        is_trained = node and node.placement.per_update and node.inputs[0] is weight.value
        if node and is_trained and weight.is_weight and is_half(weight.value.dtype):
            residual = graph.variable(
                RESIDUAL + name, np.zeros(weight.value.shape, FLOAT32), owner=name
            )
            lost = partial(_lost, node.program)
            inputs = [*node.operands, residual]
            graph.update(
                RESIDUAL + name, graph.apply("Residual", lost, inputs, placement=node.placement)
            )
            _finish_with(node, residual, lambda x, rest, value: (x + rest).astype(value.dtype))


def _lost(update: p.Program, *arguments: Array) -> Array:
    exact = _unrounded(update, arguments[:-1])[0].astype(FLOAT32) + arguments[-1]
    return exact - exact.astype(update.outputs[0].dtype).astype(FLOAT32)


@transform(
    "StochasticRounding",
    after=["Patterns"],
    before=["Recomputation"],
    options=["enableStochasticRounding"],
)
def round_stochastically(graph: Graph, plan: Plan) -> None:
    if not plan.options.get("enableStochasticRounding"):
        return

    def finish(x: Array, state: Array, value: Value) -> Array:
        random = Random(state, zlib.crc32(f"rounding {value.name}".encode()))
        return _rounded(x, value.dtype, random.uniform(x.shape))

    for node in graph.nodes:
        primitives = {each.primitive for each in node.program.equations}
        # A node that only moves elements has nothing to round, and a host call rounds for itself.
        computes = not primitives <= _EXACT and p.HOST_CALL not in primitives
        narrows = any(not is_half(x.dtype) for x in node.operands) and p.CONVERT in primitives
        is_rounded = any(is_half(x.dtype) for x in node.outputs)
        if is_rounded and (computes or (narrows and len(primitives) == 1)) and not node.exchange:
            _finish_with(node, random_state(graph), finish)


_EXACT = {p.CONVERT, p.RESHAPE, p.TRANSPOSE, p.SLICE, p.BROADCAST, p.CONCATENATE, p.SELECT}


def _rounded(x: Array, dtype: DType, uniform: Array) -> Array:
    """One of the two neighbours of `x`, each the more likely the nearer it is."""
    limits = limits_of(dtype)
    nearest = x.astype(dtype).astype(FLOAT32)
    # At any place within a power of two, this is between a half and one and a half steps.
    step = maximum(abs(nearest) * (0.625 * float(limits.eps)), float(limits.smallest_subnormal))
    other = (nearest + sign(x - nearest) * step).astype(dtype).astype(FLOAT32)
    return where(uniform * abs(other - nearest) < abs(x - nearest), other, nearest).astype(dtype)
