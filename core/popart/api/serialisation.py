"""The graph IR in PopART's JSON form, in which every leaf is a string."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from popart.ir.graph import Graph
from popart.ir.nodes import PLACEMENT_ATTRIBUTES, Node
from popart.onnx_io.protos import type_name

_ALWAYS_PRESENT = {
    "recompute": "NO",
    "recomputetype": "Checkpoint",
    "tileSet": 0,
    "scope": "",
    "__execution_context": "Normal",
}


def serialise(graph: Graph, *, accumulates: bool) -> str:
    return json.dumps({graph.name: [_describe(node, accumulates) for node in graph.nodes]})


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{' '.join(map(_text, value))}]"
    return str(int(value) if isinstance(value, bool) else value)


def _describe(node: Node, accumulates: bool) -> dict[str, Any]:
    placed = {key: getattr(node.placement, field) for key, field in PLACEMENT_ATTRIBUTES.items()}
    attributes = _ALWAYS_PRESENT | node.attrs | node.annotations | placed
    if accumulates and node.placement.per_update:
        attributes["__execution_context"] = "AccumulateOuterFragment"
    return {
        "type": node.op_type,
        "name": node.name,
        "inputs": [
            {"name": x.name, "shape": _text(x.shape), "type": type_name(x.dtype), "index": str(i)}
            for i, x in enumerate(node.inputs)
            if x is not None
        ],
        "outputs": [{"name": x.name, "index": str(i)} for i, x in enumerate(node.outputs)],
        "attributes": {key: _text(value) for key, value in attributes.items() if value is not None},
    }
