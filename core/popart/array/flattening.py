"""From an op's trace to the form that devices take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from popart import primitives as p
from popart.array.array import Array, trace_function
from popart.array.tracing import is_unrounded, record, replay
from popart.tensor_type import FLOAT32, DType, TensorType, is_half


def flatten(program: p.Program, *, keep_checks: bool = True) -> p.Program:
    """Drop what only differentiation needs, and compute half-precision values in float32.

    So an op rounds to float16 or bfloat16 only where it returns, or where it casts.
    """

    def function(*arguments: Array) -> list[Array]:
        results = map(_exact, replay(program, [x.var for x in arguments], _rewrite))
        return [Array(x).astype(var.dtype) for x, var in zip(results, program.outputs, strict=True)]

    flat = trace_function(function, [var.type for var in program.inputs])
    # A loop that is needed keeps all of its results for now. A gradient that repeats the loop
    # for other results then still has an equal one, and lowering runs it once for both.
    needed = p.prune(flat, keep_checks=keep_checks).read_variables
    loops = (each.outputs for each in flat.equations if each.primitive is p.LOOP)
    whole = [var for results in loops if not needed.isdisjoint(results) for var in results]
    pruned = p.prune(replace(flat, outputs=(*flat.outputs, *whole)), keep_checks=keep_checks)
    return replace(pruned, outputs=flat.outputs)


def _exact(var: p.Var) -> p.Var:
    return p.Var.constant(var.value) if var.value is not None and is_unrounded(var) else var


def _wide(dtype: DType) -> DType:
    return FLOAT32 if is_half(dtype) else dtype


def _widen(variables: Sequence[p.Var]) -> list[p.Var]:
    return [Array(_exact(var)).astype(_wide(var.dtype)).var for var in variables]


def _rewrite(equation: p.Equation, operands: Sequence[p.Var]) -> Sequence[p.Var]:
    primitive, parameters = equation.primitive, dict(equation.parameters)
    operands = list(map(_exact, operands))
    if primitive is p.STOP_GRADIENT:
        return operands
    if primitive is p.CUSTOM_GRADIENT:
        return replay(parameters["body"], operands, _rewrite)
    if primitive is p.CONVERT:
        return [Array(operands[0]).astype(parameters["dtype"]).var]
    if primitive is p.HOST_CALL:
        declared = zip(operands, equation.inputs, strict=True)
        return record(primitive, [Array(x).astype(v.dtype).var for x, v in declared], **parameters)
    if primitive is p.IOTA:
        parameters["dtype"] = _wide(parameters["dtype"])
    if primitive is p.LOOP:
        body = parameters["body"]
        parameters["body"] = trace_function(
            lambda *xs: list(map(Array, _widen(replay(body, [x.var for x in xs], _rewrite)))),
            [TensorType(var.shape, _wide(var.dtype)) for var in body.inputs],
        )
    return record(primitive, _widen(operands), **parameters)
