"""The ONNX model that a `Builder` is making: its names, nodes, scopes and types."""

from __future__ import annotations

import copy
import logging
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from popart.api.shapes import Shapes
from popart.definitions.op import ONNX_DOMAIN
from popart.errors import PopartError, blame, not_found, quoted
from popart.ir.nodes import describe_node
from popart.onnx_io.exporter import Stored
from popart.onnx_io.model import OnnxModel
from popart.onnx_io.protos import given_names, graphs_in, subgraphs
from popart.tensor_type import NDArray

DEFAULT_ONNX_OPSET = 10

_LOG = logging.getLogger("popart.builder")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def make_attribute(name: str, value: Any, kind: int | None = None) -> AttributeProto:
    """`kind` is the `AttributeProto` type that the op needs. Without one, the value decides."""
    with blame(f"attribute {name!r}"):
        if isinstance(value, Enum):
            value = value.value
        if isinstance(inner := getattr(value, "_draft", None), Draft):
            return helper.make_attribute(name, inner.as_subgraph(is_called=name == "callee"))
        if kind == AttributeProto.TENSOR or (kind is None and isinstance(value, np.ndarray)):
            return helper.make_attribute(name, numpy_helper.from_array(np.asarray(value)))
        value = _plain(value)
        convert = float if kind in (AttributeProto.FLOAT, AttributeProto.FLOATS) else _plain
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            value = list(map(convert, value))
            kind = kind or (None if value else AttributeProto.INTS)
        else:
            value = convert(value)
        needed: Any = kind
        return helper.make_attribute(name, value, attr_type=needed)


