"""From the finished graph to the pure step function that a device compiles."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from popart import names
from popart.array import Array, loop, trace_function, zeros
from popart.definitions.device import StepProgram
from popart.ir.graph import Graph, Variable
from popart.plan import Plan
from popart.primitives import prune
from popart.repetition import Repetition, add_up, drawn, inline, known_values, sum_type
from popart.tensor_type import TensorType


def lower(graph: Graph, plan: Plan) -> StepProgram:
    if plan.synthetic:
        _disconnect_host(graph, plan)
    anchors = () if plan.synthetic else tuple(plan.anchors)
    state = {name: x for name, x in graph.variables.items() if x.value.is_used or x.updated}
    updated = [name for name, x in state.items() if x.updated or name == names.RANDOM_SEED]
    inputs = {name: value for name, value in graph.inputs.items() if value.is_used}
    batches = plan.batches_per_step
    for name in anchors:
        plan.anchors[name].check(name, batches)
    count = plan.micro_batches
    if plan.pipelined and plan.optimizer is None:
        batches, count = 1, batches  # With no update to wait for, the pipeline stays full.
    repeats = plan.parts > 1 or plan.pipelined
    repetition = Repetition(graph, plan, count, anchors) if repeats else None
    micro_batches = count * plan.replicas * plan.ranks.count

    def one_batch(given: Mapping[str, Array]) -> tuple[list[Array], list[Array]]:
        if repetition:
            values, results = repetition.trace(given)
        else:
            values = known_values(graph, given)
            inline(graph.nodes, [values])
            results = [values[graph.anchors[name].value] for name in anchors]
        following = [
            values[root.value]
            if (root := state[name].updated)
            else drawn(given[name], micro_batches)
            for name in updated
        ]
        return following, results

    def step(*arguments: Array) -> list[Array]:
        given = dict(zip([*state, *inputs], arguments, strict=True))
        types = [graph.anchors[name].value.type for name in anchors]
        if batches == 1:
            following, results = one_batch(given)
            return [*following, *(x.astype(t.dtype) for x, t in zip(results, types, strict=True))]
        kinds = [plan.anchors[name].kind for name in anchors]
        kept = [i for i, kind in enumerate(kinds) if kind in ("Final", "Sum")]
        listed = [i for i in range(len(anchors)) if i not in kept]

        def body(carried: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
            current = dict(zip([*updated, *inputs], carried[: len(updated)] + items, strict=True))
            following, results = one_batch(given | current)
            for i, total in zip(kept, carried[len(updated) :], strict=True):
                result = results[i].astype(total.dtype)
                following.append(add_up(total, result) if kinds[i] == "Sum" else result)
            return following, [results[i] for i in listed]

        start = [given[name] for name in updated]
        start += [
            zeros(_axes(plan.replicas) + types[i].shape, sum_type(types[i].dtype)) for i in kept
        ]
        last, stacks = loop(body, start, [given[name] for name in inputs], length=batches)
        returned = dict(zip(kept, last[len(updated) :], strict=True))
        for i, stack in zip(listed, stacks, strict=True):
            period = plan.anchors[anchors[i]].period
            # As in PopART, the period counts micro-batches, and runs on across updates.
            flat = stack.reshape(batches * count, stack.shape[1 + (count > 1) :])
            returned[i] = flat[period - 1 :: period].reshape(batches // period, stack.shape[1:])
        return [*last[: len(updated)], *(returned[i].astype(x.dtype) for i, x in enumerate(types))]

    leading = _axes(batches, count, plan.replicas)
    types = [variable.value.type for variable in state.values()]
    types += [TensorType(leading + value.shape, value.dtype) for value in inputs.values()]
    program = prune(trace_function(step, types))
    return StepProgram(program, tuple(state), tuple(inputs), tuple(updated), anchors)


def _axes(*sizes: int) -> tuple[int, ...]:
    return tuple(size for size in sizes if size > 1)


def _disconnect_host(graph: Graph, plan: Plan) -> None:
    """Inputs become state that is filled once, and anchors state that nobody fetches."""
    assert plan.synthetic is not None
    for name, value in graph.inputs.items():
        graph.variables[name] = Variable(value, plan.synthetic(name, value.type))
    graph.inputs.clear()
    for name, root in graph.anchors.items():
        graph.variable(names.ANCHOR_FINAL + name, np.zeros(*root.value.type))
        graph.update(names.ANCHOR_FINAL + name, root.value)
