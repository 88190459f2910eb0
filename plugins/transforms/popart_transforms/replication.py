"""Data parallelism: adds up the gradients of a process's replicas, and then of all ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from popart.array import Array, concatenate, host_call, split, trace_function
from popart.plugin import (
    DType,
    Graph,
    NDArray,
    Plan,
    PopartError,
    Ranks,
    Root,
    Value,
    is_half,
    transform,
)
from popart_transforms.collectives import combine
from popart_transforms.editing import identity, once, random_state, repoint, widened

ALL_REDUCE = "ReplicatedAllReduce"

# Large enough for a message's latency not to count, and small enough to stay in a cache.
_BUCKET_BYTES = 4 << 20


@transform(
    "Replication",
    after=["Autodiff"],
    before=["Optimizer"],
    options=[
        *("replicatedGraphCount", "enableDistributedReplicatedGraphs"),
        *("globalReplicationFactor", "globalReplicaOffset"),
    ],
)
def replication(graph: Graph, plan: Plan) -> None:
    _check_layout(plan)
    replicas = plan.replicas * plan.ranks.count
    if replicas == 1:
        return
    statistics = [(x.value, x.updated) for x in graph.variables.values() if x.updated]
    for variable, root in statistics:
        variable.following = Root(root.value)
    roots = [*graph.gradients.values(), *(root for _, root in statistics)]
    for root in roots:
        if is_half(root.value.dtype):
            repoint(root, graph.apply("Cast", widened, [root.value], placement=once(root.value)))
        if plan.replicas > 1:
            node = identity(graph, ALL_REDUCE, root.value, "", once(root.value))
            node.exchange = lambda parts: [combine(parts)] * len(parts)
            repoint(root, node.outputs[0])
    if plan.ranks.count > 1:
        for bucket in _buckets(roots):
            _add_up_ranks(graph, bucket, plan.ranks)
    for variable, root in statistics:
        mean = partial(_mean, count=replicas, dtype=variable.dtype)
        repoint(root, graph.apply("Scale", mean, [root.value], placement=once(root.value)))


def _mean(total: Array, count: int, dtype: DType) -> Array:
    return (total / count).astype(dtype)


def _check_layout(plan: Plan) -> None:
    """The defaults of these two options leave them to be worked out."""
    ranks, local = plan.ranks, plan.replicas
    for option, default, actual in (
        ("globalReplicationFactor", 1, ranks.count * local),
        ("globalReplicaOffset", 0, ranks.index * local),
    ):
        if (given := plan.options.get(option, default)) not in (default, actual):
            raise PopartError(
                f"{option} must be {actual} on rank {ranks.index} of {ranks.count} with {local} "
                f"replica(s) each, got {given}; start one process for each rank with mpiexec"
            )


def _buckets(roots: Sequence[Root]) -> Iterator[list[Root]]:
    for dtype in dict.fromkeys(root.value.dtype for root in roots):
        bucket: list[Root] = []
        size = 0
        for root in (each for each in roots if each.value.dtype == dtype):
            if bucket and size + root.value.type.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(root)
            size += root.value.type.nbytes
        yield bucket


@dataclass(frozen=True)
class _SumOfRanks:
    ranks: Ranks
    __name__ = "adding up the ranks' gradients"

    def __call__(self, bucket: NDArray, _: NDArray) -> NDArray:
        return self.ranks.sum(bucket)


def _add_up_ranks(graph: Graph, bucket: Sequence[Root], ranks: Ranks) -> None:
    def summed(state: Array, *parts: Array) -> list[Array]:
        flat = concatenate([x.reshape(x.size) for x in parts])
        # With the random state as an operand, constant gradients too are exchanged at run time.
        [total] = host_call(_SumOfRanks(ranks), [flat, state], [flat.type])
        pieces = split(total, [x.size for x in parts])
        return [piece.reshape(x.shape) for piece, x in zip(pieces, parts, strict=True)]

    inputs: list[Value] = [random_state(graph), *(root.value for root in bucket)]
    program = trace_function(summed, [each.type for each in inputs])
    node = graph.add_program("RankAllReduce", program, inputs, placement=once(inputs[-1]))
    for root, total in zip(bucket, node.outputs, strict=True):
        repoint(root, total)
