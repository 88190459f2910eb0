"""Edits to a model for the sake of training it, and for leaving training mode."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable

import onnx
from onnx import helper, numpy_helper

from popart.errors import PopartError
from popart.onnx_io.model import OnnxModel
from popart.onnx_io.protos import Nodes, all_graphs, describe, given_names, reads
from popart.tensor_type import NDArray


class _Names:
    def __init__(self, model: OnnxModel) -> None:
        self._taken = set(model.initializers)
        for graph in all_graphs(model.proto):
            self._taken.update(given_names(graph), *(node.output for node in graph.node))

    def fresh(self, name: str) -> str:
        unique, number = name, len(self._taken)
        while unique in self._taken:
            unique, number = f"{name}/{number}", number + 1
        self._taken.add(unique)
        return unique


def with_separate_statistics(model: OnnxModel) -> OnnxModel:
    """Give each statistic that an op updates an initializer of its own.

    Exporters merge initializers that happen to be equal, such as a fresh layer's variance and
    scale, directly or through Identity nodes. Updating one must not overwrite the other.
    """
    graph = model.proto.graph
    updated = [
        (number, op.signature.array_names.index(name))
        for number, node in enumerate(graph.node)
        if (op := model.op_of(node))
        for index, name in op.updates.items()
        if index < len(node.output) and name in op.settings
    ]
    uses = Counter(name for node in graph.node for name in reads(node))
    uses.subtract(graph.node[number].input[index] for number, index in updated)
    aliases = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    copies = {}
    for number, index in updated:
        name = source = graph.node[number].input[index]
        while source in aliases:
            source = aliases[source]
        if source in model.initializers and (uses[name] or source != name):
            copies[number, index] = source
    if not copies:
        return model
    proto, initializers, names = copy.deepcopy(model.proto), dict(model.initializers), _Names(model)
    stubs = {tensor.name: tensor for tensor in graph.initializer}
    for (number, index), source in copies.items():
        proto.graph.node[number].input[index] = name = names.fresh(source)
        initializers[name] = initializers[source]
        proto.graph.initializer.add(
            name=name, dims=stubs[source].dims, data_type=stubs[source].data_type
        )
        if proto.ir_version < 4:  # Until then, every initializer was an input too.
            proto.graph.input.append(_declare(proto.graph.initializer[-1]))
    return OnnxModel(proto, initializers)


def _declare(tensor: onnx.TensorProto) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)


def in_inference_mode(model: OnnxModel) -> OnnxModel:
    """The same model with every op, such as dropout or batch normalisation, out of training."""
    proto, names = copy.deepcopy(model.proto), _Names(model)
    # Innermost first, because a graph's nodes are replaced by copies.
    for graph in reversed(list(all_graphs(proto))):
        _leave_training(model, graph, names)
    return OnnxModel(proto, model.initializers)


def _leave_training(model: OnnxModel, graph: Nodes, names: _Names) -> None:
    nodes: list[onnx.NodeProto] = []

    def constant(data: NDArray) -> str:
        name = names.fresh("inference_mode")
        nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(data)))
        return name

    read = {each if isinstance(each, str) else each.name for each in graph.output}
    read.update(*map(reads, graph.node))
    dropped: set[str] = set()
    for node in copy.deepcopy(graph).node:
        op = model.op_of(node)
        if op and op.inference_function:
            outputs = list(node.output)
            op.inference_function(node, constant)
            for index, name in enumerate(outputs):
                if not name or name in node.output:
                    continue
                if name not in read:
                    dropped.add(name)
                elif index in op.updates:  # Outside training, its next value is its present one.
                    source = node.input[op.signature.array_names.index(op.updates[index])]
                    nodes.append(helper.make_node("Identity", [source], [name]))
                else:
                    raise PopartError(
                        f"{describe(node)} cannot leave training mode: "
                        f"the model reads {name!r}, which only training computes"
                    )
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    _remove_value_info(graph, dropped)


def _remove_value_info(graph: Nodes, names: Iterable[str]) -> None:
    gone = set(names)
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name in gone:
            del graph.value_info[index]
