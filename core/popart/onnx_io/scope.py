"""Imports nodes one at a time: those of a model, of a function or of a subgraph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from popart.definitions.op import ONNX_DOMAIN, AnyOp
from popart.definitions.signature import Expander
from popart.errors import PopartError, blame, not_found
from popart.ir.graph import Graph, Item
from popart.ir.nodes import PLACEMENT_ATTRIBUTES, Node, Placement, Value
from popart.onnx_io import functions
from popart.onnx_io.binding import bind, constant_value
from popart.onnx_io.bodies import Body, Frame, calling_op
from popart.onnx_io.protos import (
    WITHIN,
    attribute_value,
    describe,
    domain_of,
    initializer_key,
    is_constant,
    opsets_of,
    reads,
)
from popart.registry import registry
from popart.tensor_type import FLOAT32, NDArray, TensorType, is_float


class _Postponed(BaseException):
    """A node waits for a run-time value. This is no error, so `blame` must let it pass."""


# Stands for the outputs of such a node.
_WAITING = Value("", TensorType((), FLOAT32))


@dataclass(eq=False)
class Import:
    """What all the scopes of one import share."""

    graph: Graph
    functions: Mapping[functions.FunctionKey, onnx.FunctionProto] = field(default_factory=dict)
    answers: Mapping[str, NDArray] | None = None
    """The run-time values found so far. None if there is no run to ask."""
    questions: dict[str, Value] = field(default_factory=dict)
    """The tensors whose values are needed to import the rest of the model."""
    settled: dict[Value, Value] = field(default_factory=dict)
    expanded: int = 0


@dataclass(frozen=True, eq=False)
class Scope(Expander):
    """Where a node is being imported.

    An op that annotates a keyword with this type is not traced. It is called with the node's
    inputs as graph values (a sequence is a tuple, an empty optional None), builds what it stands
    for through these methods, and returns its outputs in the same form.
    """

    shared: Import
    frame: Frame
    items: ChainMap[str, Item]
    opsets: Mapping[str, int]
    differentiated: bool = True
    """False if it is certain that no gradient will be taken."""
    nodes: Sequence[onnx.NodeProto] = ()
    prefix: str = ""
    depth: int = 0
    node: onnx.NodeProto = field(default_factory=onnx.NodeProto)
    placement: Placement = Placement()

    def known(self, *values: Value) -> list[NDArray]:
        """The elements of `values`. The program is specialised on those that are not constant."""
        found = [self._answer(value) for value in values]
        if any(each is None for each in found):
            raise _Postponed
        return [each for each in found if each is not None]

    def _answer(self, value: Value) -> NDArray | None:
        if value.constant is not None or value is _WAITING:
            return value.constant
        shared, origin = self.shared, self.frame.origin(value)
        if origin is None or shared.answers is None:
            raise PopartError(f"needs {value} at compile time, but it is known only at run time")
        if origin.name not in shared.answers:
            shared.questions[origin.name] = origin
            return None
        # Later shape arithmetic folds. A float stays as it is, for the sake of its gradient.
        if not is_float(origin.dtype) and origin not in shared.settled:
            shared.settled[origin] = shared.graph.add_constant(shared.answers[origin.name])
        return shared.answers[origin.name]

    def constant(self, data: NDArray) -> Value:
        return self.frame.graph.add_constant(data)

    def apply(
        self,
        label: str,
        function: Callable[..., Any],
        inputs: Sequence[Value],
        count: int = 1,
        bodies: Sequence[Body] = (),
    ) -> list[Value]:
        """Add a node for the `count` results of `function(*bodies, *inputs)`, of traced arrays.

        No two calls for one node share a `label`. A body is a function of its own arguments, and
        of `iteration=`, which makes random ops draw other numbers.
        """
        if _WAITING in inputs:
            raise _Postponed
        op, operands = calling_op(self.node.op_type, function, inputs, bodies)
        outputs = [f"{self._within(label)}{index}" for index in range(count)]
        return self._add(op, operands, {}, outputs).outputs

    def effect(self, op: AnyOp, inputs: Sequence[Value], **attrs: Any) -> None:
        """Add a node that has no outputs, and so is never removed."""
        self._add(op, inputs, attrs, [])

    def inline(self, label: str, graph: onnx.GraphProto, arguments: Sequence[Item]) -> list[Item]:
        """Add a subgraph's nodes to the graph, and return its outputs.

        Until a probe has run, an output may be a placeholder, which is good only for passing on.
        So a loop goes on, and one probe serves all of its iterations.
        """
        return self._inner(self._within(label), self.items.new_child())._run(graph, arguments)

    def trace(
        self,
        graph: onnx.GraphProto,
        arguments: Sequence[TensorType | NDArray],
        *,
        label: str | None,
        differentiated: bool = False,
    ) -> Body:
        """A subgraph as a function. An argument is a type, or else a constant value.

        Raises `PopartError` if it is not one function of tensors with fixed shapes. Without a
        `label` its tensors keep their names here, and so random ops draw the same numbers.
        """
        frame = Frame(Graph(opsets=dict(self.opsets)), self.frame)
        inputs = [
            frame.graph.add_like(WITHIN, x, None)
            if isinstance(x, TensorType)
            else frame.graph.add_constant(x)
            for x in arguments
        ]
        inner = self._inner(
            self.prefix if label is None else self._within(label),
            self.items.new_child(),
            frame=frame,
            differentiated=differentiated or self.differentiated,
        )
        outputs = inner._run(graph, inputs)
        if _WAITING in outputs:
            raise _Postponed
        tensors = [each for each in outputs if isinstance(each, Value)]
        if len(tensors) != len(outputs):
            raise PopartError(f"the subgraph {graph.name!r} must return only tensors")
        for node in frame.graph.nodes:
            if not node.op.differentiable or any(i < len(node.outputs) for i in node.op.updates):
                raise PopartError(f"{node} updates state or blocks gradients, within a subgraph")
        return Body(frame, [each for each in inputs if each.constant is None], tensors)

    def _within(self, label: str) -> str:
        """A prefix that is the same in every import of the model, and is no other node's."""
        return f"{self.prefix}{next(filter(None, self.node.output), '')}{WITHIN}{label}{WITHIN}"

    def _inner(self, prefix: str, items: ChainMap[str, Item], **changes: Any) -> Scope:
        functions.check_nesting(self.depth + 1)
        return replace(self, items=items, prefix=prefix, depth=self.depth + 1, **changes)

    def _run(self, graph: onnx.GraphProto, arguments: Sequence[Item]) -> list[Item]:
        for tensor in graph.initializer:
            if key := initializer_key(tensor):
                self.items[tensor.name] = self.shared.graph.tensors[key]
            else:
                self.items[tensor.name] = self.constant(numpy_helper.to_array(tensor))
        inputs = [each.name for each in graph.input]
        if len(arguments) > len(inputs) or not self.items.maps[0].keys() >= {
            *inputs[len(arguments) :]
        }:
            raise PopartError(
                f"the subgraph {graph.name!r} needs {len(inputs)} input(s), got {len(arguments)}"
            )
        self.items.update(zip(inputs, arguments, strict=False))
        self.import_nodes(graph.node)
        return [self._output(each.name) for each in graph.output]

    def _output(self, name: str) -> Item:
        return _WAITING if self.items.get(name) is _WAITING else self.item(name)

    def item(self, name: str) -> Item:
        """What a name stands for here."""
        if name and name not in self.items:
            raise not_found("tensor", name, self.items)
        item = self.items[name] if name else None
        if item is _WAITING:
            raise _Postponed
        if isinstance(item, tuple):
            return tuple(map(self.frame.own, item)) if self.frame.outer else item
        return item and self.frame.own(self.shared.settled.get(item, item))

    def import_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        """Nodes that wait for a run-time value are left out, and so is all that reads them."""
        if self.depth:
            self.shared.expanded += len(nodes) + 1
            functions.check_size(self.shared.expanded)
        for node in nodes:
            try:
                replace(self, nodes=nodes, node=node)._import()
            except _Postponed:
                self.items.update(dict.fromkeys(filter(None, node.output), _WAITING))

    def _import(self) -> None:
        proto, graph = self.node, self.frame.graph
        # ONNX's functions turn the initializers of a graph attribute into Constant nodes.
        if (
            is_constant(proto)
            and proto.attribute
            and (key := initializer_key(proto.attribute[0].t))
        ):
            return self._name([self.frame.own(self.shared.graph.tensors[key])])
        with blame(describe(proto)):
            attributes = {each.name: attribute_value(each) for each in proto.attribute}
            annotations = {x: attributes.pop(x) for x in list(attributes) if x.startswith("__")}
            if is_constant(proto):
                name = proto.output[0]
                self.items[name] = graph.add_constant(
                    constant_value(attributes), self.prefix + name
                )
                return
            placed = {
                x: annotations.pop(k) for k, x in PLACEMENT_ATTRIBUTES.items() if k in annotations
            }
            scope = replace(self, placement=replace(self.placement, **placed)) if placed else self
            inputs = list(map(self.item, proto.input))
            opset = self.opsets.get(domain_of(proto), 1)
            if function := self._function(opset, inputs):
                return scope._name(scope._call(function, inputs))
            if proto.op_type == "Identity" and inputs and not isinstance(inputs[0], Value):
                return scope._name(inputs)
            op = registry.op(domain_of(proto), proto.op_type, opset)
            attributes.pop("consumed_inputs", None)  # A memory hint of the first opsets.
            operands, attrs = bind(graph, op, opset, inputs, attributes, self.known)
            if op.signature.scope:
                return scope._name(scope._expand(op, operands, attrs))
        outputs = [name and self.prefix + name for name in proto.output]
        while outputs and not outputs[-1]:
            outputs.pop()
        node = scope._add(op, operands, attrs, outputs)
        node.annotations = annotations
        self.items.update(zip(proto.output, node.outputs, strict=False))

    def _add(
        self, op: AnyOp | str, inputs: Sequence[Value], attrs: dict[str, Any], outputs: list[str]
    ) -> Node:
        graph = self.frame.graph
        node = graph.add_node(
            op, inputs, attrs, outputs=outputs, name=self.node.name, placement=self.placement
        )
        if not graph.fold(node):
            self._connect_updates(node)
        return node

    def _function(self, opset: int, inputs: Sequence[Item]) -> onnx.FunctionProto | None:
        """A model's own function comes first, then a plugin's op, and last ONNX's function."""
        proto = self.node
        if local := self.shared.functions.get(functions.function_key(proto)):
            return local
        if registry.find_op(domain_of(proto), proto.op_type, opset):
            return None
        if functions.has_schema_function(proto, opset):
            return functions.schema_function(proto, opset, list(map(_type_proto, inputs)))
        return None

    def _call(self, function: onnx.FunctionProto, inputs: Sequence[Item]) -> list[Item]:
        function = functions.instantiate(function, self.node)
        items = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = {**self.opsets, **opsets_of(function)}
        inner = self._inner(self._within("call"), ChainMap(items), opsets=opsets)
        inner.import_nodes(function.node)
        pairs = zip(self.node.output, function.output, strict=False)
        return [inner._output(name) if wanted else None for wanted, name in pairs]

    def _expand(self, op: AnyOp, inputs: list[Any], attrs: dict[str, Any]) -> list[Item]:
        assert op.signature.scope is not None
        attrs = op.signature.complete_attributes(attrs) | {op.signature.scope: self}
        results = op.function(*op.signature.complete_inputs(inputs), **attrs)
        return results if isinstance(results, list) else [results]

    def _name(self, results: Sequence[Item]) -> None:
        """Make `results` the node's outputs, under their names in the model."""
        if any(self.node.output[len(results) :]):
            asked = len(self.node.output)
            raise PopartError(f"has {len(results)} output(s), but {asked} are asked for")
        for name, item in zip(self.node.output, results, strict=False):
            if _WAITING in (item if isinstance(item, tuple) else [item]):
                item = _WAITING
            elif name and isinstance(item, Value) and not self.depth:
                identity = registry.op(ONNX_DOMAIN, "Identity", self.opsets.get(ONNX_DOMAIN, 1))
                item = self._add(identity, [item], {}, [name]).outputs[0]
            self.items[name] = item

    def _connect_updates(self, node: Node) -> None:
        """Make results such as running statistics the next version of their variables."""
        graph = self.frame.graph
        for index, parameter in node.op.updates.items():
            position = node.op.signature.array_names.index(parameter)
            target = node.inputs[position]
            if index < len(node.outputs) and target and target.name in graph.variables:
                if earlier := graph.variables[target.name].updated:
                    # A layer that is applied twice goes on from its first update.
                    graph.set_input(node, position, earlier.value)
                elif self.depth and len(target.uses) > 1:
                    raise PopartError(f"{node} updates {target}, which has other uses too")
                graph.update(target.name, node.outputs[index])

    def subgraph(self, inputs: Iterable[str], output: str) -> onnx.GraphProto:
        """The nodes of this scope that compute `output`, going back no further than `inputs`."""
        given, wanted, chosen = list(inputs), {output}, []
        for node in reversed(self.nodes):
            if any(name in wanted and name not in given for name in node.output):
                chosen.append(copy := onnx.NodeProto())
                copy.CopyFrom(node)
                copy.output[:] = [WITHIN + x if x in given else x for x in node.output]
                wanted.update(reads(node))
        declare = helper.make_empty_tensor_value_info
        return helper.make_graph(chosen[::-1], output, [*map(declare, given)], [declare(output)])


def _type_proto(item: Item) -> onnx.TypeProto:
    if item is None:
        return onnx.TypeProto()
    if isinstance(item, Value):
        return helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(item.dtype), item.shape
        )
    element = helper.np_dtype_to_tensor_dtype(item[0].dtype if item else FLOAT32)
    return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
