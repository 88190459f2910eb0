"""Nodes that stand for other nodes: a model's own functions, and those of ONNX's schemas."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cache

import onnx

from popart.errors import PopartError
from popart.onnx_io.protos import Nodes, domain_of, graphs_in, schema_of, subgraphs

NESTING_LIMIT = 32
"""How deep functions and subgraphs may lie in one another."""
EXPANSION_LIMIT = 200_000
"""How many nodes functions, subgraphs and unrolled loops may add to a graph."""

FunctionKey = tuple[str, str, str]


def function_key(node: onnx.NodeProto) -> FunctionKey:
    return domain_of(node), node.op_type, node.overload


def has_schema_function(node: onnx.NodeProto, opset: int) -> bool:
    schema = schema_of(domain_of(node), node.op_type, opset)
    return schema is not None and bool(_versions(schema))


def _versions(schema: onnx.defs.OpSchema) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]


def schema_function(
    node: onnx.NodeProto, opset: int, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto:
    """ONNX's own definition of a node whose inputs have these types."""
    schema = schema_of(domain_of(node), node.op_type, opset)
    assert schema is not None
    version = max((x for x in _versions(schema) if x <= opset), default=min(_versions(schema)))
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise PopartError("ONNX's definition of this op rejects its attributes or input types")
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(each for each in defaults if each.name)
    return function


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.FunctionProto:
    """A copy of `function` in which the call's attributes, or defaults, replace references."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise PopartError(
            f"its function has {len(function.input)} input(s) and {len(function.output)} "
            f"output(s), got {len(call.input)} and {len(call.output)}"
        )
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    function = copy.deepcopy(function)
    for node in [node for graph in graphs_in(function) for node in graph.node]:
        for index in reversed(range(len(node.attribute))):
            attribute = node.attribute[index]
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                del node.attribute[index]
    return function


def check_expansion(graph: Nodes, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
    """Refuse functions that recur or multiply beyond the limits, without expanding them."""

    @cache
    def measure_function(key: FunctionKey, level: int) -> int:
        return measure(functions[key], level)

    def measure(nodes: Nodes, level: int) -> int:
        check_nesting(level)
        total = len(nodes.node) if level else 0
        for node in nodes.node:
            total += sum(measure(each, level + 1) for each in subgraphs(node))
            if functions and function_key(node) in functions:
                total += measure_function(function_key(node), level + 1)
        return total

    check_size(measure(graph, 0))


def check_nesting(level: int) -> None:
    if level > NESTING_LIMIT:
        raise PopartError(
            f"functions and subgraphs may lie {NESTING_LIMIT} deep, but these lie deeper; "
            "does a function call itself?"
        )


def check_size(nodes: int) -> None:
    if nodes > EXPANSION_LIMIT:
        raise PopartError(
            f"functions and unrolled loops may expand to {EXPANSION_LIMIT} nodes, got {nodes}"
        )
