"""The part of `Builder` that places nodes, and that reads and writes their attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from numbers import Real
from typing import Any, TypeAlias

from onnx import AttributeProto

from popart.api.draft import Draft
from popart.api.enums import RecomputeType
from popart.api.opsets import COMM_GROUP
from popart.api.patterns import pattern_name
from popart.api.settings import TensorLocation
from popart.errors import PopartError, not_found
from popart.ir.nodes import PLACEMENT_ATTRIBUTES
from popart.onnx_io.protos import attribute_value
from popart.passes.patterns import EXCLUDED_PATTERNS

Outputs: TypeAlias = str | Iterable[str]

_PLACEMENT = {field: key for key, field in PLACEMENT_ATTRIBUTES.items()}
_RECOMPUTE = "__recompute_output_in_backward_pass"
_SERIALISATION_MODES = ("none", "input_channels", "reducing_dim", "output_channels")
_PARTIALS = "__partials_type"


def _setter(key: str, default: Any = 0) -> Callable[..., Any]:
    def method(self: NodeAttributes, nodeOutputNames: Any = None, value: Any = default) -> Any:
        """Given outputs, marks their node. Given only a value, marks the nodes of a `with`."""
        if isinstance(nodeOutputNames, Real | Enum):
            nodeOutputNames, value = None, nodeOutputNames
        if nodeOutputNames is None:
            return self._marking(key, value)
        return self._draft.set_attribute(nodeOutputNames, key, value)

    return method


def _getter(key: str) -> Callable[..., int]:
    def method(self: NodeAttributes, nodeOutputNames: Outputs | None = None) -> int:
        """That of the node with these outputs, or without any, that of the enclosing `with`."""
        if nodeOutputNames is not None:
            return int(self.getInt64NodeAttribute(key, nodeOutputNames))
        if key not in self._draft.scoped_attributes:
            raise PopartError(f"no enclosing `with` block sets {PLACEMENT_ATTRIBUTES[key]}")
        return int(self._draft.scoped_attributes[key])

    return method


def _tester(key: str) -> Callable[[NodeAttributes], bool]:
    return lambda self: key in self._draft.scoped_attributes


def _reader(kind: str) -> Callable[[NodeAttributes, str, Outputs], Any]:
    def method(self: NodeAttributes, attributeName: str, nodeOutputNames: Outputs) -> Any:
        attribute = self._attribute(attributeName, nodeOutputNames)
        if (actual := AttributeProto.AttributeType.Name(attribute.type)) != kind:
            raise PopartError(f"the attribute {attributeName!r} is {actual}, not {kind}")
        value = attribute_value(attribute)
        return list(value) if isinstance(value, tuple) else value

    return method


class NodeAttributes:
    """A node is named by one or more of its outputs."""

    _draft: Draft

    @contextmanager
    def _marking(self, key: str, value: Any) -> Iterator[None]:
        outer = self._draft.scoped_attributes
        self._draft.scoped_attributes = outer | {key: value}
        try:
            yield
        finally:
            self._draft.scoped_attributes = outer

    def _attribute(self, name: str, outputs: Outputs) -> AttributeProto:
        attributes = self._draft.attributes(outputs)
        if name not in attributes:
            raise not_found(f"attribute of the node that makes {outputs!r}", name, attributes)
        return attributes[name]

    virtualGraph = _setter(_PLACEMENT["virtual_graph"])
    getVirtualGraph = _getter(_PLACEMENT["virtual_graph"])
    hasVirtualGraph = _tester(_PLACEMENT["virtual_graph"])
    pipelineStage = _setter(_PLACEMENT["pipeline_stage"])
    getPipelineStage = _getter(_PLACEMENT["pipeline_stage"])
    hasPipelineStage = _tester(_PLACEMENT["pipeline_stage"])
    executionPhase = _setter(_PLACEMENT["execution_phase"])
    getExecutionPhase = _getter(_PLACEMENT["execution_phase"])
    hasExecutionPhase = _tester(_PLACEMENT["execution_phase"])

    getInt64NodeAttribute, getInt64VectorNodeAttribute = _reader("INT"), _reader("INTS")
    getFloatNodeAttribute, getFloatVectorNodeAttribute = _reader("FLOAT"), _reader("FLOATS")
    getStringNodeAttribute, getStringVectorNodeAttribute = _reader("STRING"), _reader("STRINGS")

    def addNodeAttribute(
        self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs
    ) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise PopartError(
                f"the node that makes {nodeOutputNames!r} already has {attributeName!r}"
            )
        self._draft.set_attribute(nodeOutputNames, attributeName, attributeValue)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        self._attribute(attributeName, nodeOutputNames)
        self._draft.set_attribute(nodeOutputNames, attributeName, None)

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return attributeName in self._draft.attributes(nodeOutputNames)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return list(self._draft.attributes(nodeOutputNames))

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Iterable[str]) -> None:
        present = self._draft.attributes(nodeOutputName).get(EXCLUDED_PATTERNS)
        names = [*(attribute_value(present) if present else ()), *map(pattern_name, patternNames)]
        self._draft.set_attribute(nodeOutputName, EXCLUDED_PATTERNS, names or None)

    # The rest are hints. They reach transforms and devices as a node's annotations.

    recomputeOutput = _setter(_RECOMPUTE, RecomputeType.Undefined)
    recomputeOutputInBackwardPass = _setter(_RECOMPUTE, RecomputeType.Recompute)

    def getRecomputeOutputInBackwardPass(self, nodeOutputNames: Outputs) -> bool:
        present = self._draft.attributes(nodeOutputNames).get(_RECOMPUTE)
        return present is not None and present.i == RecomputeType.Recompute.value

    def commGroup(self, type: int = 0, groupSize: int = 0) -> AbstractContextManager[None]:
        """The group of each collective in the `with` block that is not given one."""
        return self._marking(COMM_GROUP, [int(type), groupSize])

    def outlineAttributes(self, attributes: Mapping[str, Any]) -> AbstractContextManager[None]:
        pairs = [str(x) for pair in attributes.items() for x in pair]
        return self._marking("__outline_attribute", pairs)

    def outputTensorLocation(
        self, nodeOutputNames: Any = None, value: TensorLocation | None = None
    ) -> Any:
        if isinstance(nodeOutputNames, TensorLocation):
            nodeOutputNames, value = None, nodeOutputNames
        codes = [x.value for x in vars(value or TensorLocation()).values() if isinstance(x, Enum)]
        return _setter("__output_tensor_location")(self, nodeOutputNames, codes)

    def setEnableConvDithering(self, nodeOutputName: str, enableConvDithering: int) -> None:
        if enableConvDithering not in (0, 1):
            raise PopartError(f"enableConvDithering must be 0 or 1, got {enableConvDithering!r}")
        self._draft.set_attribute(nodeOutputName, "__enable_conv_dithering", enableConvDithering)

    def schedulePriority(self, value: float) -> AbstractContextManager[None]:
        return self._marking("__schedule_priority", float(value))

    def setAvailableMemoryProportion(
        self, nodeOutputName: Outputs, availableMemoryProportion: float
    ) -> None:
        if not 0 < (proportion := float(availableMemoryProportion)) <= 1:
            raise PopartError(f"a proportion of memory must be in (0, 1], got {proportion}")
        self._draft.set_attribute(nodeOutputName, "__available_memory", proportion)

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        self._draft.set_attribute(nodeOutputName, _PARTIALS, partialsType)

    def getPartialsType(self, nodeOutputName: str) -> str:
        present = self._draft.attributes(nodeOutputName).get(_PARTIALS)
        return str(attribute_value(present)) if present else "FLOAT"

    def setInplacePreferences(self, nodeOutputName: str, prefs: Mapping[str, float]) -> None:
        self._draft.set_attribute(nodeOutputName, "__inplace_op_names", list(prefs))
        priorities = list(map(float, prefs.values()))
        self._draft.set_attribute(nodeOutputName, "__inplace_op_priorities", priorities)

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        if mode not in _SERIALISATION_MODES:
            raise not_found("mode of serialisation", mode, _SERIALISATION_MODES)
        for key, value in {"mode": mode, "factor": factor, "precision": keep_precision}.items():
            self._draft.set_attribute(nodeOutputName, f"__serialize_matmul_{key}", value)
