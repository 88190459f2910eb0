"""Small conversions from ONNX's protocol buffers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from popart.definitions.op import ONNX_DOMAIN
from popart.ir.nodes import describe_node
from popart.tensor_type import DType, NDArray

Nodes: TypeAlias = onnx.GraphProto | onnx.FunctionProto

WITHIN = "___/"
"""Joins the parts of the name of a tensor that lies within a node or a sequence."""


def element_name(sequence: str, index: int) -> str:
    return f"{sequence}{WITHIN}{index}"


def describe(node: onnx.NodeProto) -> str:
    return describe_node(node.op_type, node.name, list(node.output))


def is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in ("", "ai.onnx")


def opsets_of(message: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in message.opset_import}


@lru_cache(maxsize=1024)
def schema_of(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, "" if domain == ONNX_DOMAIN else domain)
    except onnx.defs.SchemaError:
        return None


def domain_of(message: onnx.NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return message.domain or ONNX_DOMAIN


def type_name(dtype: DType) -> str:
    """ONNX's name for an element type, such as FLOAT."""
    name: str = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype))
    return name


def snake_case(name: str) -> str:
    """The parameter that an ONNX name binds to: `transA` is `trans_a`, `lambda` is `lambda_`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
    return f"{words}_" if words in ("lambda", "from", "in", "is", "as") else words


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(convert, value))
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        if isinstance(value, onnx.SparseTensorProto):
            return densify(value)
        return value.decode() if isinstance(value, bytes) else value

    return convert(helper.get_attribute_value(attribute))


def densify(sparse: onnx.SparseTensorProto) -> NDArray:
    values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    shape = tuple(sparse.dims)
    data = np.full(shape, "", object) if values.dtype.hasobject else np.zeros(shape, values.dtype)
    places = (tuple(indices.T), shape) if indices.ndim == 2 else ((indices,), (prod(shape),))
    data.reshape(-1)[np.ravel_multi_index(*places)] = values
    return data


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [x for each in node.attribute for x in ([each.g] if each.HasField("g") else each.graphs)]


def graphs_in(*roots: Nodes) -> Iterator[Nodes]:
    """`roots` and their subgraphs at any depth, each before those within it."""
    pending = list(reversed(roots))
    while pending:
        yield (graph := pending.pop())
        pending += reversed([each for node in graph.node for each in subgraphs(node)])


def all_graphs(model: onnx.ModelProto) -> Iterator[Nodes]:
    return graphs_in(model.graph, *model.functions)


def all_initializers(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The initializers whose data a loaded model holds apart, each with its name there."""
    yield from ((tensor.name, tensor) for tensor in model.graph.initializer)
    for graph in list(all_graphs(model))[1:]:
        tensors = graph.initializer if isinstance(graph, onnx.GraphProto) else ()
        yield from ((key, tensor) for tensor in tensors if (key := initializer_key(tensor)))


def initializer_key(tensor: onnx.TensorProto) -> str | None:
    """Two subgraphs may use one name, so each of their initializers says where its data went."""
    return next((each.value for each in tensor.external_data if each.key == WITHIN), None)


def given_names(graph: Nodes) -> list[str]:
    if isinstance(graph, onnx.FunctionProto):
        return list(graph.input)
    return [each.name for each in graph.input] + [each.name for each in graph.initializer]


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs take from outside themselves."""
    found = list(node.input)
    for graph in subgraphs(node):
        local = {*given_names(graph), *(name for each in graph.node for name in each.output)}
        read = [name for each in graph.node for name in reads(each)]
        found += [x for x in (*read, *(each.name for each in graph.output)) if x not in local]
    return found
