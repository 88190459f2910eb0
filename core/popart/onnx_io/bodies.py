"""Subgraphs as functions of traced arrays, and the nodes that call them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from popart import names
from popart.array import Array, arange, replay, where
from popart.array.random import random_state
from popart.array.tracing import originating
from popart.definitions.op import AnyOp, Op
from popart.ir.graph import Graph
from popart.ir.nodes import Root, Value
from popart.passes.pipeline import is_setting
from popart.primitives import Var


@dataclass(eq=False)
class Frame:
    """A graph being imported. What it reads of the graphs around it becomes inputs of its own."""

    graph: Graph
    outer: Frame | None = None
    captured: dict[Value, Value] = field(default_factory=dict)
    """For values of the next frame out, what stands for them here."""

    def own(self, value: Value) -> Value:
        if self.outer is None or self.graph.tensors.get(value.name) is value:
            return value
        value = self.outer.own(value)
        if value not in self.captured:
            self.captured[value] = self.graph.add_like(value.name, value.type, value.constant)
        return self.captured[value]

    def origin(self, value: Value) -> Value | None:
        """The outermost graph's value that this stands for, unless it is computed further in."""
        if self.outer is None:
            return value
        found = next((outer for outer, inner in self.captured.items() if inner is value), None)
        return found and self.outer.origin(found)


class Body:
    """A subgraph that has been imported for arguments of fixed types."""

    def __init__(self, frame: Frame, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        assert frame.outer is not None
        self.inputs, self.outputs = list(inputs), list(outputs)
        graph, self._roots = frame.graph, [Root(value) for value in outputs]
        graph.remove_dead(graph.nodes)
        self.captured = {
            x: y for x, y in frame.captured.items() if y.is_used and y.constant is None
        }
        seed = graph.variables.get(names.RANDOM_SEED)
        self._seed = seed and seed.value
        if seed:
            self.captured[frame.outer.graph.variable(names.RANDOM_SEED, random_state(0))] = (
                seed.value
            )
        # Traced anew, because a node's own program has lost its hand-written gradients.
        self._programs = {node: node.call.trace() for node in graph.nodes}

    def call(
        self, captured: dict[Value, Array], *arguments: Array, iteration: Array | None = None
    ) -> list[Array]:
        values = {value: x.var for value, x in zip(self.inputs, arguments, strict=True)}
        values |= {inner: captured[outer].var for outer, inner in self.captured.items()}
        if self._seed and iteration is not None:
            state = Array(values[self._seed])
            moved = state * 0x01000193 + iteration.astype(state.dtype) + 1
            values[self._seed] = where(arange(len(state)) == 0, moved, state).var

        def read(value: Value) -> Var:
            return values[value] if value.constant is None else Var.constant(value.constant)

        for node, program in self._programs.items():
            with originating(repr(node)):
                results = replay(program, list(map(read, node.operands)))
            values.update(zip(node.outputs, results, strict=True))
        return [Array(read(value)) for value in self.outputs]


def calling_op(
    op_type: str, function: Callable[..., Any], inputs: Sequence[Value], bodies: Sequence[Body]
) -> tuple[AnyOp, list[Value]]:
    """An op for `function(*bodies, *inputs)`, and its inputs: also what the bodies capture."""
    inner: dict[Value, list[Value]] = {}
    for body in bodies:
        for outer, value in body.captured.items():
            inner.setdefault(outer, []).append(value)

    def call(*arrays: Array) -> Any:
        captured = dict(zip(inner, arrays[len(inputs) :], strict=True))
        return function(*(partial(body.call, captured) for body in bodies), *arrays[: len(inputs)])

    parameters = [f"input_{index}" for index in range(len(inputs) + len(inner))]
    call.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in parameters]
    )
    uses = zip(parameters[len(inputs) :], inner.values(), strict=True)
    settings = tuple(name for name, values in uses if all(map(is_setting, values)))
    return Op(call, op_type, domain="", settings=settings), [*inputs, *inner]
