"""Checks the arrays that a user passes against what the model declares."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from popart.errors import PopartError, not_found, quoted
from popart.onnx_io.model import DeclaredType, OnnxModel
from popart.onnx_io.protos import WITHIN, element_name
from popart.tensor_type import DType, NDArray, TensorType, is_float, is_narrow


def as_array(name: str, data: Any) -> NDArray:
    try:
        array = np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PopartError(f"{name!r} needs an array of numbers: {error}") from None
    if array.dtype.kind not in "biu" and not (is_float(array.dtype) or is_narrow(array.dtype)):
        raise PopartError(f"{name!r} needs an array of numbers, got {array.dtype}")
    return array


def _as_strings(name: str, data: Any) -> NDArray:
    array = np.array(data, object, order="C")
    for index, each in enumerate(array.flat):
        if not isinstance(each, str | bytes):
            raise PopartError(f"{name!r} needs an array of strings, got {type(each).__name__}")
        try:
            array.flat[index] = each.decode() if isinstance(each, bytes) else str(each)
        except UnicodeDecodeError:
            raise PopartError(f"{name!r} needs UTF-8 text, got {each[:40]!r}") from None
    return array


def as_tensors(model: OnnxModel, inputs: Mapping[str, Any]) -> dict[str, NDArray]:
    """Every input as arrays. An empty optional is left out.

    A sequence becomes its elements, and under its own name an empty array that says it is there.
    """
    arrays = {}
    for name, data in inputs.items():
        declared = model.inputs.get(name) or model.inputs_with_defaults.get(name)
        read = _as_strings if declared and declared.dtype.hasobject else as_array
        if data is None and name in model.optional_inputs:
            continue
        if name not in model.sequence_inputs:
            arrays[name] = read(name, data)
        elif isinstance(data, list | tuple):
            arrays[name] = np.empty(0)
            arrays |= {element_name(name, i): read(name, each) for i, each in enumerate(data)}
        else:
            raise PopartError(f"{name!r} needs a list of arrays, got {type(data).__name__}")
    return arrays


def declared_for(model: OnnxModel, arrays: Mapping[str, NDArray]) -> dict[str, DeclaredType]:
    """What the model declares of the result of `as_tensors`, and of what that must not lack."""
    declared = {x: each for x, each in model.inputs_with_defaults.items() if x in arrays}
    declared |= {
        name: DeclaredType(None, each.dtype) if name in model.sequence_inputs else each
        for name, each in model.inputs.items()
        if name in arrays or name not in model.optional_inputs
    }
    sequences = {name: name.partition(WITHIN)[0] for name in arrays if WITHIN in name}
    # Exporters declare one element's shape for sequences whose elements differ.
    return declared | {x: declared[owner] for x, owner in sequences.items() if owner in declared}


def convert(name: str, data: Any, dtype: DType) -> NDArray:
    """`data` as a C-contiguous array of `dtype`. Floats may round; no other value may change."""
    if type(data) is np.ndarray and data.dtype == dtype:
        flags = data.flags
        if flags.c_contiguous and flags.aligned:
            return data
    if dtype.hasobject:
        return _as_strings(name, data)
    array = as_array(name, data)
    with np.errstate(all="ignore"):
        converted = np.asarray(array, dtype, order="C")
    if array.dtype != dtype:
        changed = (
            np.isfinite(converted) != np.isfinite(array) if is_float(dtype) else converted != array
        )
        if changed.any():
            raise PopartError(
                f"{name!r} needs {dtype}, got {array.dtype} with the value {array[changed][0]}, "
                "which does not fit"
            )
    return converted if converted.flags.aligned else converted.copy()


def input_types(
    declared: Mapping[str, DeclaredType], feeds: Mapping[str, NDArray], extra: Collection[str]
) -> dict[str, TensorType]:
    """The types to compile for. `extra` inputs are not the model's, and keep their own types."""
    if missing := [name for name in (*declared, *extra) if name not in feeds]:
        listed = ", ".join(f"{x!r} ({declared[x]})" if x in declared else repr(x) for x in missing)
        raise PopartError(f"missing input: needs {listed}, got {quoted(feeds) or 'nothing'}")
    for name in feeds.keys() - {*declared, *extra}:
        raise not_found("input", name, [*declared, *extra])
    for name, expected in declared.items():
        shape = feeds[name].shape
        # A symbol that two inputs share is not enforced: exporters reuse names loosely.
        if expected.shape is not None and (
            len(shape) != len(expected.shape)
            or any(
                isinstance(a, int) and a != b for a, b in zip(expected.shape, shape, strict=True)
            )
        ):
            raise PopartError(f"input {name!r} needs {expected}, got shape {list(shape)}")
    return {
        name: TensorType(array.shape, declared[name].dtype if name in declared else array.dtype)
        for name, array in feeds.items()
    }
