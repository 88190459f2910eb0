"""The ops in which replicas exchange tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, IntEnum
from functools import partial, reduce
from typing import NamedTuple

from popart.array import Array, Random, bind, concatenate, host_call, maximum, minimum, pad
from popart.plugin import BOOL, Graph, Plan, PopartError, Ranks, TensorType, blame, op, transform
from popart.primitives import BARRIER
from popart_transforms.editing import widened

CollectiveOperator = Enum(
    "CollectiveOperator", "Add Mean Mul Min Max LogicalAnd LogicalOr SquareAdd Local", start=0
)


class CommGroupType(IntEnum):
    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


class CommGroup(NamedTuple):
    """Divides the replicas into groups that exchange only among themselves."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0

    def members(self, replica: int, replicas: int) -> range:
        kind, size = self
        if kind == CommGroupType.Ungrouped:
            return range(replica, replica + 1)
        if kind == CommGroupType.All:
            return range(replicas)
        if size < 1 or replicas % size:
            raise PopartError(f"needs a group size that divides {replicas} replicas, got {size}")
        if kind == CommGroupType.Consecutive:
            return range(first := replica - replica % size, first + size)
        return range(replica % (replicas // size), replicas, replicas // size)


_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    **dict.fromkeys(["Add", "Mean", "SquareAdd"], operator.add),
    "Mul": operator.mul,
    "Min": minimum,
    "Max": maximum,
    "LogicalAnd": lambda x, y: x.astype(BOOL) & y.astype(BOOL),
    "LogicalOr": lambda x, y: x.astype(BOOL) | y.astype(BOOL),
}


def combine(parts: Sequence[Array], how: str = "Add") -> Array:
    terms = [widened(x) * widened(x) if how == "SquareAdd" else widened(x) for x in parts]
    total = reduce(_COMBINE[how], terms)
    return (total / len(parts) if how == "Mean" else total).astype(parts[0].dtype)


def shard(x: Array, index: int, count: int) -> Array:
    """One of `count` equal pieces of `x`, flat. Zeros fill up the last ones."""
    size = -(-x.size // count)
    return pad(x.reshape(x.size), [(0, size * count - x.size)])[index * size : (index + 1) * size]


def _group(attribute: Sequence[int]) -> CommGroup:
    kind, size = attribute
    return CommGroup(CommGroupType(kind), size)


def _size(attribute: Sequence[int]) -> int:
    group = _group(attribute)
    if group.type != CommGroupType.Ungrouped and group.replicaGroupSize < 1:
        raise PopartError("the result's shape needs a commGroup with a replicaGroupSize, got none")
    return 1 if group.type == CommGroupType.Ungrouped else group.replicaGroupSize


def _unknown(x: Array, random: Random) -> Array:
    """A stand-in of the result's type. It reads the random state so as never to be folded."""
    return bind(BARRIER, x, random.state, tag=0)


_collective = partial(op, domain="ai.graphcore")


@_collective("ReplicatedAllReduce", builder_name="replicatedallreduce")
def all_reduce(
    x: Array, *, collective_operator: int = 0, comm_group: tuple[int, ...] = (0, 0), random: Random
) -> Array:
    return _unknown(x, random)


@_collective("ReplicatedReduceScatter", builder_name="replicatedreducescatter")
def reduce_scatter(
    x: Array, *, collective_operator: int = 0, comm_group: tuple[int, ...] = (0, 0), random: Random
) -> Array:
    return _unknown(shard(x, 0, _size(comm_group)), random)


@_collective("ReplicatedAllGather", builder_name="replicatedallgather")
def all_gather(x: Array, *, comm_group: tuple[int, ...] = (0, 0), random: Random) -> Array:
    return _unknown(concatenate([x.reshape(x.size)] * _size(comm_group)), random)


def _across(ranks: Ranks, local: Sequence[Array]) -> Sequence[Array]:
    """The tensors of all ranks' replicas, in order."""
    if ranks.count == 1:
        return local
    gathered = [
        host_call(ranks.gather, [x], [TensorType((ranks.count, *x.shape), x.dtype)])[0]
        for x in local
    ]
    return [each[rank] for rank in range(ranks.count) for each in gathered]


def _exchange(
    op_type: str, how: str, group: CommGroup, ranks: Ranks, local: Sequence[Array]
) -> list[Array]:
    everyone, results = _across(ranks, local), []
    for replica, own in enumerate(local, ranks.index * len(local)):
        members = group.members(replica, len(everyone))
        parts = [everyone[member] for member in members]
        if op_type == all_gather.op_type:
            results.append(concatenate([x.reshape(x.size) for x in parts]))
            continue
        total = own if how == "Local" else combine(parts, how)
        scatters = op_type == reduce_scatter.op_type
        results.append(shard(total, members.index(replica), len(members)) if scatters else total)
    return results


@transform("Collectives", before=["ForwardPatterns"])
def connect_collectives(graph: Graph, plan: Plan) -> None:
    replicas = plan.replicas * plan.ranks.count
    for node in graph.nodes:
        if node.op in (all_reduce, reduce_scatter, all_gather):
            with blame(node):
                group = _group(node.attrs["comm_group"])
                how = CollectiveOperator(node.attrs.get("collective_operator", 0)).name
                size = len(group.members(0, replicas))
                if node.op is not all_reduce and size != (built := _size(node.attrs["comm_group"])):
                    raise PopartError(f"was built for {built} replicas, but there are {size}")
            node.exchange = partial(_exchange, node.op_type, how, group, plan.ranks)
            # Declared only now, as an op that has no gradient cannot read the random state.
            node.op = replace(node.op, differentiable=False)
