"""The ops of the `ai.onnx` domain, a module for each family."""

from popart.plugin import AnyOp, Op, Transform, defined_in, hookimpl
from popart_ops.onnx import (
    activations,
    attention,
    binary,
    casts,
    convolution,
    creation,
    dropout,
    einsum,
    indexing,
    linear,
    losses,
    normalisation,
    ordering,
    packed,
    pooling,
    quantisation,
    random,
    recurrent,
    reductions,
    regions,
    resize,
    sampling,
    shapes,
    softmax,
    spectra,
    straight_through,
    unary,
)

_FAMILIES = (
    activations,
    attention,
    binary,
    casts,
    convolution,
    creation,
    dropout,
    einsum,
    indexing,
    linear,
    losses,
    normalisation,
    ordering,
    packed,
    pooling,
    quantisation,
    random,
    recurrent,
    reductions,
    regions,
    resize,
    sampling,
    shapes,
    softmax,
    spectra,
    straight_through,
    unary,
)


@hookimpl
def popart_ops() -> list[AnyOp]:
    return defined_in(Op, *_FAMILIES)


@hookimpl
def popart_transforms() -> list[Transform]:
    return defined_in(Transform, *_FAMILIES)
