"""From an ONNX model to the graph IR, for one set of input types."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping
from itertools import count, takewhile

import onnx

from popart.ir.graph import Graph, Item
from popart.ir.nodes import Value
from popart.onnx_io.binding import formals_of
from popart.onnx_io.bodies import Frame
from popart.onnx_io.model import OnnxModel
from popart.onnx_io.protos import element_name
from popart.onnx_io.scope import Import, Scope
from popart.tensor_type import NDArray, TensorType, is_float


def import_model(
    model: OnnxModel,
    input_types: Mapping[str, TensorType],
    weights: Collection[str],
    answers: Mapping[str, NDArray],
    *,
    differentiated: bool = True,
) -> tuple[Graph, dict[str, Value]]:
    """The initializers in `weights` become variables, and the others constants.

    Also returns the tensors whose values are needed at compile time and are not in `answers`.
    If there are any, the graph lacks the nodes that depend on them.
    """
    name = model.proto.graph.name
    graph = Graph(name if name and "BuilderGraph_" not in name else "maingraph", dict(model.opsets))
    assigned = _assigned(model)
    for name, data in model.initializers.items():
        if name in input_types:
            continue
        if name in weights or name in assigned:
            graph.variable(name, data, is_weight=True)
        else:
            graph.add_constant(data, name)
    for name, type_ in input_types.items():
        if name not in model.sequence_inputs:
            graph.add_input(name, type_)
    items: dict[str, Item] = {name: None for name in model.inputs if name not in input_types}
    for name in model.sequence_inputs & input_types.keys():
        elements = (element_name(name, index) for index in count())
        items[name] = tuple(map(graph.tensor, takewhile(input_types.__contains__, elements)))
    shared = Import(graph, model.functions, answers)
    _scope(shared, items, differentiated).import_nodes(model.proto.graph.node)
    graph.containers = {
        name: item for name, item in items.items() if item is None or isinstance(item, tuple)
    }
    return graph, shared.questions


def _assigned(model: OnnxModel) -> set[str]:
    """The tensors that ops write to, other than statistics. These can never be constants."""
    return {
        name
        for node in model.nodes()
        if (op := model.op_of(node)) and op.updates
        for parameter, name in zip(op.signature.array_names, node.input, strict=False)
        if parameter in op.updates.values() and parameter not in op.settings
    }


def _scope(shared: Import, items: dict[str, Item], differentiated: bool = True) -> Scope:
    graph = shared.graph
    visible: ChainMap[str, Item] = ChainMap(items, graph.tensors)  # type: ignore[arg-type]
    return Scope(shared, Frame(graph), visible, graph.opsets, differentiated)


def import_node(graph: Graph, proto: onnx.NodeProto) -> None:
    """Add one ONNX node of tensors, whose inputs are in the graph already."""
    _scope(Import(graph), {}).import_nodes([proto])
    for name in filter(None, proto.output):
        graph.tensor(name)


def possible_weights(model: OnnxModel) -> list[str]:
    """The float initializers, less those whose values decide a shape or another static argument."""
    static: set[str] = set()
    for node in reversed(model.nodes()):
        if op := model.op_of(node):
            formals = formals_of(op.domain, op.op_type, model.opsets.get(op.domain, 1))
            pairs = zip(formals, node.input, strict=False)
            static.update(name for formal, name in pairs if formal.name in op.signature.statics)
            if node.op_type == "Identity" and node.output[0] in static:
                static.update(node.input)
    floats = (name for name, data in model.initializers.items() if is_float(data.dtype))
    return [name for name in floats if name not in static]
