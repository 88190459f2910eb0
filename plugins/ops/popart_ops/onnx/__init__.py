"""The ops of the `ai.onnx` domain, a module for each family."""

from popart.plugin import AnyOp, Op, Transform, defined_in, hookimpl
from popart_ops.onnx import (
    activations,
    binary,
    convolution,
    creation,
    dropout,
    indexing,
    linear,
    losses,
    normalisation,
    pooling,
    recurrent,
    reductions,
    shapes,
    softmax,
    unary,
)

_FAMILIES = (
    activations,
    binary,
    convolution,
    creation,
    dropout,
    indexing,
    linear,
    losses,
    normalisation,
    pooling,
    recurrent,
    reductions,
    shapes,
    softmax,
    unary,
)


@hookimpl
def popart_ops() -> list[AnyOp]:
    return defined_in(Op, *_FAMILIES)


@hookimpl
def popart_transforms() -> list[Transform]:
    return defined_in(Transform, *_FAMILIES)
