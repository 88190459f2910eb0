"""The types of a model's tensors while it is being built, one node at a time."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import helper, numpy_helper

from popart.definitions.op import ONNX_DOMAIN
from popart.errors import PopartError
from popart.ir.graph import Graph
from popart.onnx_io.importer import import_node
from popart.onnx_io.model import DeclaredType, describe, is_constant
from popart.onnx_io.protos import domain_of, reads, subgraphs
from popart.primitives import SMALL_CONSTANT
from popart.registry import registry
from popart.tensor_type import NDArray, TensorType, is_float


def type_proto(type: TensorType) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type.dtype), type.shape)


class Shapes:
    """Traces each node as a session would. Where that cannot be done, ONNX's own rules serve."""

    def __init__(self, opsets: dict[str, int], outer: Shapes | None = None) -> None:
        # Names are unique among a model's graphs, so they can share these.
        self._graph: Graph = outer._graph if outer else Graph(opsets=opsets)
        self.types: dict[str, onnx.TypeProto] = outer.types if outer else {}
        """The tensors that something is known about."""

    def declared(self, name: str) -> DeclaredType | None:
        if name not in self.types or not self.types[name].tensor_type.elem_type:
            return None
        return DeclaredType.of(helper.make_value_info(name, self.types[name]))

    def add_tensor(self, name: str, type: onnx.TypeProto) -> None:
        if type.WhichOneof("value"):
            self.types[name] = type
        if (declared := self.declared(name)) and declared.shape is not None:
            sizes = tuple(size for size in declared.shape if isinstance(size, int))
            if sizes == declared.shape:
                self._graph.add_input(name, TensorType(sizes, declared.dtype))

    def add_initializer(self, name: str, data: NDArray) -> None:
        self.types[name] = type_proto(TensorType.of(data))
        # A shape may depend on a small or an integer one. Computing with the rest would be waste.
        if data.size <= SMALL_CONSTANT or not is_float(data.dtype):
            self._graph.add_constant(data, name)
        else:
            self._graph.add_input(name, TensorType.of(data))

    def add_node(self, node: onnx.NodeProto, *, strict: bool) -> None:
        """With `strict`, a node that is certainly wrong is an error. It then leaves no trace."""
        outputs, domain = list(filter(None, node.output)), domain_of(node)
        opset = self._graph.opsets.get(domain, 1)
        self._forget(outputs)
        failure = None
        defined = is_constant(node) or registry.find_op(domain, node.op_type, opset)
        if defined and all(name in self._graph.tensors for name in filter(None, reads(node))):
            try:
                import_node(self._graph, node)
            except PopartError as error:
                self._forget(outputs)
                failure = error
            else:
                self.types |= {x: type_proto(self._graph.tensors[x].type) for x in outputs}
                return
        # A node that we cannot run may yet be valid ONNX, built for another tool.
        if domain == ONNX_DOMAIN and onnx.defs.has(node.op_type, opset):
            try:
                inferred = self._infer(node, opset)
            except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
                failure = failure or PopartError(f"{describe(node)}: {error}")
            else:
                failure = None
                for name in inferred.keys() & outputs:
                    self.add_tensor(name, inferred[name])
        # What a subgraph needs to know may come only with a session.
        if failure and strict and not subgraphs(node):
            raise failure

    def _forget(self, names: list[str]) -> None:
        for name in names:
            self.types.pop(name, None)
            self._graph.tensors.pop(name, None)

    def _infer(self, node: onnx.NodeProto, opset: int) -> Mapping[str, onnx.TypeProto]:
        inputs = list(filter(None, node.input))
        if not all(name in self.types for name in inputs):
            return {}
        values = filter(None, map(self._graph.tensors.get, inputs))
        data = {
            value.name: numpy_helper.from_array(value.constant)
            for value in values
            if value.constant is not None and value.constant.size <= SMALL_CONSTANT
        }
        return onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            node,
            {name: self.types[name] for name in inputs},
            data,
            opset_imports=[helper.make_opsetid("", opset)],
        )
