"""`popart.backend`: ONNX's backend interface, over a session on the default device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from popart.plugin import Anchor, DType, ModelSource, Plan, PopartError, Session, Shape, quoted


class PreparedModel(BackendRep):
    """A model that runs as its file says, and is compiled once for each set of input shapes."""

    def __init__(self, model: ModelSource) -> None:
        self._session = Session(model)
        outputs = tuple(self._session.model.outputs)
        self._plan = Plan(dict.fromkeys(outputs, Anchor()))
        self._results = namedtupledict("Outputs", outputs)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes inputs by name or in order, and gives outputs that can be read either way.

        A sequence is a list, an empty optional is None, and strings are arrays of objects.
        """
        _refuse(options)
        results = self._session.run(self._plan, _by_name(list(self._session.model.inputs), inputs))
        return self._results(*(results[name] for name in self._session.model.outputs))


def _refuse(options: Mapping[str, Any]) -> None:
    # ONNX's test runner passes its tolerances to every backend.
    if unknown := options.keys() - {"rtol", "atol"}:
        raise PopartError(f"the backend takes no options, got {quoted(sorted(unknown))}")


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise PopartError(f"needs a value for each of the inputs {list(names)}, got {len(values)}")
    return dict(zip(names, values, strict=True))


def supports_device(device: str) -> bool:
    return device in ("CPU", "CPU:0")


def prepare(model: ModelSource, device: str = "CPU", **options: Any) -> PreparedModel:
    _refuse(options)
    if not supports_device(device):
        raise PopartError(f"the backend needs the device 'CPU', got {device!r}")
    return PreparedModel(model)


def run_model(
    model: ModelSource, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Sequence[tuple[DType, Shape]] | None = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node, by default in the newest opset. Output types are inferred, not taken."""
    feeds = _by_name([name for name in node.input if name], inputs)
    graph = helper.make_graph(
        [node],
        node.op_type,
        [helper.make_value_info(name, _type_of(value)) for name, value in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    opsets: dict[str, int] = {}
    for schema in onnx.defs.get_all_schemas():
        opsets[schema.domain] = max(schema.since_version, opsets.get(schema.domain, 1))
    opsets[node.domain] = opset_version or opsets.get(node.domain, 1)
    imports = [helper.make_opsetid(domain, opsets[domain]) for domain in {"", node.domain}]
    return run_model(helper.make_model(graph, opset_imports=imports), feeds, device, **options)


def _type_of(value: Any) -> onnx.TypeProto:
    """What is empty does not show its elements' type, and is taken to hold float32."""
    if value is None:
        return helper.make_optional_type_proto(_type_of(np.float32(0)))
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else np.float32(0)))
    code = helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype)
    return helper.make_tensor_type_proto(code, None)
