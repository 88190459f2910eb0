"""Reverse-mode differentiation of the graph: one `XGrad` node for each `X` on the way."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import reduce

from popart import names
from popart.array import zeros
from popart.definitions.op import gradient_program
from popart.errors import blame
from popart.ir.graph import Graph
from popart.ir.nodes import Node, Value
from popart.primitives import Program
from popart.tensor_type import is_float


@dataclass
class GradientFlow:
    """How far the gradient of a loss gets toward some sources.

    A value that reaches the loss, but is neither `blocked` nor `differentiable`, has gradient 0.
    """

    reaching: set[Value] = field(default_factory=set)
    """The values that the loss is computed from."""
    shares: Counter[Value] = field(default_factory=Counter)
    """For each value, how many of its uses send a gradient back."""
    blocked: dict[Value, Node] = field(default_factory=dict)
    """Values that get no gradient, each with the op to blame: one that declares it has none."""
    steps: list[tuple[Node, Program, tuple[bool, ...]]] = field(default_factory=list)
    """Backward: a node, its gradient program, and which operands that returns a gradient for."""

    def differentiable(self, value: Value) -> bool:
        return self.shares[value] > 0


def trace_flow(graph: Graph, loss: Value, sources: Collection[Value]) -> GradientFlow:
    """Follow the gradient back from `loss` without changing the graph."""
    nodes = graph.nodes
    varying = {value for value in sources if is_float(value.dtype)}
    for node in nodes:
        if not varying.isdisjoint(node.operands):
            varying.update(value for value in node.outputs if is_float(value.dtype))

    flow = GradientFlow({loss}, Counter([loss]))
    unblocked = {loss}
    for node in reversed(nodes):
        reaching = [value for value in node.outputs if value in flow.reaching]
        if not reaching:
            continue
        flow.reaching.update(node.operands)
        # As in PopART, one output whose every path to the loss is blocked silences the whole node.
        culprits = [flow.blocked[value] for value in reaching if value not in unblocked]
        if culprits or not node.op.differentiable:
            for value in node.operands:
                flow.blocked.setdefault(value, culprits[0] if culprits else node)
            continue
        unblocked.update(node.operands)
        given = tuple(map(flow.differentiable, node.outputs))
        wanted = tuple(value in varying for value in node.operands)
        if any(given) and any(wanted):
            with blame(f"the gradient of {node}"):
                program, found = gradient_program(node.call, given, wanted)
            if any(found):
                flow.steps.append((node, program, found))
                flow.shares.update(x for x, has in zip(node.operands, found, strict=True) if has)
    flow.blocked = {value: node for value, node in flow.blocked.items() if value not in unblocked}
    return flow


def differentiate(graph: Graph, flow: GradientFlow, loss: Value, seed: Value) -> dict[Value, Value]:
    """Add the backward pass. `seed` is the gradient of the loss. Returns each value's gradient."""
    gradients = {loss: seed}
    partial: defaultdict[Value, list[Value]] = defaultdict(list)
    for node, program, found in flow.steps:
        targets = [(i, value) for i, value in enumerate(node.operands) if found[i]]
        outputs = [
            names.GRADIENT
            + (value.name if flow.shares[value] == 1 else f"{node.identifier}_{index}")
            for index, value in targets
        ]
        incoming = [gradients[value] for value in node.outputs if value in gradients]
        backward = graph.add_program(
            f"{node.op_type}Grad",
            program,
            [*incoming, *node.operands, *node.outputs],
            outputs=outputs,
            name=node.name,
            placement=node.placement,
        )
        for (_, value), share in zip(targets, backward.outputs, strict=True):
            partial[value].append(share)
            if len(partial[value]) == flow.shares[value]:
                gradients[value] = _sum(graph, value, partial.pop(value), node)
    return gradients


def _sum(graph: Graph, value: Value, shares: list[Value], last_use: Node) -> Value:
    if len(shares) == 1:
        return shares[0]
    return graph.apply(
        "Sum",
        lambda *terms: reduce(operator.add, terms),
        shares,
        outputs=[names.GRADIENT + value.name],
        placement=(value.producer or last_use).placement,
    )


def gradient_or_zeros(graph: Graph, gradients: Mapping[Value, Value], value: Value) -> Value:
    if value in gradients:
        return gradients[value]
    name = names.GRADIENT + value.name
    if name in graph.tensors:
        return graph.tensors[name]
    return graph.apply("ZerosGrad", lambda: zeros(*value.type), [], outputs=[name])
