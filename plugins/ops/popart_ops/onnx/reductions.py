"""Reductions along axes."""

import math
from collections.abc import Callable, Sequence

from popart.array import Array, argmax, argmin, chain, exp, flip, log, sqrt, stop_gradient, where
from popart.plugin import AnyOp, Output, Shape, op
from popart_ops.common import inner_op
from popart_ops.onnx.unary import in_floats


def _reduction(op_type: str, function: Callable[[Array, Shape], Array]) -> AnyOp:
    """`function` keeps the reduced axes."""

    def reduce(
        x: Array,
        *,
        axes: Sequence[int] = (),
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Array:
        chosen = x.axes(axes if axes or noop_with_empty_axes else None)
        result = function(x, chosen)
        return result if keepdims else result.squeeze(chosen)

    return op(op_type)(reduce)


def _real_reduction(op_type: str, function: Callable[[Array, Shape], Array]) -> AnyOp:
    return _reduction(op_type, lambda x, axes: in_floats(lambda real: function(real, axes), x))


@inner_op("Norm")
def norm(x: Array, *, axes: Shape, order: float) -> Array:
    if order == 2:
        return sqrt((x * x).sum(axes, keepdims=True))
    return (abs(x) ** order).sum(axes, keepdims=True) ** (1 / order)


@norm.gradient
def _norm_grad(dy: Array, y: Output, x: Array, *, order: float) -> Array:
    # The norm has a corner at zero, where 0 is the subgradient that keeps training finite.
    ratio = x / y
    slope = ratio if order == 2 else where(x < 0, -1, 1) * abs(ratio) ** (order - 1)
    return chain(dy, where((x == 0) | (y == 0), 0, slope))


def _log_sum_exp(x: Array, axes: Shape) -> Array:
    peak = stop_gradient(x.max(axes, keepdims=True))
    shift = where(abs(peak) == math.inf, 0, peak)
    return log(exp(x - shift).sum(axes, keepdims=True)) + shift


reduce_sum = _reduction("ReduceSum", lambda x, axes: x.sum(axes, True))
reduce_product = _reduction("ReduceProd", lambda x, axes: x.prod(axes, True))
reduce_max = _reduction("ReduceMax", lambda x, axes: x.max(axes, True))
reduce_min = _reduction("ReduceMin", lambda x, axes: x.min(axes, True))
reduce_l1 = _reduction("ReduceL1", lambda x, axes: abs(x).sum(axes, True))
reduce_sum_square = _reduction("ReduceSumSquare", lambda x, axes: (x * x).sum(axes, True))
reduce_mean = _real_reduction("ReduceMean", lambda x, axes: x.mean(axes, True))
reduce_l2 = _real_reduction("ReduceL2", lambda x, axes: norm(x, axes=axes, order=2))
reduce_log_sum = _real_reduction("ReduceLogSum", lambda x, axes: log(x.sum(axes, True)))
reduce_log_sum_exp = _real_reduction("ReduceLogSumExp", _log_sum_exp)


def _search(op_type: str, first: Callable[[Array, int, bool], Array]) -> AnyOp:
    def search(
        x: Array, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Array:
        axis = x.axis(axis)
        if select_last_index:
            return x.shape[axis] - 1 - first(flip(x, axis), axis, keepdims)
        return first(x, axis, keepdims)

    return op(op_type)(search)


arg_max = _search("ArgMax", argmax)
arg_min = _search("ArgMin", argmin)
