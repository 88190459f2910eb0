"""Recomputation: the backward pass makes activations again, so that they need not be kept."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import sqrt

import numpy as np

from popart.array import bind, trace_function
from popart.plugin import Graph, Node, Plan, Value, is_float, transform
from popart.primitives import BARRIER, prune
from popart_transforms.editing import backward_nodes, chosen

_MARK = "__recompute_output_in_backward_pass"
_CHECKPOINT, _RECOMPUTE = 1, 2  # The values of `RecomputeType`.
_NORMS = "Normalization"
_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip", "Gelu", "Sigmoid", "Tanh", "Swish", "HardSwish")


@transform("Recomputation", after=["Patterns"])
def recomputation(graph: Graph, plan: Plan) -> None:
    if graph.loss is None:
        return
    nodes = [node for node in graph.nodes if not node.placement.per_update]
    is_off = chosen(plan, "autoRecomputation") in (None, "NoRecompute")
    if is_off and not any(_MARK in node.annotations for node in nodes):
        return
    backward = backward_nodes(nodes)
    forward = [node for node in nodes if node not in backward]
    dropped = _choose(forward, backward, plan)
    if dropped:
        recomputer = _Recomputer(graph, dropped)
        for node in nodes:
            if node in backward:
                arriving = (x for x in node.operands if x.producer in backward)
                recomputer.serve(node, next(arriving, graph.loss.value))


def _choose(forward: Sequence[Node], backward: set[Node], plan: Plan) -> set[Value]:
    """The tensors not to keep. Whatever leaves its segment, IPU or stage is a checkpoint."""
    mode = chosen(plan, "autoRecomputation")
    segments = dict.fromkeys(forward, 0)
    automatic: set[Node] = set()
    if mode == "Standard":
        segments = dict(zip(forward, _segments(forward, backward), strict=True))
        # The backward pass needs the last segment at once, so dropping it would save nothing.
        last = max(segments.values(), default=0)
        automatic = {node for node in forward if segments[node] != last}
    elif mode == "NormOnly":
        for node in forward:
            follows = node.op_type in _ACTIVATIONS and node.operands[0].producer in automatic
            if follows or node.op_type.endswith(_NORMS):
                automatic.add(node)
    elif mode == "Pipeline" and plan.pipelined:
        last = max(node.placement.pipeline_stage or 0 for node in forward)
        automatic = {node for node in forward if node.placement.pipeline_stage != last}
    elif mode in ("Pipeline", "RecomputeAll"):
        automatic = set(forward)

    def is_recomputed(node: Node) -> bool:
        mark = node.annotations.get(_MARK)
        # A collective has to be called equally often by every replica.
        repeatable = not node.exchange
        return repeatable and (mark == _RECOMPUTE or (mark != _CHECKPOINT and node in automatic))

    return {
        value
        for node in filter(is_recomputed, forward)
        for value in node.outputs
        if all(
            each.placement == node.placement
            and (segments[each] == segments[node] or node.annotations.get(_MARK) == _RECOMPUTE)
            for each in value.consumers
            if each in segments
        )
    }


def _segments(forward: Sequence[Node], backward: set[Node]) -> list[int]:
    """Number the nodes by segment, so that checkpoints and one segment take about equal room."""
    order = {node: index for index, node in enumerate(forward)}
    changes, kept = [0] * (len(forward) + 1), [0] * len(forward)
    for node, index in order.items():
        for value in node.outputs:
            consumers = value.consumers
            changes[index] += value.type.nbytes
            changes[max(order.get(x, index) for x in (node, *consumers))] -= value.type.nbytes
            kept[index] += 0 if backward.isdisjoint(consumers) else value.type.nbytes
    crossing = list(accumulate(changes))  # What a cut after each node would have to keep.
    totals = list(accumulate(kept, initial=0))
    budget = sqrt(totals[-1] * float(np.median(crossing)))
    numbers: list[int] = []
    while (start := len(numbers)) < len(forward):
        candidates: list[tuple[int, float, int]] = []
        for end in range(start, len(forward)):
            size = totals[end + 1] - totals[start]
            if size > 1.5 * budget and candidates:
                break
            if size >= budget / 2 or end == len(forward) - 1:
                candidates.append((crossing[end], abs(size - budget), end))
        numbers += [numbers[-1] + 1 if numbers else 0] * (min(candidates)[-1] + 1 - start)
    return numbers


class _Recomputer:
    def __init__(self, graph: Graph, dropped: set[Value]) -> None:
        self._graph, self._dropped = graph, dropped
        # By pipeline stage: a dropped tensor's second version, or a checkpoint behind a barrier.
        self._again: dict[tuple[Value, int | None], Value] = {}

    def serve(self, user: Node, after: Value) -> None:
        """Give a backward node its activations, which are made once `after` has been."""
        stage = user.placement.pipeline_stage
        pending = [x for x in user.operands if x in self._dropped]
        while pending:
            if (pending[-1], stage) in self._again:
                pending.pop()
                continue
            node = pending[-1].producer
            assert node is not None
            missing = [
                x for x in node.operands if x in self._dropped and (x, stage) not in self._again
            ]
            pending += missing
            if not missing:
                self._repeat(node, user, after)
        # Checkpoints too, or what a gradient works out from them would be kept from before.
        for index, value in enumerate(user.inputs):
            if value and (value, stage) in self._again and not self._is_weight(value):
                self._graph.set_input(user, index, self._again[value, stage])

    def _is_weight(self, value: Value) -> bool:
        return value.name in self._graph.variables and is_float(value.dtype)

    def _repeat(self, node: Node, user: Node, after: Value) -> None:
        stage = user.placement.pipeline_stage
        varying = [x for x in node.operands if x.constant is None]
        held = [x for x in varying if not self._is_weight(x)] or varying
        inputs = [self._held(x, user, after) if x in held else x for x in node.operands]
        # From the traced program, so that a random op draws the numbers that it drew before.
        # Its checks have passed once, and no weight could be updated until they had again.
        twin = self._graph.add_program(
            node.op_type,
            prune(node.program, keep_checks=False),
            inputs,
            outputs=[f"{value.name}__re" for value in node.outputs],
            name=node.name,
            placement=user.placement,
        )
        twin.annotations = {"recompute": "YES", "recomputetype": "Recomputed"}
        for value, again in zip(node.outputs, twin.outputs, strict=True):
            if value in self._dropped:
                self._again[value, stage] = again

    def _held(self, value: Value, user: Node, after: Value) -> Value:
        """Without a barrier, the repeat would be merged with the original, or run too early."""
        key = value, user.placement.pipeline_stage
        if key not in self._again:
            tag = len(self._again) + 1
            program = trace_function(
                lambda x, y: [bind(BARRIER, x, y, tag=tag)], [value.type, after.type]
            )
            node = self._graph.add_program(
                "Barrier", program, [value, after], placement=user.placement
            )
            node.program = program  # As it is: half-precision values need no widening here.
            self._again[key] = node.outputs[0]
        return self._again[key]
