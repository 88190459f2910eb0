"""Optimizer state in a model file: as in PopART, initializers with reserved names."""

from __future__ import annotations

import copy
from collections.abc import Mapping

from onnx import helper

from popart import names
from popart.onnx_io.model import OnnxModel
from popart.tensor_type import NDArray


def separate_state(model: OnnxModel) -> tuple[OnnxModel, dict[str, NDArray]]:
    """The model without its optimizer state, and that state."""
    state = {name: data for name, data in model.initializers.items() if names.reserved_part(name)}
    if state:
        # What a node reads is a weight with a forbidden name, which is for the checks to refuse.
        read = {name for node in model.proto.graph.node for name in node.input}
        state = {name: data for name, data in state.items() if name not in read}
    if not state:
        return model, {}
    proto = copy.deepcopy(model.proto)
    for entries in (proto.graph.initializer, proto.graph.input):
        for index in reversed(range(len(entries))):
            if entries[index].name in state:
                del entries[index]
    others = {name: data for name, data in model.initializers.items() if name not in state}
    return OnnxModel(proto, others), state


def with_state(model: OnnxModel, state: Mapping[str, NDArray]) -> OnnxModel:
    """The same model, carrying `state` in initializers that no node reads."""
    proto = copy.deepcopy(model.proto)
    for name, data in state.items():
        element = helper.np_dtype_to_tensor_dtype(data.dtype)
        proto.graph.initializer.add(name=name, dims=data.shape, data_type=element)
        proto.ir_version = max(proto.ir_version, 4)  # Before it, initializers had to be inputs.
    return OnnxModel(proto, {**model.initializers, **state})
