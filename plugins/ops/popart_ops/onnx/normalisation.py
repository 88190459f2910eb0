"""Normalisation layers, which differ mainly in the axes that they take statistics over."""

import math
from collections.abc import Callable, Sequence
from math import prod

from onnx import NodeProto

from popart.array import Array, broadcast_shapes, pad, sqrt, where, windows
from popart.plugin import NDArray, PopartError, Shape, op
from popart_ops.common import (
    at_least,
    channel_count,
    element_type,
    fitting,
    inner_op,
    per_channel,
    shaped,
)
from popart_ops.onnx.pooling import spatial_axes
from popart_ops.onnx.reductions import norm


def _moments(x: Array, axes: Shape) -> tuple[Array, Array]:
    # Two passes: the mean of squares less the squared mean cancels when the mean is large.
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean) ** 2).mean(axes, keepdims=True)


def _inverse_root(variance: Array, epsilon: float) -> Array:
    return 1 / sqrt(variance + epsilon)


def _standardised(x: Array, axes: Shape, epsilon: float, centred: bool) -> tuple[Array, Array]:
    """`x` with unit spread, and the factor that gave it that."""
    mean, variance = _moments(x, axes) if centred else (0, (x * x).mean(axes, keepdims=True))
    factor = _inverse_root(variance, epsilon)
    return (x - mean) * factor, factor


@inner_op("Normalise")
def _normalise(
    x: Array, scale: Array, bias: Array | None, *, axes: Shape, epsilon: float, centred: bool = True
) -> Array:
    y = _standardised(x, axes, epsilon, centred)[0] * scale
    return (y if bias is None else y + bias).astype(x.dtype)


@_normalise.gradient
def _normalise_grad(
    dy: Array,
    x: Array,
    scale: Array,
    bias: Array | None,
    *,
    axes: Shape,
    epsilon: float,
    centred: bool,
) -> tuple[Array, Array, Array]:
    unit, factor = _standardised(x, axes, epsilon, centred)
    # Where the scale and the bias are constant along the axes, the scale moves out of the two
    # sums, and they are then the gradients of those parameters as well.
    sizes = broadcast_shapes((1,) * x.ndim, scale.shape, () if bias is None else bias.shape)
    uniform = all(sizes[axis] == 1 for axis in axes)
    flow, factor = (dy, factor * scale) if uniform else (dy * scale, factor)
    along, total = (flow * unit).sum(axes, keepdims=True), flow.sum(axes, keepdims=True)
    share = 1 / max(prod(x.shape[axis] for axis in axes), 1)
    dx = (flow - (total * share if centred else 0) - unit * (along * share)) * factor
    return (dx, along, total) if uniform else (dx, dy * unit, dy)


_STATISTICS = ("mean", "variance")
_UPDATES = {1: "mean", 2: "variance"}


def _batch_normalise(
    x: Array, parameters: list[Array], epsilon: float, momentum: float, training: bool
) -> list[Array]:
    """The result; in training also the next running statistics, and then the batch's own."""
    shape = x.shape
    x = x.expand_dims(1) if x.ndim == 1 else x
    names = ("a scale", "a bias", "a mean", "a variance")
    scale, bias, mean, variance = map(per_channel, names, parameters, [x] * 4)
    if not training:
        y = (x - mean) * (scale * _inverse_root(variance, epsilon)) + bias
        return [y.astype(x.dtype).reshape(shape)]
    axes = (0, *spatial_axes(x))
    seen = [each.reshape(len(mean)) for each in _moments(x, axes)]
    running = [
        (old * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip(parameters[2:], seen, strict=True)
    ]
    return [_normalise(x, scale, bias, axes=axes, epsilon=epsilon).reshape(shape), *running, *seen]


@op("BatchNormalization", since=14, settings=_STATISTICS, updates=_UPDATES)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
) -> list[Array]:
    return _batch_normalise(x, [scale, bias, mean, variance], epsilon, momentum, training_mode)[:3]