class Draft:
    """A subgraph has a `parent`. It sees the parent's tensors, and no two of all share a name."""

    def __init__(self, model: OnnxModel | None = None, parent: Draft | None = None) -> None:
        self.parent = parent
        self.root: Draft = parent.root if parent else self
        self.proto = copy.deepcopy(model.proto) if model else onnx.ModelProto()
        self.graph = self.proto.graph
        self.initializers = dict(model.initializers) if model else {}
        self.opsets: dict[str, int] = dict(model.opsets) if model else {}
        self.opsets = parent.opsets if parent else self.opsets
        self.shapes: Shapes = Shapes(self.opsets, parent.shapes if parent else None)
        self.stored: dict[str, Stored] = {}
        self.name_scopes: list[str] = []
        self.scoped_attributes: dict[str, Any] = {}
        """What each node gets while the `with` blocks that set them last."""
        self._producers: dict[str, int | None] = {}
        self._visible: ChainMap[str, int | None] = ChainMap(
            self._producers, *(parent._visible.maps if parent else ())
        )
        self._clashes: Counter[str] = Counter()
        self._family: list[Draft] = parent._family if parent else []
        self._inner_names: set[str] = parent._inner_names if parent else set()
        if model:
            self._index()
        else:
            self.proto.producer_name = "open-popart"
            self.graph.name = f"BuilderGraph_{len(self._family)}"
        self._family.append(self)

    def _index(self) -> None:
        for name, data in self.initializers.items():
            self._producers[name] = None
            self.shapes.add_initializer(name, data)
        for info in self.graph.input:
            if info.name not in self._producers:
                self._producers[info.name] = None
                self.shapes.add_tensor(info.name, info.type)
        stated = {info.name: info.type for info in (*self.graph.value_info, *self.graph.output)}
        for index, node in enumerate(self.graph.node):
            self._producers.update(dict.fromkeys(filter(None, node.output), index))
            for inner in graphs_in(*subgraphs(node)):
                self._inner_names.update(given_names(inner), *(x.output for x in inner.node))
            self.shapes.add_node(node, strict=False)
            for name in node.output:
                if name in stated and name not in self.shapes.types:
                    self.shapes.add_tensor(name, copy.deepcopy(stated[name]))

    def scoped(self, name: str) -> str:
        if not isinstance(name, str):
            raise PopartError(f"a name must be a string, got {name!r}")
        return "/".join([*self.name_scopes, name])

    def _fresh(self, name: str) -> str:
        base = self.scoped(name)
        while True:
            unique = f"{base}/{n}" if (n := self._clashes[base]) else base
            if unique not in self._visible and unique not in self._inner_names:
                break
            self._clashes[base] += 1
        if self.parent:
            self._inner_names.add(unique)
        return unique

    def check_tensor(self, name: str) -> None:
        if not isinstance(name, str):
            raise PopartError(f"needs the name of a tensor, got {name!r}")
        if name not in self._visible:
            raise not_found("tensor", name, self._visible)

    def use_opset(self, domain: str, version: int) -> None:
        if self.opsets.setdefault(domain, version) != version:
            raise PopartError(
                f"the model uses opset {self.opsets[domain]} of {domain!r}, "
                f"and cannot also use opset {version}"
            )

    def add_input(self, name: str, type: onnx.TypeProto, data: NDArray | None = None) -> str:
        """With `data` it is an initializer, which PopART lists among the inputs too."""
        if data is not None and self.parent:
            # The outermost graph holds it, so it is one weight however often this one is called.
            return self.root.add_input(self.scoped(name), type, data)
        name = self._fresh(name)
        self._producers[name] = None
        self.graph.input.add(name=name, type=type)
        if data is None:
            self.shapes.add_tensor(name, type)
        else:
            element = type.tensor_type.elem_type
            self.graph.initializer.add(name=name, dims=data.shape, data_type=element)
            self.initializers[name] = data
            self.shapes.add_initializer(name, data)
        return name

    def add_node(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[str],
        attributes: Iterable[AttributeProto] = (),
        *,
        outputs: int = 1,
        name: str = "",
        stem: str = "",
        strict: bool = True,
    ) -> list[str]:
        """Returns the outputs' names, which are made from `stem` or else from the op type."""
        with blame(describe_node(op_type, name, [])):
            if isinstance(inputs, str) or outputs < 0:
                raise PopartError(
                    f"needs a list of inputs and a number of outputs, got {inputs!r} and {outputs}"
                )
            for each in inputs:
                if each != "":
                    self.check_tensor(each)
            node = onnx.NodeProto(op_type=op_type, input=inputs, attribute=attributes)
            if name or self.name_scopes:
                node.name = self.scoped(name or op_type)
        node.output.extend(self._fresh(f"{stem or op_type}:{index}") for index in range(outputs))
        node.attribute.extend(make_attribute(*each) for each in self.scoped_attributes.items())
        if domain != ONNX_DOMAIN:
            node.domain = domain
        self.shapes.add_node(node, strict=strict)
        self._producers.update(dict.fromkeys(node.output, len(self.graph.node)))
        self.graph.node.append(node)
        _LOG.debug("Adding %s.%s: %r from %r", domain, op_type, node.output, inputs)
        return list(node.output)

    def _position(self, outputs: str | Iterable[str]) -> int:
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        for name in names:
            self.check_tensor(name)
        found = {self._producers.get(name) for name in names}
        if len(found) != 1 or (position := found.pop()) is None:
            raise PopartError(f"needs outputs of one node, got {quoted(names) or 'none'}")
        return position

    def attributes(self, outputs: str | Iterable[str]) -> Mapping[str, AttributeProto]:
        return {each.name: each for each in self.graph.node[self._position(outputs)].attribute}

    def set_attribute(self, outputs: str | Iterable[str], name: str, value: Any) -> None:
        """None removes it."""
        position = self._position(outputs)
        node = self.graph.node[position]
        added = [] if value is None else [make_attribute(name, value)]
        for index in reversed(range(len(node.attribute))):
            if node.attribute[index].name == name:
                del node.attribute[index]
        node.attribute.extend(added)
        if not name.startswith("__"):  # It is the op's own, and may change the types from here on.
            for later in self.graph.node[position:]:
                self.shapes.add_node(later, strict=False)

    def borrow(self, name: str) -> None:
        """Declare an input that has the name and type of an outer tensor."""
        if not self.parent:
            raise PopartError(f"cannot take {name!r} from a parent: this is not a subgraph")
        self.parent.check_tensor(name)
        self.graph.input.add(name=name, type=self.shapes.types.get(name))

    def as_subgraph(self, *, is_called: bool) -> onnx.GraphProto:
        """Call passes a value for a borrowed input. For ONNX's ops it is the outer tensor."""
        if not self.parent:
            raise PopartError("needs a builder that createSubgraphBuilder() made")
        graph = self.finish().proto.graph
        for index in reversed(range(len(graph.input))):
            if not is_called and graph.input[index].name not in self._producers:
                del graph.input[index]
        return graph

    def finish(self) -> OnnxModel:
        """The model as it stands. Building can go on afterwards."""
        proto, types = copy.deepcopy(self.proto), self.shapes.types
        opsets = {ONNX_DOMAIN: DEFAULT_ONNX_OPSET} | self.opsets
        del proto.opset_import[:], proto.graph.value_info[:]
        for domain, version in opsets.items():
            proto.opset_import.add(domain="" if domain == ONNX_DOMAIN else domain, version=version)
        lowest = helper.find_min_ir_version_for(list(proto.opset_import), ignore_unknown=True)
        proto.ir_version = max(proto.ir_version, lowest, 4)
        outputs = {info.name for info in proto.graph.output}
        for info in proto.graph.output:
            if not info.HasField("type") and info.name in types:
                info.type.CopyFrom(types[info.name])
        if self.parent:  # A call may bring other shapes than those declared.
            return OnnxModel(proto, {})
        for name, position in self._producers.items():
            if position is not None and name in types and name not in outputs:
                proto.graph.value_info.add(name=name, type=types[name])
        return OnnxModel(proto, self.initializers)
