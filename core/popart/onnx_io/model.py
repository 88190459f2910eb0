"""A loaded ONNX model: checked, in order, and with its initializers as arrays."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from popart import names
from popart.definitions.op import AnyOp
from popart.errors import PopartError, blame
from popart.onnx_io.external_data import load_external_data
from popart.onnx_io.functions import FunctionKey, check_expansion, function_key, has_schema_function
from popart.onnx_io.ordering import sort_nodes
from popart.onnx_io.protos import (
    WITHIN,
    all_graphs,
    densify,
    domain_of,
    given_names,
    graphs_in,
    initializer_key,
    opsets_of,
    reads,
    subgraphs,
)
from popart.onnx_io.protos import describe as describe
from popart.onnx_io.protos import is_constant as is_constant
from popart.registry import registry
from popart.tensor_type import DType, NDArray

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | OnnxModel"


class DeclaredType(NamedTuple):
    """An input's type in the file. A size is a number, a symbol, or None if it is unknown.

    For a sequence or an optional, this is the type of what it holds.
    """

    shape: tuple[int | str | None, ...] | None
    dtype: DType

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> DeclaredType:
        tensor = _unwrapped(info.type)[-1].tensor_type
        if not tensor.elem_type:
            raise PopartError(f"{info.name!r} must be a tensor with an element type")
        sizes = tuple(
            each.dim_value
            if each.HasField("dim_value") and each.dim_value >= 0
            else each.dim_param or None
            for each in tensor.shape.dim
        )
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return cls(sizes if tensor.HasField("shape") else None, dtype)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.dtype}[{', '.join(map(str, sizes))}]"


class OpUse(NamedTuple):
    domain: str
    op_type: str
    opset: int
    supported: bool


@dataclass(frozen=True, eq=False)
class OnnxModel:
    proto: onnx.ModelProto
    """The file, less the data of its initializers."""
    initializers: dict[str, NDArray]
    """Those of subgraphs too. One whose name is taken gains a number."""

    @classmethod
    def load(cls, source: ModelSource) -> OnnxModel:
        """Read a path, a serialised model or a `ModelProto`, which is left as it is."""
        if isinstance(source, OnnxModel):
            return source
        path = Path(source) if isinstance(source, str | os.PathLike) else None
        with blame(repr(str(path)) if path else "the model"):
            proto = _parse(source, path)
            initializers = _take_initializers(proto, path)
            sort_nodes(proto.graph)
            for function in proto.functions:
                sort_nodes(function)
            # A message keeps the memory of cleared fields until it is dropped.
            return cls(copy.deepcopy(proto), initializers)

    @cached_property
    def opsets(self) -> dict[str, int]:
        return opsets_of(self.proto)

    @cached_property
    def functions(self) -> dict[FunctionKey, onnx.FunctionProto]:
        return {(domain_of(x), x.name, x.overload): x for x in self.proto.functions}

    @cached_property
    def inputs(self) -> dict[str, DeclaredType]:
        """The inputs that have to be fed: those that are not also initializers."""
        declared = self.proto.graph.input
        return {x.name: DeclaredType.of(x) for x in declared if x.name not in self.initializers}

    @cached_property
    def inputs_with_defaults(self) -> dict[str, DeclaredType]:
        """The initializers that are listed as inputs, and so may be fed."""
        declared = self.proto.graph.input
        return {x.name: DeclaredType.of(x) for x in declared if x.name in self.initializers}

    @cached_property
    def sequence_inputs(self) -> set[str]:
        return self._inputs_of_kind("sequence_type")

    @cached_property
    def optional_inputs(self) -> set[str]:
        return self._inputs_of_kind("optional_type")

    def _inputs_of_kind(self, kind: str) -> set[str]:
        types = {x.name: _unwrapped(x.type) for x in self.proto.graph.input}
        return {name for name in types if any(x.WhichOneof("value") == kind for x in types[name])}

    @cached_property
    def outputs(self) -> list[str]:
        return [info.name for info in self.proto.graph.output]

    def op_of(self, node: onnx.NodeProto) -> AnyOp | None:
        domain = domain_of(node)
        if function_key(node) in self.functions:
            return None
        return registry.find_op(domain, node.op_type, self.opsets.get(domain, 1))

    def nodes(self) -> list[onnx.NodeProto]:
        """The nodes of the graph, and then those of its subgraphs."""
        return [node for graph in graphs_in(self.proto.graph) for node in graph.node]

    def behind_subgraphs(self, ignored: Collection[str]) -> set[str]:
        """The tensors that subgraphs may depend on, whichever of them a run enters.

        Statistics and settings are left out, and so are nodes whose outputs are all `ignored`.
        """
        found: set[str] = set()
        for node in reversed(self.proto.graph.node):
            inner = subgraphs(node)
            if any(name in found or (inner and name not in ignored) for name in node.output):
                found.update(reads(node))
                graphs = (x for x in graphs_in(*inner) if isinstance(x, onnx.GraphProto))
                found.update(initializer_key(t) or t.name for x in graphs for t in x.initializer)
        for node in self.nodes() if found else ():
            if op := self.op_of(node):
                pairs = zip(op.signature.array_names, node.input, strict=False)
                found -= {name for parameter, name in pairs if parameter in op.settings}
        return found

    def op_counts(self) -> Counter[OpUse]:
        """The nodes of the graph, its subgraphs and the functions that they call, by op."""
        counts: Counter[OpUse] = Counter()
        uncalled = dict(self.functions)
        pending: list[tuple[onnx.GraphProto | onnx.FunctionProto, dict[str, int]]]
        pending = [(self.proto.graph, self.opsets)]
        while pending:
            root, opsets = pending.pop()
            for node in (node for graph in graphs_in(root) for node in graph.node):
                domain, key = domain_of(node), function_key(node)
                opset = opsets.get(domain, 1)
                if function := uncalled.pop(key, None):
                    pending.append((function, opsets | opsets_of(function)))
                supported = (
                    is_constant(node)
                    or key in self.functions
                    or registry.find_op(domain, node.op_type, opset) is not None
                    or has_schema_function(node, opset)
                )
                counts[OpUse(domain, node.op_type, opset, supported)] += 1
        return counts

    def check(self) -> None:
        """Refuse a model that uses unknown ops, listing them all, or that uses reserved names."""
        graph = self.proto.graph
        if unknown := sorted(each for each in self.op_counts().items() if not each[0].supported):
            listed = ", ".join(
                f"{use.op_type!r} ({use.domain!r}, opset {use.opset}, {number} node(s))"
                for use, number in unknown
            )
            raise PopartError(f"no installed plugin defines these ops of the model: {listed}")
        check_expansion(graph, self.functions)
        made = (name for node in graph.node for name in node.output)
        for name in (*self.inputs, *self.initializers, *made):
            if prefix := names.reserved_part(name) or (WITHIN in name and WITHIN):
                raise PopartError(f"the tensor name {name!r} holds {prefix!r}, which is reserved")


def _unwrapped(type: onnx.TypeProto) -> list[onnx.TypeProto]:
    """A type, and in turn what it holds. ONNX's ops take no deeper nesting than this."""
    layers = [type]
    if type.HasField("optional_type"):
        layers.append(type.optional_type.elem_type)
    if layers[-1].HasField("sequence_type"):
        layers.append(layers[-1].sequence_type.elem_type)
    return layers


