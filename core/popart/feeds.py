"""Checks the arrays that a user passes against what the model declares."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from popart.errors import PopartError, not_found, quoted
from popart.onnx_io.model import DeclaredType
from popart.tensor_type import DType, NDArray, TensorType, is_float


def as_array(name: str, data: Any) -> NDArray:
    try:
        array = np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PopartError(f"{name!r} needs an array of numbers: {error}") from None
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise PopartError(f"{name!r} needs an array of numbers, got {array.dtype}")
    return array


def convert(name: str, data: Any, dtype: DType) -> NDArray:
    """`data` as a C-contiguous array of `dtype`. Floats may round; no other value may change."""
    if type(data) is np.ndarray and data.dtype == dtype:
        flags = data.flags
        if flags.c_contiguous and flags.aligned:
            return data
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
