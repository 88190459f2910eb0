"""Shares the optimizer's work and state out among a process's replicas.

Any elementwise node of an update can work on a piece of its tensors, so this suits any optimizer.
Other nodes, such as a norm, read the gathered whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from popart import primitives as p
from popart.array import Array, concatenate, record, replay, trace_function
from popart.plugin import Graph, Node, Placement, Plan, Shape, Value, transform
from popart_transforms.collectives import combine, shard
from popart_transforms.editing import repoint
from popart_transforms.replication import ALL_REDUCE

Exchange: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]


@transform("Sharding", after=["Patterns"], before=["StochasticRounding"])
def shard_updates(graph: Graph, plan: Plan) -> None:
    settings = plan.options.get("optimizerStateTensorLocationSettings")
    if (
        not settings
        or plan.replicas == 1
        or settings.location.replicatedTensorSharding.name != "On"
    ):
        return
    least = max(settings.minElementsForReplicatedTensorSharding, plan.replicas)
    sharder = _Sharder(graph, plan.replicas)
    # Until they have been reduced, the replicas' tensors differ, and pieces of them make no whole.
    differing: set[Value] = set()
    for node in graph.nodes:
        is_reduced = node.op_type == ALL_REDUCE or differing.isdisjoint(node.operands)
        if not node.placement.per_update or not is_reduced:
            differing.update(node.outputs)
        elif node.outputs[0].type.size >= least and _is_elementwise(node):
            sharder.shard(node)
    for variable in graph.variables.values():
        if variable.owner and variable.updated and variable.updated.value in sharder.pieces:
            sharder.keep_apart(variable.updated.value)


def _is_elementwise(node: Node) -> bool:
    """Whether each element of its one output comes from scalars and from the same place."""
    whole, program = node.outputs[0].shape, node.program

    def fits(x: p.Var) -> bool:
        is_uniform = x.value is None or (x.value == x.value.flat[0]).all()
        return x.type.size == 1 or (x.shape == whole and bool(is_uniform))

    def is_local(each: p.Equation) -> bool:
        reads_scalars = {x.type.size for x in each.inputs} == {1}
        return each.primitive.elementwise or reads_scalars

    is_plain = len(node.outputs) == 1 and not node.exchange
    return (
        is_plain
        and all(map(fits, program.read_variables))
        and all(map(is_local, program.equations))
    )


def _resized(
    whole: Shape, size: int, each: p.Equation, operands: Sequence[p.Var]
) -> Sequence[p.Var]:
    def piece(x: p.Var) -> p.Var:
        scalar = Array(x if x.value is None else p.Var.constant(x.value.reshape(-1)[:1]))
        return scalar.reshape(()).broadcast_to((size,)).var

    if not each.outputs or each.outputs[0].shape != whole:
        return record(each.primitive, operands, **each.parameters)
    if not each.primitive.elementwise:
        return [piece(operands[0])]
    flat = [x if x.shape == (size,) else piece(x) for x in operands]
    return record(each.primitive, flat, **each.parameters)


class _Sharder:
    def __init__(self, graph: Graph, replicas: int) -> None:
        self._graph, self._replicas = graph, replicas
        self.pieces: dict[Value, Value] = {}

    def shard(self, node: Node) -> None:
        [whole], count = node.outputs, self._replicas
        inputs = [x if x.type.size == 1 else self._piece(x, node.placement) for x in node.operands]
        rewrite = partial(_resized, whole.shape, -(-whole.type.size // count))
        program = trace_function(
            lambda *xs: list(map(Array, replay(node.program, [x.var for x in xs], rewrite))),
            [x.type for x in inputs],
        )
        details = {"outputs": [f"{whole.name}_shard"], "placement": node.placement}
        [piece] = self._graph.add_program(node.op_type, program, inputs, **details).outputs

        def gather(parts: Sequence[Array]) -> list[Array]:
            return [concatenate(parts)[: whole.type.size].reshape(whole.shape)] * count

        gathered = self._collective("ReplicatedAllGather", gather, piece, node.placement)
        self._graph.replace(whole, gathered)
        self._graph.swap_names(whole, gathered)
        self._graph.remove_dead([node])
        self.pieces[gathered] = piece

    def _piece(self, whole: Value, placement: Placement) -> Value:
        def own(parts: Sequence[Array]) -> list[Array]:
            return [shard(x, index, len(parts)) for index, x in enumerate(parts)]

        def scatter(parts: Sequence[Array]) -> list[Array]:
            return own([combine(parts)] * len(parts))

        if whole not in self.pieces:
            source = whole.producer
            if source and source.op_type == ALL_REDUCE and source.placement.per_update:
                piece = self._collective(
                    "ReplicatedReduceScatter", scatter, source.operands[0], placement
                )
            else:
                piece = self._collective("ShardLoad", own, whole, placement)
            self.pieces[whole] = piece
        return self.pieces[whole]

    def keep_apart(self, state: Value) -> None:
        """State is never gathered: each replica writes its own piece of the stored tensor."""
        gather = state.producer
        assert gather is not None
        assert gather.exchange is not None
        stored = self._collective(
            "ShardStore", gather.exchange, self.pieces[state], gather.placement
        )
        for root in list(state.roots):
            repoint(root, stored)

    def _collective(
        self, op_type: str, exchange: Exchange, value: Value, placement: Placement
    ) -> Value:
        result = self._graph.apply(
            op_type, lambda x: exchange([x] * self._replicas)[0], [value], placement=placement
        )
        assert result.producer is not None
        result.producer.exchange = exchange
        return result
