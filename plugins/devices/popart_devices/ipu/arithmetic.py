"""The IPU's float16, in which an overflow gives the largest finite value and not infinity."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from popart import primitives as p
from popart.array import Array, maximum, minimum, record, replay, trace_function, where
from popart.plugin import FLOAT16, FLOAT32, FLOAT64

_LARGEST = float(np.finfo(np.float16).max)


def saturating(program: p.Program) -> p.Program:
    """Ops compute in float32, so a float16 value can overflow only where it is converted."""
    if not any(map(_can_overflow, program.equations)):
        return program
    return trace_function(
        lambda *xs: list(map(Array, replay(program, [x.var for x in xs], _rewrite))),
        [var.type for var in program.inputs],
    )


def _can_overflow(each: p.Equation) -> bool:
    if each.primitive is p.LOOP:
        return any(map(_can_overflow, each.parameters["body"].equations))
    return each.primitive is p.CONVERT and each.outputs[0].dtype == FLOAT16


def _rewrite(each: p.Equation, operands: Sequence[p.Var]) -> Sequence[p.Var]:
    parameters = dict(each.parameters)
    if each.primitive is p.LOOP:
        parameters["body"] = saturating(parameters["body"])
    elif _can_overflow(each):
        x = Array(operands[0])
        x = x if x.dtype == FLOAT64 else x.astype(FLOAT32)
        # An infinity, such as a mask's, has not overflowed.
        operands = [where(abs(x) < np.inf, minimum(maximum(x, -_LARGEST), _LARGEST), x).var]
    return record(each.primitive, operands, **parameters)
