"""Element types and tensor types, as PopART spells them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from popart.errors import PopartError, not_found
from popart.onnx_io.protos import type_name
from popart.tensor_type import DType, Shape


class DataType(Enum):
    """The values are PopART's, which are not ONNX's."""

    UINT8 = 0
    INT8 = 1
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    UINT32 = 8
    UINT64 = 9
    BOOL = 10
    FLOAT = 11
    FLOAT16 = 12
    BFLOAT16 = 13
    DOUBLE = 14
    COMPLEX64 = 15
    COMPLEX128 = 16
    STRING = 17
    UNDEFINED = 18

    @property
    def dtype(self) -> DType | None:
        if self is DataType.UNDEFINED:
            return None
        return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(self.name))

    def __int__(self) -> int:
        return self.value


_DTYPES = {each.name: each.dtype for each in DataType if each.dtype is not None}
_DTYPES |= {dtype.name.upper(): dtype for dtype in _DTYPES.values()}


def as_dtype(kind: Any) -> DType:
    """Reads a `DataType`, ONNX's or NumPy's name for a type in any case, or a NumPy type."""
    if not isinstance(kind, DataType | str):
        kind = np.dtype(kind).name
    name = kind.name if isinstance(kind, DataType) else kind.upper()
    if name not in _DTYPES:
        raise not_found("element type", name, _DTYPES)
    return _DTYPES[name]


@dataclass(init=False, unsafe_hash=True)
class TensorInfo:
    """`TensorInfo(type, shape)` or `TensorInfo(array)`. A size may be a symbol, or -1 if open."""

    dtype: DType
    sizes: tuple[Any, ...]

    def __init__(self, dataType: Any, shape: Iterable[int | str] | None = None) -> None:
        if shape is None:
            if not isinstance(dataType, np.ndarray | np.generic):
                raise PopartError(f"needs an array, or a type and a shape, got {dataType!r}")
            dataType, shape = dataType.dtype, dataType.shape
        self.dtype = as_dtype(dataType)
        self.sizes = tuple(size if isinstance(size, str) else int(size) for size in shape)

    def shape(self) -> list[int]:
        return list(self.sizes)

    def rank(self) -> int:
        return len(self.sizes)

    def dim(self, axis: int) -> int:
        return self.shape()[axis]

    def nelms(self) -> int:
        return prod(self.fixed_shape())

    def nbytes(self) -> int:
        return self.nelms() * self.dtype.itemsize

    def dataType(self) -> DataType:
        return DataType[self.data_type()]

    def data_type(self) -> str:
        return type_name(self.dtype)

    def data_type_lcase(self) -> str:
        return self.dtype.name

    def fixed_shape(self) -> Shape:
        if not all(isinstance(size, int) and size >= 0 for size in self.sizes):
            raise PopartError(f"needs a shape with every size known, got {list(self.sizes)}")
        return self.sizes


@dataclass
class InputShapeInfo:
    """The types of inputs whose shapes the model leaves open."""

    infos: dict[str, TensorInfo] = field(default_factory=dict)

    def add(self, tensorId: str, info: TensorInfo) -> None:
        self.infos[tensorId] = info

    def has(self, tensorId: str) -> bool:
        return tensorId in self.infos

    def get(self, tensorId: str) -> TensorInfo:
        if tensorId not in self.infos:
            raise not_found("input in this InputShapeInfo", tensorId, self.infos)
        return self.infos[tensorId]
