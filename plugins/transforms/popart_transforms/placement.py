"""Gives every node a virtual graph and a pipeline stage, and refuses what could not run."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from math import prod

from popart import primitives as p
from popart.plugin import GRADIENT, Graph, Node, Plan, PopartError, transform
from popart_transforms.editing import backward_nodes, chosen


def uses_virtual_graphs(plan: Plan) -> bool:
    return chosen(plan, "virtualGraphMode") in ("Manual", "Auto")


@transform("Placement", before=["ForwardPatterns"], options=["enablePipelining"])
def place_forward_pass(graph: Graph, plan: Plan) -> None:
    if plan.pipelined and not uses_virtual_graphs(plan):
        raise PopartError(
            "enablePipelining needs a virtualGraphMode of Manual or Auto, got neither"
        )
    needed = 1
    if uses_virtual_graphs(plan):
        nodes = _needed_nodes(graph, plan)
        if chosen(plan, "virtualGraphMode") == "Auto":
            _split(graph, nodes, _ratios(plan))
        _require_all(nodes, "virtual_graph")
        if plan.pipelined and any(x.placement.pipeline_stage is not None for x in nodes):
            _require_all(nodes, "pipeline_stage")
        elif plan.pipelined:
            for node in nodes:
                node.placement = replace(
                    node.placement, pipeline_stage=node.placement.virtual_graph
                )
        place_the_rest(graph, plan)
        needed += max((node.placement.virtual_graph or 0 for node in nodes), default=0)
        if plan.pipelined:
            _check_pipeline(nodes, plan)
    if plan.ipus is not None and needed * plan.replicas > plan.ipus:
        raise PopartError(
            f"{plan.replicas} replica(s) of {needed} virtual graph(s) need "
            f"{needed * plan.replicas} IPUs, but the device has {plan.ipus}"
        )


def _needed_nodes(graph: Graph, plan: Plan) -> list[Node]:
    wanted = {name.removeprefix(GRADIENT) for name in plan.anchors}
    found: dict[Node, None] = {}
    for node in reversed(graph.nodes):
        if any(
            x.roots or x.name in wanted or any(each in found for each in x.consumers)
            for x in node.outputs
        ):
            found[node] = None
    return list(reversed(found))


def _require_all(nodes: Sequence[Node], field: str) -> None:
    """Of the model's own nodes. Added ones, such as a loss, follow their inputs."""
    for node in nodes:
        number = getattr(node.placement, field)
        if node.op.domain and (number is None or number < 0):
            kind = field.replace("_", " ")
            raise PopartError(f"every op needs a {kind} of 0 or more, but {node} has {number}")


def place_the_rest(graph: Graph, plan: Plan) -> None:
    """A node that has no place goes where the latest of its inputs is made."""

    def is_placed(node: Node) -> bool:
        has_stage = node.placement.pipeline_stage is not None or not plan.pipelined
        return node.placement.virtual_graph is not None and has_stage

    nodes = graph.nodes
    first = [x.placement for x in nodes if is_placed(x)]
    first = sorted(first, key=lambda x: x.pipeline_stage or 0)[:1]
    for node in nodes:
        if not is_placed(node):
            places = [x.producer.placement for x in node.operands if x.producer] or first
            place = max(places, key=lambda x: x.pipeline_stage or 0, default=node.placement)
            node.placement = replace(
                node.placement,
                virtual_graph=place.virtual_graph or 0,
                pipeline_stage=place.pipeline_stage,
            )


