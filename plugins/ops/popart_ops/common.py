"""What ops of several families and domains share."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from onnx import TensorProto, helper

from popart.array import Array, Operand, maximum, minimum, pad
from popart.plugin import FLOAT32, FLOAT64, DType, Graph, Node, PopartError, Value, op, quoted

inner_op = partial(op, domain="")
"""Defines a part of an op that has a hand-written gradient. No model can name it."""

graphcore_op = partial(op, domain="ai.graphcore")


def remake(
    graph: Graph, node: Node, inputs: Sequence[Value | None], attrs: Mapping[str, Any]
) -> None:
    """Put a node of the same op, with other inputs or attributes, in the place of `node`."""
    outputs = [value.name for value in node.outputs]
    made = graph.add_node(
        node.op, inputs, attrs, outputs=outputs, name=node.name, placement=node.placement
    )
    made.annotations = node.annotations
    for old, new in zip(node.outputs, made.outputs, strict=True):
        graph.replace(old, new)
        graph.swap_names(old, new)
    graph.remove_dead([node])


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise PopartError(f"needs {name} to be one of {quoted(choices)}, got {value!r}")
    return value


def element_type(code: int | str) -> DType:
    """The type that an attribute gives by ONNX's number or name for it."""
    names = dict(TensorProto.DataType.items()[1:])
    if code not in (*names, *names.values()):
        raise PopartError(f"needs one of ONNX's element types, got {code!r}")
    number = names[code] if isinstance(code, str) else code
    return helper.tensor_dtype_to_np_dtype(number)


def widened(x: Array) -> Array:
    """In float32 or float64, so that the constants that it meets need not be rounded."""
    exact_in_float32 = x.dtype == FLOAT32 or x.dtype.itemsize < 4
    return x.astype(FLOAT32 if exact_in_float32 else FLOAT64)


def clamp(x: Array, low: Operand, high: Operand) -> Array:
    return minimum(maximum(x, low), high)


def on_axis(values: Array, axis: int, rank: int) -> Array:
    """A vector in a shape that lies along one axis of a tensor."""
    return values.reshape([1] * axis, values.size, [1] * (rank - axis - 1))


def sliced(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return x[(*[slice(None)] * x.axis(axis), slice(start, stop))]


def padded(x: Array, axis: int, before: int, after: int, fill: float = 0) -> Array:
    return pad(x, [(before, after), *[(0, 0)] * (x.ndim - x.axis(axis) - 1)], fill)


def ranked(name: str, x: Array, *ranks: int) -> Array:
    if x.ndim not in ranks:
        raise PopartError(f"needs {name} of rank {' or '.join(map(str, ranks))}, got {x.type}")
    return x


def at_least(name: str, value: int, least: int) -> int:
    if value < least:
        raise PopartError(f"needs {name} to be at least {least}, got {value}")
    return value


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
