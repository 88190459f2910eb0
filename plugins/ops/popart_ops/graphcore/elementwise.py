"""Ops on single elements."""

from enum import Enum

from popart import array
from popart.array import Array, asarray, pad, rint, stop_gradient, where, zeros
from popart.plugin import FLOAT16, INT32, is_float
from popart_ops.common import graphcore_op, ranked, shaped, single, widened
from popart_ops.onnx import activations
from popart_ops.onnx.binary import modulo

TensorRemapType = Enum("TensorRemapType", "FwdBwdReverse FwdBwd Fwd", start=0)


@graphcore_op("Scale", builder_name="scale")
def scaled(x: Array, *, scale: float) -> Array:
    return (x * scale).astype(x.dtype)


@graphcore_op("Detach", builder_name="detach")
def detach(x: Array) -> Array:
    return stop_gradient(x)


@graphcore_op("Nop", builder_name="nop")
def nop(x: Array) -> Array:
    return x


@graphcore_op("Gelu", builder_name="gelu")
def gelu(x: Array) -> Array:
    """Unlike ONNX's Gelu, this is the approximation by tanh."""
    return activations.gelu(x, approximate="tanh")


@graphcore_op("GeluErf", builder_name="geluerf")
def gelu_erf(x: Array) -> Array:
    return activations.gelu(x)


@graphcore_op("Swish", builder_name="swish")
def swish(x: Array) -> Array:
    return activations.swish(x)


@graphcore_op("Expm1", builder_name="expm1")
def expm1(x: Array) -> Array:
    return array.expm1(x)


@graphcore_op("Log1p", builder_name="log1p")
def log1p(x: Array) -> Array:
    return array.log1p(x)


@graphcore_op("TensorRemap", builder_name="tensorremap")
def tensor_remap(x: Array, *, remap_type: int = 0) -> Array:
    """Layouts are the compiler's choice, so this is a hint."""
    return x


@graphcore_op("ScaledAdd", builder_name="scaledadd")
def scaled_add(
    a: Array,
    b: Array,
    a_scale: Array | None = None,
    b_scale: Array | None = None,
    *,
    scale0: float = 1.0,
    scale1: float = 1.0,
) -> Array:
    first = scale0 if a_scale is None else single("the first scale", a_scale)
    second = scale1 if b_scale is None else single("the second scale", b_scale)
    return (a * first + b * second).astype(a.dtype)


@graphcore_op("Round", builder_name="round")
def round_away(x: Array) -> Array:
    """Unlike ONNX's Round, this takes a half away from zero."""
    nearest = rint(x)
    return stop_gradient(where(abs(x - nearest) == 0.5, x + array.sign(x) * 0.5, nearest))


@graphcore_op("NearbyInt", builder_name="nearbyint")
def round_to_even(x: Array) -> Array:
    return rint(x)


@graphcore_op("Atan2", builder_name="atan2")
def atan2(y: Array, x: Array) -> Array:
    return array.atan2(y, x)


@atan2.gradient
def atan2_grad(dz: Array, y: Array, x: Array) -> tuple[Array, Array]:
    """Zero at the origin, where there is no derivative."""
    square = x * x + y * y
    inverse = where(square == 0, 0, 1 / square)
    return array.chain(dz, x * inverse), array.chain(dz, -y * inverse)


@graphcore_op("Fmod", builder_name="fmod")
def fmod(a: Array, b: Array) -> Array:
    return modulo(a, b, fmod=1)


@graphcore_op("Remainder", builder_name="remainder")
def remainder(a: Array, b: Array) -> Array:
    return modulo(a, b)


@graphcore_op("IncrementMod", builder_name="incrementmod")
def increment_modulo(x: Array, *, increment: float, modulus: float) -> Array:
    return modulo(x + asarray(increment, x.dtype), asarray(modulus, x.dtype), fmod=1)


@graphcore_op("BitwiseNot", builder_name="bitwisenot")
def bitwise_not(x: Array) -> Array:
    return ~x


@graphcore_op("BitwiseAnd", builder_name="bitwiseand")
def bitwise_and(a: Array, b: Array) -> Array:
    return a & b


@graphcore_op("BitwiseOr", builder_name="bitwiseor")
def bitwise_or(a: Array, b: Array) -> Array:
    return a | b


@graphcore_op("BitwiseXor", builder_name="bitwisexor")
def bitwise_xor(a: Array, b: Array) -> Array:
    return a ^ b


@graphcore_op("BitwiseXnor", builder_name="bitwisexnor")
def bitwise_xnor(a: Array, b: Array) -> Array:
    return ~(a ^ b)


@graphcore_op("Bucketize", builder_name="bucketize")
def bucketize(x: Array, boundaries: Array, *, right: bool = False) -> Array:
    """A binary search, which puts NaN in the last bucket."""
    count = len(ranked("boundaries", boundaries, 1))
    low = zeros(x.shape, INT32)
    high = low + count
    for _ in range(count.bit_length()):
        middle = (low + high) >> 1
        boundary = array.take(boundaries, array.minimum(middle, count - 1))
        below = (boundary > x if right else boundary >= x) | (low == high)
        low, high = where(below, low, middle + 1), where(below, middle, high)
    return low


@graphcore_op("NormalizeImage", builder_name="normalize_image", settings=("offsets", "scales"))
def normalise_image(image: Array, offsets: Array, scales: Array, *, scale: float = 1.0) -> Array:
    """Three channels, which come last, gain a fourth of zeros."""
    shaped("an image", image, *image.shape[:-1], 3)
    y = (widened(image) * scale - shaped("offsets", offsets, 3)) * shaped("scales", scales, 3)
    return pad(y, [(0, 1)]).astype(image.dtype if is_float(image.dtype) else FLOAT16)
