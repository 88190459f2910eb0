"""Traces one update, in which most nodes run once for each micro-batch and replica.

Micro-batches are the turns of a loop, and nodes that are placed `per_update` follow it. In a
pipeline, stage s works on micro-batch t - s in turn t, and sees what the other stages had made by
the end of the turn before. Replicas are traced one after another, so what they compute from equal
values, such as the new weights, is computed once.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from itertools import groupby
from typing import TypeAlias

import numpy as np

from popart import names
from popart.array import (
    Array,
    arange,
    asarray,
    bind,
    branch,
    loop,
    pad,
    replay,
    stack,
    zeros,
    zeros_like,
)
from popart.array.random import advance
from popart.array.tracing import originating
from popart.ir.graph import Graph
from popart.ir.nodes import Node, Value
from popart.plan import Plan
from popart.primitives import BARRIER, Var
from popart.tensor_type import FLOAT32, INT32, UINT32, DType, is_half

Values: TypeAlias = MutableMapping[Value, Array]
# What lasts from one turn to the next, for one replica: a tensor, or an anchor by its name.
Slot: TypeAlias = tuple[Value | str, int]


def drawn(random_state: Array, micro_batches: Array | int) -> Array:
    """The random state after that many more micro-batches."""
    return random_state + asarray(micro_batches, UINT32) * advance(zeros_like(random_state))


def known_values(graph: Graph, given: Mapping[str, Array]) -> Values:
    constants = (x for x in graph.tensors.values() if x.constant is not None)
    values = {x: Array(Var.constant(np.asarray(x.constant))) for x in constants}
    return values | {graph.tensors[name]: array for name, array in given.items()}


def inline(nodes: Iterable[Node], replicas: Sequence[Values]) -> None:
    """Record the nodes' programs into the current trace, and their results in each replica."""
    for exchange, group in groupby(nodes, lambda node: node.exchange):
        if exchange:
            for node in group:
                with originating(repr(node)):
                    exchanged = exchange([values[node.operands[0]] for values in replicas])
                for values, result in zip(replicas, exchanged, strict=True):
                    values[node.outputs[0]] = result
            continue
        independent = list(group)
        for values in replicas:
            for node in independent:
                with originating(repr(node)):
                    results = replay(node.program, [values[x].var for x in node.operands])
                values.update(zip(node.outputs, map(Array, results), strict=True))


def sum_type(dtype: DType) -> DType:
    return FLOAT32 if is_half(dtype) else dtype


def add_up(total: Array, term: Array) -> Array:
    return total | term if total.dtype == np.bool_ else total + term.astype(total.dtype)


