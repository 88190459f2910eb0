"""`Builder`, which makes an ONNX model one node at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import helper

from popart import feeds
from popart.api.buffers import BROADCAST
from popart.api.draft import DEFAULT_ONNX_OPSET, Draft, make_attribute
from popart.api.enums import RecomputeType, ReplicatedStreamMode
from popart.api.node_attributes import NodeAttributes
from popart.api.opsets import GRAPHCORE_DOMAIN, AiGraphcore, AiOnnx
from popart.api.settings import InputSettings, VariableSettings
from popart.api.shapes import type_proto
from popart.api.tensors import TensorInfo
from popart.definitions.op import ONNX_DOMAIN
from popart.errors import PopartError, UnknownAttribute, blame, not_found
from popart.onnx_io.exporter import append_tensors, export_model, save_model
from popart.onnx_io.importer import possible_weights
from popart.onnx_io.model import DeclaredType, ModelSource, OnnxModel
from popart.tensor_type import TensorType

_FIRST_OPSET = 6


class Builder(NodeAttributes):
    """Starts from nothing, or goes on from a model. The first view that is used fixes the opset."""

    def __init__(
        self,
        modelProtoOrFilename: ModelSource | None = None,
        opsets: Mapping[str, int] | None = None,
    ) -> None:
        source = modelProtoOrFilename
        self._start(Draft(None if source is None else OnnxModel.load(source)), opsets)

    def _start(self, draft: Draft, opsets: Mapping[str, int] | None = None) -> None:
        self._draft = draft
        for domain, version in (opsets or {}).items():
            if domain == ONNX_DOMAIN:
                self._onnx_view(version)
            self._draft.use_opset(domain, version)
        self.aiGraphcore = AiGraphcore(self._draft, self._draft.opsets.get(GRAPHCORE_DOMAIN, 1))
        self.aiGraphcoreOpset1 = AiGraphcore(self._draft, 1)

    def _onnx_view(self, version: int) -> AiOnnx:
        if not _FIRST_OPSET <= version <= (newest := onnx.defs.onnx_opset_version()):
            raise PopartError(
                f"needs an ai.onnx opset from {_FIRST_OPSET} to {newest}, got {version}"
            )
        self._draft.use_opset(ONNX_DOMAIN, version)
        return AiOnnx(self._draft, version)

    @property
    def aiOnnx(self) -> AiOnnx:
        return self._onnx_view(self._draft.opsets.get(ONNX_DOMAIN, DEFAULT_ONNX_OPSET))

    def __getattr__(self, name: str) -> AiOnnx:
        """`aiOnnxOpset11` and its like."""
        if match := re.fullmatch(r"aiOnnxOpset(\d+)", name):
            return self._onnx_view(int(match[1]))
        raise UnknownAttribute(*not_found("method of Builder", name, dir(self)).args)

    def addInputTensor(
        self,
        tensorInfo: TensorInfo | str | None = None,
        *others: Any,
        dataType: str | None = None,
        shape: Iterable[int | str] | None = None,
        settings: InputSettings | None = None,
        debugContext: str = "",
    ) -> str:
        """Takes a `TensorInfo` or a type and a shape, then any `InputSettings`, then a name."""
        rest = list(others)
        if not isinstance(tensorInfo, TensorInfo):
            shape = rest.pop(0) if shape is None and rest else shape
            with blame("addInputTensor"):
                tensorInfo = TensorInfo(dataType if tensorInfo is None else tensorInfo, shape)
        if rest and isinstance(rest[0], InputSettings):
            settings = rest.pop(0)
        if len(rest) > 1:
            raise PopartError(f"addInputTensor needs only a name after the type, got {rest}")
        sizes = [None if isinstance(size, int) and size < 0 else size for size in tensorInfo.sizes]
        element = helper.np_dtype_to_tensor_dtype(tensorInfo.dtype)
        type = helper.make_tensor_type_proto(element, sizes)
        name = self._draft.add_input((rest[0] if rest else debugContext) or "input", type)
        if settings and settings.replicatedStreamMode is ReplicatedStreamMode.Broadcast:
            self._draft.proto.metadata_props.add(key=BROADCAST + name, value="1")
        return name

    def addInitializedInputTensor(
        self, initVal: Any, variableSettings: VariableSettings | str = "", debugContext: str = ""
    ) -> str:
        if isinstance(variableSettings, VariableSettings):
            variableSettings.check()
            variableSettings = ""
        name = debugContext or variableSettings or "init_input"
        given = feeds.as_array(name, initVal)
        data = np.array(given, given.dtype.newbyteorder("="), order="C")
        return self._draft.add_input(name, type_proto(TensorType.of(data)), data)

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        """A hint: the session's options say how many replicas there are."""

    def addOutputTensor(self, outputName: str) -> None:
        self._draft.check_tensor(outputName)
        self._draft.graph.output.add(name=outputName)

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        """Add any op. It need not be defined, nor have all its attributes, until a session."""
        domain = domain or ONNX_DOMAIN
        opsets = self._draft.opsets
        if domain == ONNX_DOMAIN:
            opsets.setdefault(domain, max(opVersion, DEFAULT_ONNX_OPSET))
        if opsets.setdefault(domain, opVersion) < opVersion:
            self._draft.use_opset(domain, opVersion)
        made = [make_attribute(*each) for each in attributes.items()]
        return self._draft.add_node(
            domain, opName, inputs, made, outputs=numOutputs, name=name, strict=False
        )

    def reshape_const(
        self, aiOnnx: AiOnnx, args: Sequence[str], shape: Iterable[int], debugContext: str = ""
    ) -> str:
        data, name = np.array(list(shape), np.int64), f"{debugContext}_const"
        if aiOnnx.version >= 9:
            sizes = aiOnnx.constant(data, debugContext=name)
        else:  # Before that, ONNX allows a Constant only floats.
            sizes = self.addInitializedInputTensor(data, name)
        return str(aiOnnx.reshape([args[0], sizes], debugContext=debugContext))

    def checkpointOutput(self, nodeOutputNames: Sequence[str]) -> list[str]:
        """Copies of these tensors that are kept for the backward pass, and never recomputed."""
        copies = [str(self.aiGraphcore.nop([name])) for name in nodeOutputNames]
        for name in copies:
            self.recomputeOutputInBackwardPass(name, RecomputeType.Checkpoint)
        return copies

    def createSubgraphBuilder(self) -> Builder:
        """A builder of the body of a Call, If, Loop or Scan. It can read this one's tensors."""
        inner = Builder.__new__(Builder)
        inner._start(Draft(parent=self._draft))
        return inner

    def addUntypedInputTensor(self, debugContext: str = "") -> str:
        """An input of a subgraph, whose type each call gives."""
        if not self._draft.parent:
            raise PopartError("only a subgraph's inputs can be untyped; use addInputTensor")
        return self._draft.add_input(debugContext or "input", onnx.TypeProto())

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        self._draft.borrow(tensorId)

    def aiOnnxOpsetVersion(self, version: int) -> None:
        self._onnx_view(version)

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        self._draft.name_scopes.append(name)
        try:
            yield
        finally:
            self._draft.name_scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        return self._draft.scoped(name)

    def setGraphName(self, name: str) -> None:
        self._draft.graph.name = name or self._draft.graph.name

    def getInputTensorIds(self) -> list[str]:
        return [info.name for info in self._draft.graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [info.name for info in self._draft.graph.output]

    def getValueTensorIds(self) -> list[str]:
        return [name for node in self._draft.graph.node for name in node.output if name]

    def getTrainableTensorIds(self) -> list[str]:
        return possible_weights(self._draft.finish())

    def isInitializer(self, id: str) -> bool:
        return id in self._draft.root.initializers

    def _declared(self, name: str) -> DeclaredType:
        self._draft.check_tensor(name)
        if declared := self._draft.shapes.declared(name):
            return declared
        raise PopartError(f"the type of {name!r} is unknown: an op before it could not be traced")

    def getTensorShape(self, id: str) -> list[int]:
        """A size that is not known yet is -1."""
        if (shape := self._declared(id).shape) is None:
            raise PopartError(f"the rank of {id!r} is not known until the model runs")
        return [size if isinstance(size, int) else -1 for size in shape]

    def getTensorDtypeString(self, id: str) -> str:
        return self._declared(id).dtype.name

    def getModelProto(self) -> bytes:
        with blame("the model cannot be serialised; saveModelProto takes one over 2 GiB"):
            return export_model(self._draft.finish(), {}, typed=True).SerializeToString()

    def saveModelProto(self, filename: str | os.PathLike[str]) -> None:
        save_model(self._draft.finish(), {}, filename, typed=True, stored=self._draft.stored)

    def saveInitializersExternally(
        self, ids: Iterable[str], filename: str | os.PathLike[str]
    ) -> None:
        """`saveModelProto` then refers to that file, which must lie under the model's folder."""
        draft, chosen = self._draft.root, list(ids)
        for name in chosen:
            if name not in draft.initializers or name in draft.stored:
                inside = draft.initializers.keys() - draft.stored.keys()
                raise not_found("initializer that is not yet external", name, inside)
        with blame("saveInitializersExternally"):
            draft.stored |= append_tensors({x: draft.initializers[x] for x in chosen}, filename)