def _ratios(plan: Plan) -> Sequence[float]:
    ratios: Sequence[float] = plan.options["virtualGraphSplitRatios"]
    if not all(each > 0 for each in ratios):
        raise PopartError(f"virtualGraphSplitRatios must all be positive, got {ratios}")
    return ratios or [1] * max((plan.ipus or 1) // plan.replicas, 1)


def _cost(program: p.Program) -> float:
    """Roughly, arithmetic operations."""
    total = 0.0
    for each in program.equations:
        sizes = [x.type.size for x in (*each.inputs, *each.outputs)]
        if each.primitive is p.LOOP:
            total += each.parameters["length"] * _cost(each.parameters["body"])
        elif each.primitive is p.CONTRACT:
            labels = (*each.parameters["left"], *each.parameters["right"])
            extents = (size for x in each.inputs for size in x.shape)
            total += prod(dict(zip(labels, extents, strict=True)).values())
        elif each.primitive in (p.CONVOLVE, p.CONVOLVE_INPUT_GRADIENT):
            narrow = sizes[-1] if each.primitive is p.CONVOLVE else sizes[0]
            total += narrow * prod(each.inputs[1].shape[1:])
        elif each.primitive.elementwise or each.primitive is p.REDUCE:
            total += max(sizes)
    return total


def _split(graph: Graph, nodes: Sequence[Node], ratios: Sequence[float]) -> None:
    """Cut the nodes, in their order, into runs whose costs come closest to `ratios`."""
    costs = [
        1
        + _cost(node.program)
        + sum(x.type.size for x in node.operands if x.name in graph.variables)
        for node in nodes
    ]
    unit = sum(costs) / sum(ratios)
    ends = [unit * share for share in accumulate(ratios)]
    number = -1
    for index, (node, cost, done) in enumerate(zip(nodes, costs, accumulate(costs), strict=True)):
        # No virtual graph is skipped, or left empty while there are nodes for it.
        wanted = max(bisect(ends, done - cost / 2), len(ratios) - len(nodes) + index)
        number = min(wanted, number + 1, len(ratios) - 1)
        node.placement = replace(node.placement, virtual_graph=number)


def _check_pipeline(nodes: Sequence[Node], plan: Plan) -> None:
    first: dict[int, Node] = {}
    for node in nodes:
        stage, place = node.placement.pipeline_stage or 0, node.placement.virtual_graph
        if (other := first.setdefault(stage, node)).placement.virtual_graph != place:
            raise PopartError(
                f"pipeline stage {stage} must be on one virtual graph, but {other} is on "
                f"{other.placement.virtual_graph} and {node} is on {place}"
            )
        for x in node.operands:
            if x.producer and (late := x.producer.placement.pipeline_stage or 0) > stage:
                raise PopartError(f"{node} is in pipeline stage {stage}, but needs {x} from {late}")
    if len({node.placement.virtual_graph for node in first.values()}) < 2:
        raise PopartError(
            "a pipeline needs at least 2 virtual graphs, got 1; in the mode Auto their number "
            "comes from the device's IPUs or from virtualGraphSplitRatios"
        )
    for stage in set(range(max(first))) - first.keys():
        raise PopartError(f"pipeline stages must have no gaps, but stage {stage} has no op")
    # PopART counts neighbouring stages on one virtual graph as one.
    forward = len(list(groupby(first[stage].placement.virtual_graph for stage in sorted(first))))
    stages = forward if plan.loss is None else 2 * forward - 1
    accumulates = plan.options["enableGradientAccumulation"]
    count = plan.micro_batches if accumulates else plan.batches_per_step
    if count < stages:
        raise PopartError(
            f"a pipeline of {stages} stages needs at least {stages} micro-batches, but "
            f"{'accumulationFactor' if accumulates else 'batchesPerStep'} is {count}"
        )
    for name, anchor in plan.anchors.items():
        if anchor.kind == "EveryN":
            raise PopartError(f"a pipeline cannot return {name!r} as EveryN; use All")


@transform("BackwardPlacement", after=["Autodiff"], before=["LossScaleTracking"])
def place_backward_pass(graph: Graph, plan: Plan) -> None:
    """With L as the last forward stage, the gradient of stage s is in stage 2L - s."""
    if not uses_virtual_graphs(plan):
        return
    place_the_rest(graph, plan)
    if plan.pipelined:
        nodes = graph.nodes
        last = max(x.placement.pipeline_stage or 0 for x in _needed_nodes(graph, plan))
        backward = backward_nodes(nodes)
        for node in (each for each in nodes if each in backward):
            stage = 2 * last - (node.placement.pipeline_stage or 0)
            node.placement = replace(node.placement, pipeline_stage=stage)
            # A weight's last use in the backward pass need not be its earliest stage.
            places = [node.placement, *(x.producer.placement for x in node.operands if x.producer)]
            node.placement = max(places, key=lambda place: place.pipeline_stage or 0)
