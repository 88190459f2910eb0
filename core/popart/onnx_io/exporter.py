"""Writes a model back out, as it came but for its weights."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import numpy_helper

from popart.files import replacing
from popart.onnx_io.model import OnnxModel
from popart.onnx_io.protos import all_initializers
from popart.tensor_type import NDArray

# A protocol buffer holds at most 2 GiB. Larger models keep their large tensors in a side file.
_INLINE_BYTE_LIMIT = 2_000_000_000
_SMALLEST_EXTERNAL_TENSOR = 1024


def export_model(model: OnnxModel, weights: Mapping[str, NDArray]) -> onnx.ModelProto:
    """The model with `weights` in the place of those initializers."""
    proto = copy.deepcopy(model.proto)
    for key, tensor in all_initializers(proto):
        _fill(tensor, weights.get(key, model.initializers[key]))
    return proto


def _fill(tensor: onnx.TensorProto, data: NDArray) -> None:
    tensor.ClearField("dims")
    tensor.ClearField("external_data")
    tensor.MergeFrom(numpy_helper.from_array(data))


def save_model(
    model: OnnxModel, weights: Mapping[str, NDArray], path: str | os.PathLike[str]
) -> None:
    """Whatever happens, `path` holds either its old contents or the whole new model."""
    arrays = {**model.initializers, **weights}
    if model.proto.ByteSize() + sum(data.nbytes for data in arrays.values()) < _INLINE_BYTE_LIMIT:
        proto = export_model(model, weights)
    else:
        proto = _with_side_file(model, arrays, Path(path))
    with replacing(path) as file:
        file.write(proto.SerializeToString())


def _with_side_file(model: OnnxModel, arrays: Mapping[str, NDArray], path: Path) -> onnx.ModelProto:
    proto = copy.deepcopy(model.proto)
    # Named after its contents, so that it never replaces data that another model points to.
    digest = hashlib.sha256()
    for name, _ in all_initializers(proto):
        digest.update(arrays[name].tobytes())
    location = f"{path.name}.{digest.hexdigest()[:16]}.data"
    with replacing(path.with_name(location)) as file:
        for name, tensor in all_initializers(proto):
            data = arrays[name]
            if data.nbytes < _SMALLEST_EXTERNAL_TENSOR or data.dtype.hasobject:
                _fill(tensor, data)
                continue
            offset, length = file.tell(), file.write(numpy_helper.from_array(data).raw_data)
            tensor.ClearField("external_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
    return proto
