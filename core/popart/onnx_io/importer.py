"""From an ONNX model to the graph IR, for one set of input types."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import onnx

from popart.definitions.op import ONNX_DOMAIN, AnyOp
from popart.errors import PopartError, blame
from popart.ir.graph import Graph
from popart.ir.nodes import PLACEMENT_ATTRIBUTES, Node, Placement, Value
from popart.onnx_io.model import OnnxModel, describe, is_constant
from popart.onnx_io.protos import attribute_value, domain_of, snake_case
from popart.registry import registry
from popart.tensor_type import FLOAT32, INT64, TensorType, is_float


def import_model(
    model: OnnxModel, input_types: Mapping[str, TensorType], weights: Collection[str]
) -> Graph:
    """The initializers in `weights` become variables, and the others constants."""
    name = model.proto.graph.name
    graph = Graph(name if name and "BuilderGraph_" not in name else "maingraph", dict(model.opsets))
    for name, data in model.initializers.items():
        if name in weights:
            graph.variable(name, data, is_weight=True)
        else:
            graph.add_constant(data, name)
    for name, type_ in input_types.items():
        graph.add_input(name, type_)
    for proto in model.proto.graph.node:
        import_node(graph, proto)
    return graph


def possible_weights(model: OnnxModel) -> list[str]:
    """The float initializers, less those whose values decide a shape or another static argument."""
    static: set[str] = set()
    for node in reversed(model.proto.graph.node):
        if op := model.op_of(node):
            formals = _formals(op.domain, op.op_type, model.opsets.get(op.domain, 1))
            pairs = zip(formals, node.input, strict=False)
            static.update(name for formal, name in pairs if formal.name in op.signature.statics)
            if node.op_type == "Identity" and node.output[0] in static:
                static.update(node.input)
    floats = (name for name, data in model.initializers.items() if is_float(data.dtype))
    return [name for name in floats if name not in static]


@dataclass(frozen=True)
class _Formal:
    name: str
    type_parameter: str | None
    repeats: bool


@lru_cache(maxsize=1024)
def _formals(domain: str, op_type: str, opset: int) -> tuple[_Formal, ...]:
    """The inputs in ONNX's schema of an op. An op that has none takes its inputs by position."""
    try:
        schema = onnx.defs.get_schema(op_type, opset, "" if domain == ONNX_DOMAIN else domain)
    except onnx.defs.SchemaError:
        return ()
    return tuple(
        _Formal(
            snake_case(each.name),
            each.type_str if each.is_homogeneous and "(" not in each.type_str else None,
            each.option == onnx.defs.OpSchema.FormalParameterOption.Variadic,
        )
        for each in schema.inputs
    )


def import_node(graph: Graph, proto: onnx.NodeProto) -> None:
    """Add one ONNX node, whose inputs are in the graph already. Constant results are folded."""
    with blame(describe(proto)):
        attributes = {each.name: attribute_value(each) for each in proto.attribute}
        annotations = {key: attributes.pop(key) for key in list(attributes) if key.startswith("__")}
        if is_constant(proto):
            graph.add_constant(_constant(attributes), proto.output[0])
            return
        domain = domain_of(proto)
        opset = graph.opsets.get(domain, 1)
        op = registry.op(domain, proto.op_type, opset)
        attributes.pop("consumed_inputs", None)  # A memory hint of the first opsets.
        inputs, attrs = _bind(graph, op, _formals(domain, op.op_type, opset), proto, attributes)
    placed = {field: annotations.pop(key, None) for key, field in PLACEMENT_ATTRIBUTES.items()}
    outputs = list(proto.output)
    while outputs and not outputs[-1]:
        outputs.pop()
    node = graph.add_node(
        op, inputs, attrs, outputs=outputs, name=proto.name, placement=Placement(**placed)
    )
    node.annotations = annotations
    if not graph.fold(node):
        _connect_updates(graph, node)


def _constant(attributes: Mapping[str, Any]) -> Any:
    for name, value in attributes.items():
        if name.startswith(("value_float", "value_int")):
            return np.array(value, FLOAT32 if "float" in name else INT64)
        if name == "value":
            return value
    raise PopartError(f"needs a dense numeric value, got the attributes {list(attributes)}")


def _bind(
    graph: Graph,
    op: AnyOp,
    formals: tuple[_Formal, ...],
    proto: onnx.NodeProto,
    attributes: Mapping[str, Any],
) -> tuple[list[Value | None], dict[str, Any]]:
    """Match inputs and attributes with the op's parameters, whichever of the two each one is."""
    attrs = {snake_case(name): value for name, value in attributes.items()}
    positional: list[Value | None] = []
    typed: dict[str, Value] = {}
    if formals and formals[-1].repeats:
        formals += formals[-1:] * len(proto.input)
    for index, name in enumerate(proto.input):
        value = graph.tensor(name) if name else None
        formal = formals[index] if index < len(formals) else _Formal("", None, False)
        if value and formal.type_parameter:
            first = typed.setdefault(formal.type_parameter, value)
            if first.dtype != value.dtype:
                raise PopartError(f"needs inputs of one element type, got {first} and {value}")
        if formal.name not in op.signature.statics:
            positional.append(value)
        elif value and value.constant is None:
            raise PopartError(
                f"needs {formal.name!r} at compile time, but {value} is known only at run time"
            )
        elif value:
            attrs[formal.name] = value.constant
    for index, name in enumerate(op.signature.array_names):
        if name in attrs:
            data = np.asarray(attrs.pop(name))
            if data.dtype == np.float64 and positional and positional[0]:
                data = data.astype(positional[0].dtype)
            positional += [None] * (index - len(positional))
            positional.insert(index, graph.add_constant(data))
    return positional, attrs


def _connect_updates(graph: Graph, node: Node) -> None:
    """Make results such as running statistics the next version of the variables they came from."""
    for index, parameter in node.op.updates.items():
        target = node.inputs[node.op.signature.array_names.index(parameter)]
        if index < len(node.outputs) and target and target.name in graph.variables:
            if earlier := graph.variables[target.name].updated:
                # A layer that is applied twice goes on from its first update.
                graph.set_input(node, node.op.signature.array_names.index(parameter), earlier.value)
            graph.update(target.name, node.outputs[index])
