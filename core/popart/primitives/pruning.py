"""Dead-code elimination."""

from __future__ import annotations

from dataclasses import replace

from popart.primitives.control import LOOP
from popart.primitives.program import Equation, Program, Var


def prune(program: Program, *, keep_checks: bool = True) -> Program:
    """Drop what no output needs, inside loops too. The inputs stay as they are."""
    needed = set(program.outputs)
    kept = []
    for equation in reversed(program.equations):
        if needed.isdisjoint(equation.outputs) and not (keep_checks and _checks(equation)):
            continue
        if equation.primitive is LOOP:
            equation = _prune_loop(equation, needed)
        needed.update(equation.inputs)
        kept.append(equation)
    return Program(program.inputs, tuple(reversed(kept)), program.outputs)


def _checks(equation: Equation) -> bool:
    body = equation.parameters.get("body")
    return not equation.outputs or (body is not None and any(map(_checks, body.equations)))


def _prune_loop(loop: Equation, needed: set[Var]) -> Equation:
    body: Program = loop.parameters["body"]
    carries, sequences = loop.parameters["carries"], loop.parameters["sequences"]
    results = [i for i, var in enumerate(loop.outputs) if i < carries or var in needed]
    body = prune(replace(body, outputs=tuple(body.outputs[i] for i in results)))
    operands = [i for i, var in enumerate(body.inputs) if i < carries or var in body.read_variables]
    parameters = {
        **loop.parameters,
        "body": replace(body, inputs=tuple(body.inputs[i] for i in operands)),
        "sequences": sum(carries <= i < carries + sequences for i in operands),
    }
    return replace(
        loop,
        inputs=tuple(loop.inputs[i] for i in operands),
        outputs=tuple(loop.outputs[i] for i in results),
        parameters=parameters,
    )
