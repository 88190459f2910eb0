"""What ops of several families and domains share."""

from collections.abc import Collection
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from popart.array import Array
from popart.plugin import BFLOAT16, DType, PopartError, op, quoted

inner_op = partial(op, domain="")
"""Defines a part of an op that has a hand-written gradient. No model can name it."""


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise PopartError(f"needs {name} to be one of {quoted(choices)}, got {value!r}")
    return value


def computable(dtype: DType) -> DType:
    """Refuses the types that no primitive takes: strings, complex, 8-bit floats and narrower."""
    if dtype != BFLOAT16 and dtype.char not in "?efd" + np.typecodes["AllInteger"]:
        raise PopartError(
            f"needs bool, an integer of 8 bits or more, or a wider float, got {dtype}"
        )
    return dtype


def element_type(code: int | str) -> DType:
    """The type that an attribute gives by ONNX's number or name for it."""
    names = dict(TensorProto.DataType.items()[1:])
    if code not in (*names, *names.values()):
        raise PopartError(f"needs one of ONNX's element types, got {code!r}")
    number = names[code] if isinstance(code, str) else code
    return computable(helper.tensor_dtype_to_np_dtype(number))


def channel_count(x: Array) -> int:
    if x.ndim < 2:
        raise PopartError(f"needs an input of [batch, channels, ...], got {x.type}")
    return x.shape[1]


def per_channel(name: str, values: Array, x: Array) -> Array:
    """A vector with an element for each channel of `x`, in a shape that broadcasts against it."""
    return shaped(name, values, channel_count(x)).reshape(len(values), [1] * (x.ndim - 2))


def shaped(name: str, x: Array, *shape: int) -> Array:
    if x.shape != shape:
        raise PopartError(f"needs {name} of shape {list(shape)}, got {x.type}")
    return x


def fitting(name: str, values: Array, x: Array) -> Array:
    """`values`, which must broadcast to the shape of `x` without making it larger."""
    sizes = zip(values.shape[::-1], x.shape[::-1], strict=False)
    if values.ndim > x.ndim or any(size not in (1, whole) for size, whole in sizes):
        raise PopartError(f"needs {name} that broadcasts to {list(x.shape)}, got {values.type}")
    return values


def single(name: str, x: Array) -> Array:
    if x.size != 1:
        raise PopartError(f"needs {name} to be one value, got {x.type}")
    return x.reshape(())
