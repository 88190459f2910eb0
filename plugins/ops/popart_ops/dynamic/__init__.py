"""ONNX's ops that are more than a function of tensors with fixed shapes, and its training ops."""

from popart.plugin import AnyOp, Op, defined_in, hookimpl
from popart_ops.dynamic import control, images, selecting, sequences, text, training


@hookimpl
def popart_ops() -> list[AnyOp]:
    return defined_in(Op, control, images, selecting, sequences, text, training)
