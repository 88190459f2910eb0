"""`GraphTransformer`, which edits a model file, and `NumericsReport`, which compares some."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partialmethod
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import popart
from popart.plugin import (
    ModelSource,
    OnnxModel,
    PopartError,
    extremes,
    graphs_in,
    is_float,
    is_integer,
    not_found,
    reads,
)

_TYPE_ATTRIBUTES = ("to", "dtype")


def _converted(tensor: TensorProto, target: int, clip: bool) -> TensorProto:
    data, dtype = numpy_helper.to_array(tensor), helper.tensor_dtype_to_np_dtype(target)
    if is_float(dtype):
        with np.errstate(over="ignore"):
            lost = np.isfinite(data.astype(float)) & ~np.isfinite(data.astype(dtype))
    else:
        wide = data.astype(np.int64)
        data = np.clip(wide, *extremes(dtype))
        lost = (data != wide) & (not clip)
    if lost.any():
        example = numpy_helper.to_array(tensor)[lost].flat[0]
        raise PopartError(f"the tensor {tensor.name!r} holds {example}, which {dtype} cannot")
    return helper.make_tensor(tensor.name, target, data.shape, data.astype(dtype).ravel())


def _remove(entries: Any, unwanted: Callable[[str], bool]) -> None:
    for index, entry in reversed(list(enumerate(entries))):
        if unwanted(entry.name):
            del entries[index]


class GraphTransformer:
    def __init__(self, modelProtoOrFilename: ModelSource) -> None:
        self._model = onnx.load_from_string(popart.Builder(modelProtoOrFilename).getModelProto())
        del self._model.graph.value_info[:]

    def getModelProto(self) -> bytes:
        return self._model.SerializeToString()

    def _convert(self, source: int, target: int, clip: bool = False) -> None:
        """Changes the whole model, or nothing if a value does not fit."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for graph in graphs_in(model.graph, *model.functions):
            attributes = [each for node in graph.node for each in node.attribute]
            tensors = [each.t for each in attributes]
            for each in attributes:
                if each.name in _TYPE_ATTRIBUTES and each.i == source:
                    each.i = target
            if isinstance(graph, onnx.GraphProto):
                tensors += graph.initializer
                for info in (*graph.input, *graph.output, *graph.value_info):
                    if info.type.tensor_type.elem_type == source:
                        info.type.tensor_type.elem_type = target
            for tensor in tensors:
                if tensor.data_type == source:
                    tensor.CopyFrom(_converted(tensor, target, clip))
        self._model = model

    convertFloatsToHalfs = partialmethod(_convert, TensorProto.FLOAT, TensorProto.FLOAT16)
    convertDoublesToHalfs = partialmethod(_convert, TensorProto.DOUBLE, TensorProto.FLOAT16)
    convertDoublesToFloats = partialmethod(_convert, TensorProto.DOUBLE, TensorProto.FLOAT)
    convertBFloats16ToFloat32 = partialmethod(_convert, TensorProto.BFLOAT16, TensorProto.FLOAT)
    convertUINT8ToINT32 = partialmethod(_convert, TensorProto.UINT8, TensorProto.INT32)
    convertUINT16ToINT32 = partialmethod(_convert, TensorProto.UINT16, TensorProto.INT32)
    convertINT8ToINT32 = partialmethod(_convert, TensorProto.INT8, TensorProto.INT32)
    convertINT16ToINT32 = partialmethod(_convert, TensorProto.INT16, TensorProto.INT32)
    convertINT64ToINT32 = partialmethod(_convert, TensorProto.INT64, TensorProto.INT32)

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        graph, chosen = self._model.graph, dict.fromkeys(ids)
        tensors = {each.name: each for each in graph.initializer}
        for name in chosen.keys() - tensors.keys():
            raise not_found("initializer", name, tensors)
        for name in chosen:
            graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensors[name]))
        _remove(graph.initializer, chosen.__contains__)
        _remove(graph.input, chosen.__contains__)

    def convertAllFixedPointInitializersToConstants(self) -> None:
        self.convertInitializersToConstants(
            each.name
            for each in self._model.graph.initializer
            if is_integer(helper.tensor_dtype_to_np_dtype(each.data_type))
        )

    def removeUnusedInputs(self) -> None:
        graph = self._model.graph
        used = {x for node in graph.node for x in reads(node)} | {x.name for x in graph.output}
        for entries in (graph.input, graph.initializer):
            _remove(entries, lambda name: name not in used)

    def prepareNodesForTraining(self) -> None:
        """Makes each BatchNormalization use the batch's statistics, and update its own."""
        opset = max(x.version for x in self._model.opset_import if x.domain in ("", "ai.onnx"))
        for node in self._model.graph.node:
            if node.op_type == "BatchNormalization" and len(node.output) == 1:
                has_mode = opset >= 14 and node.domain != "ai.graphcore"
                extra = range(2 if has_mode else 4)
                node.output.extend(f"{node.output[0]}/statistic{index}" for index in extra)
                _remove(node.attribute, ("training_mode", "is_test").__contains__)
                if has_mode:
                    node.attribute.append(helper.make_attribute("training_mode", 1))


class NumericsReport:
    """Compares the training runs A and B, each given by its model before and after."""

    def __init__(self, A0: ModelSource, A1: ModelSource, B0: ModelSource, B1: ModelSource) -> None:
        models = [OnnxModel.load(each).initializers for each in (A0, A1, B0, B1)]
        self._errors = {}
        for name in (x for x in models[0] if all(x in each for each in models)):
            a0, a1, b0, b1 = (each[name].astype(float) for each in models)
            a, b = a1 - a0, b1 - b0
            sizes = np.linalg.norm(a.ravel()) * np.linalg.norm(b.ravel())
            self._errors[name] = float(((a - b) ** 2).sum() / (sizes + 1e-8))

    def getRelativeErrors(self) -> dict[str, float]:
        """For each weight, the squared distance between its changes over their norms' product."""
        return dict(self._errors)

    def report(self, tensorId: str) -> str:
        if tensorId not in self._errors:
            raise not_found("weight of all four models", tensorId, self._errors)
        return f"{tensorId!r}: relative error {self._errors[tensorId]:.3g}"

    def fullReport(self) -> str:
        return "\n".join(map(self.report, self._errors))
