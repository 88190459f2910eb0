"""A loaded ONNX model: checked, in order, and with its initializers as arrays."""

from __future__ import annotations

import copy
import heapq
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from popart import names
from popart.definitions.op import AnyOp
from popart.errors import PopartError, blame, quoted
from popart.ir.nodes import describe_node
from popart.onnx_io.external_data import load_external_data
from popart.onnx_io.protos import attribute_tensors, domain_of
from popart.registry import registry
from popart.tensor_type import DType, NDArray

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | OnnxModel"


class DeclaredType(NamedTuple):
    """An input's type in the file. A size is a number, a symbol, or None if it is unknown."""

    shape: tuple[int | str | None, ...] | None
    dtype: DType

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> DeclaredType:
        tensor = info.type.tensor_type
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


@dataclass(frozen=True, eq=False)
class OnnxModel:
    proto: onnx.ModelProto
    """The file, less the data of its initializers."""
    initializers: dict[str, NDArray]

    @classmethod
    def load(cls, source: ModelSource) -> OnnxModel:
        """Read a path, a serialised model or a `ModelProto`, which is left as it is."""
        if isinstance(source, OnnxModel):
            return source
        path = Path(source) if isinstance(source, str | os.PathLike) else None
        with blame(repr(str(path)) if path else "the model"):
            proto = _parse(source, path)
            initializers = {}
            for tensor in attribute_tensors(proto.graph):
                load_external_data(tensor, path)
            for tensor in proto.graph.initializer:
                with blame(f"initializer {tensor.name!r}"):
                    load_external_data(tensor, path)
                    initializers[tensor.name] = numpy_helper.to_array(tensor)
                for descriptor, _ in tensor.ListFields():
                    if descriptor.name.endswith("_data") or descriptor.name == "data_location":
                        tensor.ClearField(descriptor.name)
            _sort_nodes(proto.graph)
            # A message keeps the memory of cleared fields until it is dropped.
            return cls(copy.deepcopy(proto), initializers)

    @cached_property
    def opsets(self) -> dict[str, int]:
        return {domain_of(entry): entry.version for entry in self.proto.opset_import}

    @cached_property
    def inputs(self) -> dict[str, DeclaredType]:
        """The inputs that have to be fed: those that are not also initializers."""
        declared = self.proto.graph.input
        return {x.name: DeclaredType.of(x) for x in declared if x.name not in self.initializers}

    @cached_property
    def outputs(self) -> list[str]:
        return [info.name for info in self.proto.graph.output]

    def op_of(self, node: onnx.NodeProto) -> AnyOp | None:
        domain = domain_of(node)
        return registry.find_op(domain, node.op_type, self.opsets.get(domain, 1))

    def check(self) -> None:
        """Refuse a model that uses unknown ops, listing them all, or that uses reserved names."""
        graph = self.proto.graph
        unknown = Counter(
            (domain_of(node), node.op_type)
            for node in graph.node
            if not is_constant(node) and self.op_of(node) is None
        )
        if unknown:
            listed = ", ".join(
                f"{op_type!r} ({domain!r}, opset {self.opsets.get(domain, 1)}, {number} node(s))"
                for (domain, op_type), number in sorted(unknown.items())
            )
            raise PopartError(f"no installed plugin defines these ops of the model: {listed}")
        made = (name for node in graph.node for name in node.output)
        for name in (*self.inputs, *self.initializers, *made):
            if prefix := names.reserved_part(name):
                raise PopartError(f"the tensor name {name!r} holds {prefix!r}, which is reserved")


def is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in ("", "ai.onnx")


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


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Put each node after those that it reads, moving as few as possible."""
    given = {"", *(each.name for each in graph.input), *(each.name for each in graph.initializer)}
    nodes, makers = list(graph.node), dict[str, int]()
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in given or name in makers:
                raise PopartError(f"the tensor {name!r} is defined twice")
            makers[name] = index
    readers, waiting = defaultdict(list), []
    for index, node in enumerate(nodes):
        if missing := [name for name in node.input if name not in given and name not in makers]:
            raise PopartError(f"{describe(node)} reads {quoted(missing)}, which nothing defines")
        sources = {makers[name] for name in node.input if name in makers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready, order = [index for index, number in enumerate(waiting) if not number], []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if stuck := [describe(node) for node, number in zip(nodes, waiting, strict=True) if number]:
        raise PopartError(f"the graph has a cycle among: {', '.join(stuck[:10])}")
    if order != sorted(order):
        ordered = [copy.deepcopy(nodes[index]) for index in order]
        del graph.node[:]
        graph.node.extend(ordered)


def describe(node: onnx.NodeProto) -> str:
    return describe_node(node.op_type, node.name, list(node.output))
