"""Small conversions from ONNX's protocol buffers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import helper, numpy_helper

from popart.definitions.op import ONNX_DOMAIN
from popart.tensor_type import DType


def domain_of(message: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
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
        return value.decode() if isinstance(value, bytes) else value

    return convert(helper.get_attribute_value(attribute))


def attribute_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """The tensors that a graph holds anywhere but in its own list of initializers."""
    pending = [graph]
    while pending:
        for node in pending.pop().node:
            for attribute in node.attribute:
                yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
                for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    yield from subgraph.initializer
                    pending.append(subgraph)
