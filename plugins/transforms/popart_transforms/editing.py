"""What several transforms need to read the options and to edit a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from popart.array import Array, trace_function
from popart.plugin import (
    FLOAT32,
    RESERVED_PREFIXES,
    DType,
    Graph,
    Node,
    Placement,
    Plan,
    Root,
    TensorType,
    Value,
    is_half,
)


def chosen(plan: Plan, option: str) -> str | None:
    """The name of the member that an enumerated option holds."""
    return getattr(plan.options.get(option), "name", None)


def placement_of(value: Value) -> Placement:
    return value.producer.placement if value.producer else Placement()


def once(value: Value) -> Placement:
    """Where `value` is made, but once for each update."""
    return replace(placement_of(value), per_update=True)


def limits_of(dtype: DType) -> Any:
    """Like `numpy.finfo`, but for bfloat16 too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def widened(x: Array) -> Array:
    return x.astype(FLOAT32) if is_half(x.dtype) else x


def repoint(root: Root, value: Value) -> None:
    root.release()
    root.value = value
    value.roots.append(root)


def identity(graph: Graph, op_type: str, value: Value, name: str, placement: Placement) -> Node:
    program = trace_function(lambda x: [x], [value.type])
    return graph.add_program(op_type, program, [value], outputs=[name], placement=placement)


def accumulate(
    graph: Graph,
    name: str,
    type: TensorType,
    function: Callable[..., Array],
    inputs: Sequence[Value],
    placement: Placement,
    op_type: str = "Accumulate",
) -> tuple[Value, Value]:
    """A tensor that starts each update at zero, and what a micro-batch then makes of it.

    That is `function(tensor, *inputs)`.
    """
    # It is declared like a variable, but is no state: nothing of it outlasts an update.
    before = graph.variable(name, np.broadcast_to(np.zeros((), type.dtype), type.shape))
    del graph.variables[name]
    after = graph.apply(
        op_type,
        lambda *arrays: function(*arrays).astype(type.dtype),
        [before, *inputs],
        outputs=[f"{name}__t"],
        placement=placement,
    )
    before.following = Root(after)
    return before, after


def backward_nodes(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that autodiff made, and all that follow from them."""
    found: set[Node] = set()
    for node in nodes:
        is_gradient = node.op_type.endswith("Grad") and not node.op.domain
        if is_gradient or any(value.producer in found for value in node.operands):
            found.add(node)
    return found


def random_state(graph: Graph) -> Value:
    # A session has this state before any graph asks for it, so the zeros only give its type.
    return graph.variable(RESERVED_PREFIXES["RandomSeed"], np.zeros(3, np.uint32))
