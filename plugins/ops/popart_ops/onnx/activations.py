"""Activation functions."""

import math

from popart import array
from popart.array import Array, chain, erf, exp, expm1, log1p, logistic, maximum, minimum, where
from popart.plugin import Output, op
from popart_ops.common import fitting, inner_op, one_of, per_channel, single
from popart_ops.onnx.unary import in_floats, unary

sigmoid = unary("Sigmoid", logistic)
tanh = unary("Tanh", array.tanh)


@op("Relu")
def relu(x: Array) -> Array:
    return maximum(x, 0)


@relu.gradient
def relu_grad(dy: Array, y: Output) -> Array:
    return where(y > 0, dy, 0)


@op("Clip", settings=("min", "max"))
def clip(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    x = x if min is None else maximum(x, single("min", min))
    return x if max is None else minimum(x, single("max", max))


@clip.gradient
def clip_grad(
    dy: Array, y: Output, min: Array | None, max: Array | None
) -> tuple[Array, Array | None, Array | None]:
    """A result that equals a bound came from that bound, so the input need not be kept."""
    by_min = by_max = None
    if max is not None:
        capped = y >= single("max", max)
        by_max, dy = where(capped, dy, 0).sum(), where(capped, 0, dy)
    if min is not None:
        raised = y <= single("min", min)
        by_min, dy = where(raised, dy, 0).sum(), where(raised, 0, dy)
    return dy, by_min, by_max


@op("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return where(x > 0, x, alpha * x)


@op("PRelu", since=7)
def parametric_relu(x: Array, slope: Array) -> Array:
    return where(x > 0, x, fitting("a slope", slope, x) * x)


@op("PRelu")
def channel_relu(x: Array, slope: Array) -> Array:
    """Until opset 7, a vector of slopes has one for each channel."""
    by_channel = slope.ndim == 1 and slope.shape == x.shape[1:2]
    return parametric_relu(x, per_channel("slopes", slope, x) if by_channel else slope)


@op("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return where(x > alpha, x, 0)


@op("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return where(x > 0, x, alpha * expm1(x))


@op("Selu")
def selu(
    x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Array:
    return gamma * elu(x, alpha=alpha)


@op("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return where(x > 0, x, alpha * expm1(x / alpha))


@op("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return clip(alpha * x + beta, array.asarray(0, x.dtype), array.asarray(1, x.dtype))


@op("HardSwish")
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@op("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * logistic(alpha * x)


@op("Softplus")
def softplus(x: Array) -> Array:
    return maximum(x, 0) + log1p(exp(-abs(x)))


@softplus.gradient
def softplus_grad(dy: Array, x: Array) -> Array:
    return chain(dy, logistic(x))


@op("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + abs(x))


@softsign.gradient
def softsign_grad(dy: Array, x: Array) -> Array:
    return chain(dy, 1 / (1 + abs(x)) ** 2)


@op("Mish")
def mish(x: Array) -> Array:
    return x * array.tanh(softplus(x))


@op("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return in_floats(lambda x: where(x < -lambd, x + bias, where(x > lambd, x - bias, 0)), x)


def _normal_distribution(x: Array) -> Array:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


@inner_op("ExactGelu")
def _exact_gelu(x: Array) -> Array:
    return x * _normal_distribution(x)


@_exact_gelu.gradient
def _exact_gelu_grad(dy: Array, x: Array) -> Array:
    density = exp(-0.5 * x * x) * (1 / math.sqrt(math.tau))
    return chain(dy, _normal_distribution(x) + x * density)


@op("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if one_of("approximate", approximate, ("none", "tanh")) == "none":
        return _exact_gelu(x)
    # (1 + tanh(u)) / 2 is logistic(2u), which does not cancel for negative inputs.
    return x * logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
