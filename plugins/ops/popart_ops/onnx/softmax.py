"""Softmax and its relatives."""

from math import prod

from popart.array import Array, argmax, exp, log1p, positions, where
from popart.plugin import AnyOp, Output, op


@op("Softmax", since=13)
def softmax(x: Array, *, axis: int = -1) -> Array:
    weights = exp(x - x.max(axis, keepdims=True))
    return weights * (1 / weights.sum(axis, keepdims=True))


@softmax.gradient
def softmax_grad(dy: Array, y: Output, *, axis: int) -> Array:
    return y * (dy - (dy * y).sum(axis, keepdims=True))


@op("LogSoftmax", since=13)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    # The largest term is 1, and is left out of the sum so that it cannot swallow the others.
    peaks = shifted == 0
    ties = peaks.astype(x.dtype).sum(axis, keepdims=True) - 1
    return shifted - log1p(where(peaks, 0, exp(shifted)).sum(axis, keepdims=True) + ties)


@log_softmax.gradient
def log_softmax_grad(dy: Array, y: Output, *, axis: int) -> Array:
    return dy - exp(y) * dy.sum(axis, keepdims=True)


@op("Hardmax", since=13)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    return (positions(x, axis) == argmax(x, axis, keepdims=True)).astype(x.dtype)


def _over_trailing_axes(modern: AnyOp) -> AnyOp:
    """Until opset 13, these ops treat `axis` and all the axes after it as one."""

    def flattened(x: Array, *, axis: int = 1) -> Array:
        first = x.axis(axis)
        result: Array = modern(x.reshape(x.shape[:first], prod(x.shape[first:])))
        return result.reshape(x.shape)

    return op(modern.op_type)(flattened)


flattened_softmax = _over_trailing_axes(softmax)
flattened_log_softmax = _over_trailing_axes(log_softmax)
flattened_hardmax = _over_trailing_axes(hardmax)