@op("BatchNormalization", settings=_STATISTICS, updates=_UPDATES)
def batch_norm_by_outputs(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    num_outputs: int = 1,
    spatial: bool = True,
    is_test: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> list[Array]:
    """Until opset 14, a node is in training mode if it has outputs for the statistics."""
    parameters, training = [scale, bias, mean, variance], num_outputs > 1 and not is_test
    if spatial:
        return _batch_normalise(x, parameters, epsilon, momentum, training)
    # Each position has statistics of its own, as if it were a channel.
    features = prod(x.shape[1:])
    flat = [shaped("parameters", each, *x.shape[1:]).reshape(features) for each in parameters]
    y, *rest = _batch_normalise(x.reshape(len(x), features), flat, epsilon, momentum, training)
    return [y.reshape(x.shape), *(each.reshape(x.shape[1:]) for each in rest)]


@batch_norm.for_inference
@batch_norm_by_outputs.for_inference
def _use_running_statistics(node: NodeProto, constant: Callable[[NDArray], str]) -> None:
    del node.output[1:]
    for attribute in node.attribute:
        if attribute.name in ("training_mode", "is_test"):
            attribute.i = int(attribute.name == "is_test")


# Statistics are never computed in less than float32, so `stash_type` only types the outputs.
@op("LayerNormalization")
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    axes, dtype = tuple(range(x.axis(axis), x.ndim)), element_type(stash_type)
    bias = None if bias is None else fitting("a bias", bias, x)
    y = _normalise(x, fitting("a scale", scale, x), bias, axes=axes, epsilon=epsilon)
    mean, variance = _moments(x, axes)
    return y, mean.astype(dtype), _inverse_root(variance, epsilon).astype(dtype)


@op("RMSNormalization")
def rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    axes, scale = tuple(range(x.axis(axis), x.ndim)), fitting("a scale", scale, x)
    return _normalise(x, scale, None, axes=axes, epsilon=epsilon, centred=False).astype(scale.dtype)


@op("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    scale, bias = per_channel("a scale", scale, x), per_channel("a bias", bias, x)
    return _normalise(x, scale, bias, axes=spatial_axes(x), epsilon=epsilon)


@op("GroupNormalization")
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    channels = channel_count(x)
    if num_groups < 1 or channels % num_groups:
        raise PopartError(f"needs num_groups to divide {channels} channels, got {num_groups}")
    grouped = x.reshape(len(x), num_groups, channels // num_groups, x.shape[2:])
    # Until opset 21 there is a scale and a bias for each group, and since then for each channel.
    count = num_groups if scale.shape == (num_groups,) else channels
    scale, bias = (
        shaped(name, values, count).reshape(num_groups, count // num_groups, [1] * (x.ndim - 2))
        for name, values in (("a scale", scale), ("a bias", bias))
    )
    y = _normalise(grouped, scale, bias, axes=spatial_axes(grouped), epsilon=epsilon)
    return y.reshape(x.shape)


@op("MeanVarianceNormalization")
def mean_variance_norm(
    x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    chosen = x.axes(axes or None)
    centred = x - x.mean(chosen, keepdims=True)
    count = max(prod(x.shape[axis] for axis in chosen), 1)
    return centred / (norm(centred, axes=chosen, order=2) / math.sqrt(count) + epsilon)


@op("LpNormalization")
def lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    length = norm(x, axes=x.axes(axis), order=at_least("p", p, 1))
    return where(length == 0, 0, x / length)


@op("LRN")
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    channel_count(x)
    squares = pad((x * x).moveaxis(1, -1), [((at_least("size", size, 1) - 1) // 2, size // 2)])
    nearby = windows(squares, (size,), (1,), (1,)).sum(-1).moveaxis(-1, 1)
    return x * (bias + alpha / size * nearby) ** -beta