class Repetition:
    """One update of `count` micro-batches, which returns `anchors`."""

    def __init__(self, graph: Graph, plan: Plan, count: int, anchors: Sequence[str]) -> None:
        self._graph, self._plan, self._count = graph, plan, count
        self._replicas = range(plan.replicas)
        self._anchors = {name: graph.anchors[name].value for name in anchors}
        self._stages: defaultdict[int | None, list[Node]] = defaultdict(list, {0: [], None: []})
        for node in graph.nodes:
            self._stages[self._stage(node)].append(node)
        self._once = self._stages.pop(None)
        self._depth = max(stage or 0 for stage in self._stages) + 1
        self._following = {
            each.value: each.updated.value
            for each in graph.variables.values()
            if each.updated and self._is_repeated(each.updated.value)
        } | {x: x.following.value for x in graph.tensors.values() if x.following}
        crossing = (
            value
            for node in graph.nodes
            for value in node.operands
            if self._is_repeated(value) and self._stage(value.producer) != self._stage(node)
        )
        # For each slot, the stage that fills it.
        self._carried = {x: self._stage(x.producer) for x in (*self._following.values(), *crossing)}
        self._emitted = {
            name: stage
            for name, value in self._anchors.items()
            if (stage := self._stage(value.producer)) is not None
        }
        self._listed = [x for x in self._emitted if plan.anchors[x].kind in ("All", "EveryN")]

    def _stage(self, node: Node | None) -> int | None:
        """How many turns late a node runs, or None if it runs after the loop."""
        if node and node.placement.per_update:
            return None
        return (node.placement.pipeline_stage or 0) if node and self._plan.pipelined else 0

    def _is_repeated(self, value: Value) -> bool:
        return value.producer is not None and not value.producer.placement.per_update

    def trace(self, given: Mapping[str, Array]) -> tuple[Values, list[Array]]:
        """The values after the update, and the anchors with their leading axes."""
        graph, replicas = self._graph, self._replicas
        base = known_values(graph, {k: x for k, x in given.items() if k not in graph.inputs})
        streams = {
            value: given[name].reshape(self._count, len(replicas), value.shape)
            for name, value in graph.inputs.items()
            if name in given
        }
        last, stacks = self._loop(base, streams)
        after = [ChainMap({x: last[x, r] for x in self._carried}, base) for r in replicas]
        inline(self._once, after)
        results = []
        for name, value in self._anchors.items():
            kind = self._plan.anchors[name].kind
            if name in self._listed:
                parts = [stacks[name, r] for r in replicas]
            elif name in self._emitted:
                parts = [last[name, r] for r in replicas]
            else:
                parts = [self._spread(values[value], kind) for values in after]
            is_listed = kind in ("All", "EveryN")
            leading = [self._count if is_listed else 1, len(replicas)]
            whole = stack(parts, int(is_listed))
            results.append(whole.reshape([size for size in leading if size > 1], value.shape))
        return after[0], results

    def _spread(self, result: Array, kind: str) -> Array:
        """What is made once in an update counts for each of its micro-batches."""
        if kind == "Sum" and result.dtype != np.bool_:
            return result.astype(sum_type(result.dtype)) * self._count
        return (
            result
            if kind in ("Sum", "Final")
            else result.broadcast_to((self._count, *result.shape))
        )

    def _start(self, base: Values) -> dict[Slot, Array]:
        start: dict[Value | str, Array] = {x: zeros(*x.type) for x in self._carried}
        for value, following in self._following.items():
            if value in base:
                # A copy, so that a micro-batch that fails leaves the state as it was.
                start[following] = bind(BARRIER, base[value], base[value], tag=0)
        for name in self._emitted:
            shape, dtype = self._anchors[name].type
            is_sum = self._plan.anchors[name].kind == "Sum"
            start[name] = zeros(shape, sum_type(dtype) if is_sum else dtype)
        return {(key, r): array for key, array in start.items() for r in self._replicas}

    def _loop(
        self, base: Values, streams: Mapping[Value, Array]
    ) -> tuple[dict[Slot, Array], dict[Slot, Array]]:
        """Each slot's last value, and every micro-batch's value of the listed anchors."""
        start, turns = self._start(base), self._count + self._depth - 1
        listed: list[Slot] = [(name, r) for name in self._listed for r in self._replicas]
        read = {(s or 0, x) for s, nodes in self._stages.items() for n in nodes for x in n.operands}
        read.update((0, x) for x in self._anchors.values())
        delayed = {
            (stage, x): pad(data, [(stage, self._depth - 1 - stage), *[(0, 0)] * (data.ndim - 1)])
            for stage in range(self._depth)
            for x, data in streams.items()
            if (stage, x) in read
        }
        filling: defaultdict[int | None, list[Slot]] = defaultdict(list)
        for key, r in start:
            filling[self._emitted[key] if isinstance(key, str) else self._carried[key]] += [
                (key, r)
            ]

        def turn(carried: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
            before = dict(zip(start, carried, strict=True))
            after, fed = dict(before), list(zip(delayed, items[1:], strict=True))
            for stage in range(self._depth):
                slots, index = filling[stage], items[0] - stage
                inputs = {x: item for (reader, x), item in fed if reader == stage}
                work = partial(self._work, stage, index, base, inputs, before, slots)
                if self._depth == 1:
                    results = work()
                else:
                    is_busy = (index >= 0) & (index < self._count)
                    results = branch(is_busy, work, [before[slot] for slot in slots])
                after.update(zip(slots, results, strict=True))
            return list(after.values()), [after[slot] for slot in listed]

        sequences = [arange(turns, INT32), *delayed.values()]
        if turns == 1:
            last, items = turn(list(start.values()), [each[0] for each in sequences])
            stacks = [item.expand_dims(0) for item in items]
        else:
            last, stacks = loop(turn, list(start.values()), sequences)
        return dict(zip(start, last, strict=True)), {
            (name, r): each[self._emitted[str(name)] :][: self._count]
            for (name, r), each in zip(listed, stacks, strict=True)
        }

    def _work(
        self,
        stage: int,
        index: Array,
        base: Values,
        inputs: Mapping[Value, Array],
        before: Mapping[Slot, Array],
        slots: Sequence[Slot],
    ) -> list[Array]:
        """Run one stage on micro-batch `index`, and return what goes in its slots."""
        ranks, seed = self._plan.ranks, self._graph.tensors.get(names.RANDOM_SEED)
        replicas: list[Values] = []
        for r in self._replicas:
            values = {x: before[x, r] for x in self._carried}
            values |= {x: before[following, r] for x, following in self._following.items()}
            values |= {x: item[r] for x, item in inputs.items()}
            if seed and seed in base:
                number = (index * ranks.count + ranks.index) * len(self._replicas) + r
                values[seed] = drawn(base[seed], number)
            replicas.append(ChainMap(values, base))
        inline(self._stages[stage], replicas)
        results = []
        for key, r in slots:
            result = replicas[r][self._anchors[key] if isinstance(key, str) else key]
            is_sum = isinstance(key, str) and self._plan.anchors[key].kind == "Sum"
            results.append(add_up(before[key, r], result) if is_sum else result)
        return results
