"""Writes a model back out, as it came but for its weights."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import numpy_helper

from popart.errors import PopartError
from popart.files import replacing
from popart.onnx_io.model import OnnxModel
from popart.onnx_io.protos import all_initializers
from popart.tensor_type import FLOAT32, NDArray

# A protocol buffer holds at most 2 GiB. Larger models keep their large tensors in a side file.
_INLINE_BYTE_LIMIT = 2_000_000_000
_SMALLEST_EXTERNAL_TENSOR = 1024
_FLOAT_DATA_TAG = bytes([onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2])


class Stored(NamedTuple):
    """Where a tensor's bytes are."""

    path: Path
    offset: int
    length: int


def export_model(
    model: OnnxModel,
    weights: Mapping[str, NDArray],
    *,
    typed: bool = False,
    stored: Mapping[str, Stored] = {},
) -> onnx.ModelProto:
    """The model with `weights` in the place of those initializers.

    `typed` puts float32 in `float_data`, where PopART programs look for it.
    """
    proto = copy.deepcopy(model.proto)
    for key, tensor in all_initializers(proto):
        if key in stored:
            _refer(tensor, stored[key])
            continue
        _fill(tensor, data := weights.get(key, model.initializers[key]))
        if typed and data.dtype == FLOAT32 and data.size:
            # The two fields are encoded alike but for the first byte, so no element is converted.
            encoded = onnx.TensorProto(raw_data=tensor.raw_data).SerializeToString()
            tensor.ClearField("raw_data")
            tensor.MergeFromString(_FLOAT_DATA_TAG + memoryview(encoded)[1:])
    return proto


def _refer(tensor: onnx.TensorProto, place: Stored) -> None:
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in zip(("location", "offset", "length"), place, strict=True):
        tensor.external_data.add(key=key, value=str(value))


def append_tensors(
    arrays: Mapping[str, NDArray], path: str | os.PathLike[str]
) -> dict[str, Stored]:
    """What the file holds already stays where it is, as a model may point to it."""
    with open(path, "ab") as file:
        return {
            name: Stored(Path(path).resolve(), file.tell(), file.write(_raw(data)))
            for name, data in arrays.items()
        }


def _raw(data: NDArray) -> bytes:
    return numpy_helper.from_array(data).raw_data


def _beside(place: Stored, model_path: Path) -> Stored:
    folder = model_path.parent.resolve()
    if not place.path.is_relative_to(folder) or place.path == model_path.resolve():
        raise PopartError(f"external data must be in its own file under {folder}, got {place.path}")
    return place._replace(path=place.path.relative_to(folder))


def _fill(tensor: onnx.TensorProto, data: NDArray) -> None:
    tensor.ClearField("dims")
    tensor.ClearField("external_data")
    tensor.MergeFrom(numpy_helper.from_array(data))


def save_model(
    model: OnnxModel,
    weights: Mapping[str, NDArray],
    path: str | os.PathLike[str],
    *,
    typed: bool = False,
    stored: Mapping[str, Stored] = {},
) -> None:
    """Whatever happens, `path` holds either its old contents or the whole new model."""
    arrays = {**model.initializers, **weights}
    stored = {name: _beside(place, Path(path)) for name, place in stored.items()}
    inline = sum(data.nbytes for name, data in arrays.items() if name not in stored)
    if model.proto.ByteSize() + inline < _INLINE_BYTE_LIMIT:
        proto = export_model(model, weights, typed=typed, stored=stored)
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
            _refer(tensor, Stored(Path(location), file.tell(), file.write(_raw(data))))
    return proto
