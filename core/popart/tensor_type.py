"""Static types: a shape and a NumPy element type."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT32: DType = np.dtype(np.uint32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType

    @classmethod
    def of(cls, array: NDArray) -> TensorType:
        return cls(array.shape, array.dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def is_float(dtype: DType) -> bool:
    return issubclass(dtype.type, np.floating) or dtype == BFLOAT16


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_half(dtype: DType) -> bool:
    return dtype in (FLOAT16, BFLOAT16)


def is_narrow(dtype: DType) -> bool:
    """Floats of 8 bits or fewer and integers of fewer: moved and converted, but not computed on."""
    return dtype.type.__module__ == ml_dtypes.__name__ and dtype != BFLOAT16


def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value of a type: the identities of max and of min."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    limits = np.iinfo(dtype)
    return limits.min, limits.max
