"""Reads tensors that a model keeps in side files, and only from beside the model."""

from __future__ import annotations

from pathlib import Path, PurePath

import onnx

from popart.errors import PopartError


def load_external_data(tensor: onnx.TensorProto, model_path: Path | None) -> None:
    """Move a tensor's data into the message, if it is external."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model_path is None:
        raise PopartError(f"its data is in the file {location!r}; pass the model's path instead")
    path = _resolve(location, model_path)
    offset, available = int(entries.get("offset", 0)), path.stat().st_size
    length = int(entries.get("length", available - offset))
    if min(offset, length) < 0 or offset + length > available:
        raise PopartError(
            f"needs {length} bytes at {offset} of {location!r}, which has {available}"
        )
    with path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _resolve(location: str, model_path: Path) -> Path:
    relative = PurePath(location)
    if relative.is_absolute() or ".." in relative.parts:
        raise PopartError(f"external data needs a relative location with no '..', got {location!r}")
    path = (model_path.parent / relative).resolve()
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    if not any(map(path.is_relative_to, folders)):
        raise PopartError(f"the external data {location!r} leads out of the model's folder")
    if not path.is_file():
        raise PopartError(f"the external data {location!r} is not a file beside the model")
    return path
