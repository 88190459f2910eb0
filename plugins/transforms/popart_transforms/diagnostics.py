"""Transforms that help to find a fault: drawings of the graph, and checks of its numbers."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from popart.array import Array, asarray, check, trace_function
from popart.plugin import Graph, Plan, Transform, is_float, not_found, replacing, transform

# PopART's name for each point, with the passes on either side of it here.
_POINTS = {
    "Fwd0": ("Objective", "ForwardPatterns"),
    "Fwd1": ("ForwardPatterns", "Autodiff"),
    "Bwd0": ("Optimizer", "Patterns"),
    "PreAlias": ("Patterns", "Prune"),
    "MainLoops": ("Patterns", "Prune"),
    "Final": ("FloatingPointChecks", "Prune"),
}


def _statements(graph: Graph, plan: Plan) -> Iterator[str]:
    def quote(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    nodes = graph.nodes[plan.options.get("firstDotOp", 0) : plan.options.get("finalDotOp")]
    values = dict.fromkeys(x for node in nodes for x in (*node.operands, *node.outputs))
    for value in values:
        label = quote(f"{value.name}\n{value.type}")
        yield f"{quote('tensor ' + value.name)} [label={label}];"
    for node in nodes:
        named = plan.options.get("dotOpNames") and node.name
        label = quote(f"{node.op_type}\n{node.name}" if named else node.op_type)
        yield f"n{node.identifier} [shape=box, label={label}];"
        yield from (f"{quote('tensor ' + x.name)} -> n{node.identifier};" for x in node.operands)
        yield from (f"n{node.identifier} -> {quote('tensor ' + x.name)};" for x in node.outputs)


def _draw(point: str, graph: Graph, plan: Plan) -> None:
    wanted = {name.lower() for name in plan.options.get("dotChecks", ())}
    for name in wanted - {"all", *map(str.lower, _POINTS)}:
        raise not_found("point for dotChecks", name, ["All", *_POINTS])
    if wanted & {"all", point.lower()}:
        folder = Path(plan.options.get("logDir", ""))
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{point}.dot") as file:
            file.write("\n".join(["digraph {", *_statements(graph, plan), "}\n"]).encode())


DRAWINGS: list[Transform] = [
    transform(f"Draw{point}", after=[after], before=[before], options=["dotChecks"])(
        partial(_draw, point)
    )
    for point, (after, before) in _POINTS.items()
]


def _stays_finite(results: int, message: str, *arrays: Array) -> list[Array]:
    excused = asarray(False)
    for x in arrays[results:]:
        excused |= (x - x != 0).any()
    for y in arrays[:results]:
        check(excused | (y - y == 0), abs(y), message)
    return []


@transform("FloatingPointChecks", after=["Patterns"], options=["enableFloatingPointChecks"])
def check_numbers(graph: Graph, plan: Plan) -> None:
    """Stops the run at a node that makes an infinity or a NaN out of finite numbers."""
    if not plan.options.get("enableFloatingPointChecks"):
        return
    graph.remove_dead(graph.nodes)
    for node in graph.nodes:
        results, operands = (
            [x for x in xs if is_float(x.dtype)] for xs in (node.outputs, node.operands)
        )
        if results:
            values = [*results, *operands]
            test = partial(_stays_finite, len(results), f"{node} needs finite results")
            program = trace_function(test, [x.type for x in values])
            graph.add_program("FloatingPointCheck", program, values, placement=node.placement)
