"""The values and nodes of a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from popart.array import Array
from popart.definitions.op import AnyOp, Call
from popart.primitives import Program
from popart.tensor_type import DType, NDArray, Shape, TensorType


@dataclass(frozen=True)
class Placement:
    """Where and when a node runs. None means that nothing has been said."""

    virtual_graph: int | None = None
    pipeline_stage: int | None = None
    execution_phase: int | None = None
    per_update: bool = False
    """Whether it runs once after an update's micro-batches, and not for each of them."""


# The ONNX attribute that carries each field of a placement.
PLACEMENT_ATTRIBUTES = {
    "__ipu_number": "virtual_graph",
    "__pipeline_stage": "pipeline_stage",
    "__execution_phase": "execution_phase",
}


@dataclass(eq=False, repr=False)
class Value:
    """A tensor: a node's output, or else a graph input, a variable or a constant."""

    name: str
    type: TensorType
    producer: Node | None = None
    constant: NDArray | None = None
    uses: dict[tuple[Node, int], None] = field(default_factory=dict)
    """Each consumer with the input's index, as an ordered set."""
    roots: list[Root] = field(default_factory=list)
    following: Root | None = None
    """What it holds in the next micro-batch. If it is no variable, an update starts it at 0."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def consumers(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses))

    @property
    def is_used(self) -> bool:
        return bool(self.uses or self.roots)

    def __repr__(self) -> str:
        return f"{self.name!r} ({self.type})"


class Root:
    """A hold on a value from outside the nodes, which follows it through rewrites."""

    def __init__(self, value: Value) -> None:
        self.value = value
        value.roots.append(self)

    def release(self) -> None:
        self.value.roots.remove(self)


@dataclass(eq=False, repr=False)
class Node:
    """`inputs` are the op's traced parameters, and `attrs` its compile-time ones, by name."""

    op: AnyOp
    inputs: list[Value | None]
    attrs: dict[str, Any]
    call: Call
    program: Program
    """From the inputs that are present to the outputs."""
    identifier: int
    name: str = ""
    placement: Placement = Placement()
    annotations: dict[str, Any] = field(default_factory=dict)
    """Attributes that are for passes and devices, such as the patterns to exclude."""
    outputs: list[Value] = field(default_factory=list)
    exchange: Callable[[Sequence[Array]], Sequence[Array]] | None = None
    """For a collective, in place of `program`: from each replica's input to each one's output."""

    @property
    def op_type(self) -> str:
        return self.op.op_type

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    def __repr__(self) -> str:
        return describe_node(self.op_type, self.name, [value.name for value in self.outputs])


def describe_node(op_type: str, name: str, outputs: list[str]) -> str:
    if name or not outputs:
        return f"{op_type} node {name!r}"
    return f"{op_type} node that makes {outputs[0]!r}"
