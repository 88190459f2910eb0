"""Primitives that run along one axis in order."""

from __future__ import annotations

from typing import Any

import numpy as np

from popart.primitives.program import Primitive
from popart.tensor_type import INT64, NDArray, TensorType


def _infer_scan(x: TensorType, *, combine: Primitive, axis: int) -> TensorType:
    """The running ADD or MULTIPLY, each element included in its own result."""
    combine.infer(x, x)
    return x


def _scan(x: NDArray, *, combine: Primitive, axis: int) -> Any:
    function: Any = combine.evaluate
    return function.accumulate(x, axis, x.dtype)


SCAN = Primitive("scan", _infer_scan, _scan)

# The positions that put the axis in rising order. Equal elements keep theirs, and NaN comes last.
ARGSORT = Primitive(
    "argsort",
    lambda x, axis: TensorType(x.shape, INT64),
    lambda x, axis: np.argsort(x, axis, kind="stable"),
)
