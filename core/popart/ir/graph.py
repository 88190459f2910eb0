"""The graph, and the edits that keep its names and use lists right."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias

from popart import names
from popart.array import Array, trace_function
from popart.array.random import random_state
from popart.definitions.op import ONNX_DOMAIN, AnyOp, Call, Op, forward_program
from popart.errors import PopartError, blame, not_found
from popart.ir.nodes import Node, Placement, Root, Value, describe_node
from popart.primitives import SMALL_CONSTANT, Program
from popart.registry import registry
from popart.tensor_type import NDArray, TensorType

# Folding may make a constant this large out of smaller ones. Beyond it the node stays.
_FOLDING_BYTE_LIMIT = 1 << 20

Item: TypeAlias = Value | tuple[Value, ...] | None
"""What a name in a model stands for: a tensor, a sequence, or an optional that is empty."""


@dataclass(eq=False)
class Variable:
    """State that lasts from step to step. `value` is its version at the start of a step."""

    value: Value
    initial: NDArray
    is_weight: bool = False
    """Whether it is one of the model's initializers."""
    owner: str | None = None
    """For optimizer state, the weight that it belongs to."""
    updated: Root | None = None


@dataclass(eq=False, repr=False)
class Graph:
    name: str = "maingraph"
    opsets: dict[str, int] = field(default_factory=dict)
    tensors: dict[str, Value] = field(default_factory=dict)
    """Every value by name. An anchored name stays here even if a rewrite removes its value."""
    inputs: dict[str, Value] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    anchors: dict[str, Root] = field(default_factory=dict)
    containers: dict[str, tuple[Value, ...] | None] = field(default_factory=dict)
    """The model's sequences and empty optionals, as imported. No node reads or makes one."""
    loss: Root | None = None
    gradients: dict[str, Root] = field(default_factory=dict)
    """Between autodiff and the optimizer, the gradient of each weight that trains."""
    answers: Mapping[str, NDArray] = field(default_factory=dict)
    """The run-time values that decide its shapes, if there are any."""
    _nodes: dict[Node, None] = field(default_factory=dict)
    _folded: list[Node] = field(default_factory=list)
    _identifiers: count[int] = field(default_factory=lambda: count(100))

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def tensor(self, name: str) -> Value:
        if name not in self.tensors:
            raise not_found("tensor", name, self.tensors)
        return self.tensors[name]

    @property
    def nodes(self) -> list[Node]:
        """Every node after those that it reads, and otherwise in the order of creation."""
        order: dict[Node, None] = {}
        for start in self._nodes:
            stack = [start]
            while stack:
                producers = [value.producer for value in stack[-1].operands]
                if waiting := [node for node in producers if node and node not in order]:
                    stack.extend(reversed(waiting))
                else:
                    order[stack.pop()] = None
        return list(order)

    def ops_of_type(self, op_type: str) -> list[Node]:
        return [node for node in self.nodes if node.op_type == op_type]

    def _declare(self, name: str, type: TensorType, **details: Any) -> Value:
        unique = name
        while unique in self.tensors:
            unique = f"{name}__t{next(self._identifiers)}"
        self.tensors[unique] = value = Value(unique, type, **details)
        return value

    def add_input(self, name: str, type: TensorType) -> Value:
        if name in self.tensors:
            raise PopartError(f"cannot add the input {name!r}: a tensor already has that name")
        self.inputs[name] = value = self._declare(name, type)
        return value

    def add_constant(self, data: NDArray, name: str = names.CONSTANT_VALUE) -> Value:
        return self._declare(name, TensorType.of(data), constant=data)

    def add_like(self, name: str, type: TensorType, constant: NDArray | None) -> Value:
        """A subgraph's stand-in for a value that comes from outside it."""
        return self._declare(name, type, constant=constant)

    def variable(self, name: str, initial: NDArray, **details: Any) -> Value:
        """The variable of that name, which is added if it is new."""
        if name not in self.variables:
            if name in self.tensors:
                raise PopartError(f"cannot add the variable {name!r}: a tensor has that name")
            value = self._declare(name, TensorType.of(initial))
            self.variables[name] = Variable(value, initial, **details)
        return self.variables[name].value

    def update(self, name: str, value: Value) -> None:
        """Make `value` what the variable holds at the start of the next step."""
        variable = self.variables[name]
        if value.type != variable.value.type:
            raise PopartError(f"cannot update the variable {variable.value} with {value}")
        if variable.updated:
            variable.updated.release()
        variable.updated = Root(value)

    def anchor(self, name: str, value: Value | None = None) -> None:
        """Keep a tensor, so that it can be returned under `name` whatever passes do to it."""
        if name not in self.anchors:
            self.anchors[name] = Root(value or self.tensor(name))
            self.tensors.setdefault(name, self.anchors[name].value)

    def add_node(
        self,
        op: AnyOp | str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: Sequence[str] | None = None,
        name: str = "",
        placement: Placement = Placement(),
    ) -> Node:
        """Add a node, which is traced at once. A string is an `ai.onnx` op in the model's opset.

        Without `outputs` it has all that the op returns. An empty name is made up.
        """
        if isinstance(op, str):
            op = registry.op(ONNX_DOMAIN, op, self.opsets.get(ONNX_DOMAIN, 1))
        with blame(describe_node(op.op_type, name, list(outputs or ()))):
            attrs = dict(attrs or {})
            if outputs is not None and "num_outputs" in op.signature.statics:
                attrs["num_outputs"] = len(outputs)
            attrs = op.signature.complete_attributes(attrs)
            inputs = op.signature.complete_inputs(inputs)
            if op.signature.random:
                inputs.append(self.variable(names.RANDOM_SEED, random_state(0)))
            identifier = next(self._identifiers)
            # Numbered by name, so that a node draws the same numbers in every graph of a model.
            stream = zlib.crc32(outputs[0].encode()) if outputs else identifier
            number = None if outputs is None else len(outputs)
            call = Call(op, [_describe(value) for value in inputs], attrs, number, stream)
            node = Node(op, inputs, attrs, call, forward_program(call), identifier, name, placement)
        for index, var in enumerate(node.program.outputs):
            output = (outputs[index] if outputs else "") or f"{op.op_type}:{index}__t{identifier}"
            node.outputs.append(self._declare(output, var.type, producer=node))
        self._attach(node)
        return node

    def _attach(self, node: Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None:
                value.uses[node, index] = None
        self._nodes[node] = None

    def add_program(
        self, op_type: str, program: Program, inputs: Sequence[Value], **details: Any
    ) -> Node:
        """Add a node that computes `program`, connected only to the inputs that it reads."""
        read = [i for i, var in enumerate(program.inputs) if var in program.read_variables]
        trimmed = Program(
            tuple(program.inputs[i] for i in read), program.equations, program.outputs
        )
        return self.add_node(
            Op.from_program(op_type, trimmed), [inputs[i] for i in read], **details
        )

    def apply(
        self, op_type: str, function: Callable[..., Array], inputs: Sequence[Value], **details: Any
    ) -> Value:
        """Add a node for a Python function of traced arrays, and return its one output."""
        with blame(op_type):
            program = trace_function(lambda *xs: [function(*xs)], [each.type for each in inputs])
        return self.add_program(op_type, program, inputs, **details).outputs[0]

    def fold(self, node: Node) -> bool:
        """If the node's outputs do not depend on run-time data, make them constants."""
        operands = list(zip(node.program.inputs, node.operands, strict=True))
        read = [value for var, value in operands if var in node.program.read_variables]
        size = sum(value.type.nbytes for value in node.outputs)
        limit = max(_FOLDING_BYTE_LIMIT, sum(value.type.nbytes for value in read))
        if size > limit or any(value.constant is None for value in read):
            return False
        arguments: list[Any] = [value.constant for _, value in operands]
        with blame(node):
            results = node.program.evaluate(arguments)
        for value, result in zip(node.outputs, results, strict=True):
            value.producer, value.constant = None, result
        self._detach(node)
        self._folded.append(node)
        return True

    def unfold(self, sources: Iterable[Value] = (), op_type: str = "") -> None:
        """Bring back the folded nodes that are of `op_type` or follow from those or `sources`.

        A gradient can then reach a constant, and a pass can change what such an op means.
        """
        fed = set(sources)
        for node in self._folded:
            if node not in self and (node.op_type == op_type or not fed.isdisjoint(node.operands)):
                self._attach(node)
                self._retrace(node)
                fed.update(node.outputs)
                for value in node.outputs:
                    value.producer, value.constant = node, None
                    for consumer in value.consumers:
                        self._retrace(consumer)
        self._folded = [node for node in self._folded if node not in self]

    def _retrace(self, node: Node) -> None:
        """A constant that the node no longer reads may have been folded into its trace."""
        described, call = list(map(_describe, node.inputs)), node.call
        node.call = Call(node.op, described, node.attrs, call.outputs, call.stream)
        node.program = forward_program(node.call)

    def set_input(self, node: Node, index: int, value: Value) -> None:
        old = node.inputs[index]
        if old is None or old.type != value.type:
            raise PopartError(f"{node}: cannot put {value} in the place of {old}")
        del old.uses[node, index]
        node.inputs[index] = value
        value.uses[node, index] = None
        if old.constant is not None:
            self._retrace(node)

    def replace(self, old: Value, new: Value) -> None:
        """Give all of `old`'s consumers and roots to `new`."""
        if old.type != new.type:
            raise PopartError(f"cannot replace {old} with {new}, which has another type")
        for node, index in list(old.uses):
            if node is not new.producer:
                self.set_input(node, index, new)
        roots, old.roots = old.roots, []
        for root in roots:
            root.value = new
        new.roots += roots

    def swap_names(self, first: Value, second: Value) -> None:
        first.name, second.name = second.name, first.name
        self.tensors.update({first.name: first, second.name: second})

    def _detach(self, node: Node) -> None:
        del self._nodes[node]
        for index, value in enumerate(node.inputs):
            if value is not None:
                del value.uses[node, index]

    def remove_dead(self, candidates: Iterable[Node]) -> None:
        """Remove those of `candidates` that nothing uses, and whatever only they used."""
        stack = list(candidates)
        while stack:
            node = stack.pop()
            # A node without outputs is there for its effect.
            if node in self and node.outputs and not any(x.is_used for x in node.outputs):
                self._detach(node)
                stack += [value.producer for value in node.operands if value.producer]
                for value in node.outputs:
                    del self.tensors[value.name]
                    if value.name in self.anchors:
                        self.tensors[value.name] = self.anchors[value.name].value

    def prune(self) -> None:
        """Remove every node and constant that no anchor, update or loss needs."""
        self.remove_dead(self._nodes)
        state = {
            name: x for name, x in self.tensors.items() if name in self.variables or x.following
        }
        self.tensors = {
            name: value
            for name, value in self.tensors.items()
            if value.is_used or (value.constant is None and value.name == name)
        } | {name: state.get(name, root.value) for name, root in self.anchors.items()}
        self._folded.clear()

    def __str__(self) -> str:
        def line(node: Node) -> str:
            arguments = [value.name if value else "_" for value in node.inputs]
            arguments += [f"{name}={value}" for name, value in node.attrs.items()]
            outputs = ", ".join(value.name for value in node.outputs)
            return f"{outputs} = {node.op_type}({', '.join(arguments)})"

        return "\n".join(map(line, self.nodes))


def _describe(value: Value | None) -> TensorType | NDArray | None:
    if value is None:
        return None
    is_small = value.constant is not None and value.constant.size <= SMALL_CONSTANT
    return value.constant if is_small else value.type