def _take_initializers(proto: onnx.ModelProto, path: Path | None) -> dict[str, NDArray]:
    """Read all external data, and move the initializers' data out of `proto`."""
    initializers: dict[str, NDArray] = {}
    taken = {*given_names(proto.graph), *(x for node in proto.graph.node for x in node.output)}
    for number, graph in enumerate(all_graphs(proto)):
        for attribute in (each for node in graph.node for each in node.attribute):
            sparse = attribute.sparse_tensor
            for tensor in (attribute.t, *attribute.tensors, sparse.values, sparse.indices):
                load_external_data(tensor, path)
        if isinstance(graph, onnx.FunctionProto):
            continue
        for sparse in graph.sparse_initializer:
            with blame(f"initializer {sparse.values.name!r}"):
                load_external_data(sparse.values, path)
                load_external_data(sparse.indices, path)
                graph.initializer.append(
                    numpy_helper.from_array(densify(sparse), sparse.values.name)
                )
        graph.ClearField("sparse_initializer")
        for tensor in graph.initializer:
            key = tensor.name
            while number and key in taken:
                key = f"{key}/{number}"
            taken.add(key)
            with blame(f"initializer {tensor.name!r}"):
                load_external_data(tensor, path)
                initializers[key] = numpy_helper.to_array(tensor)
            tensor.ClearField("raw_data")  # First, or listing the fields would copy it again.
            for descriptor, _ in tensor.ListFields():
                if descriptor.name.endswith("_data") or descriptor.name == "data_location":
                    tensor.ClearField(descriptor.name)
            if number:
                tensor.external_data.add(key=WITHIN, value=key)
    return initializers


def _parse(source: object, path: Path | None) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        proto = copy.deepcopy(source)
    else:
        try:
            data = path.read_bytes() if path else source
            if not isinstance(data, bytes):
                raise PopartError(f"needs a path, bytes or a ModelProto, got {type(data).__name__}")
            proto = onnx.ModelProto.FromString(data)
        except OSError as error:
            raise PopartError(f"cannot be read: {error.strerror}") from None
        except DecodeError:
            raise PopartError("not an ONNX model, or one that is cut short or damaged") from None
    if not proto.HasField("graph") or not proto.opset_import:
        raise PopartError("not an ONNX model: it has no graph, or no opset")
    return proto
