"""Convolution and its transpose."""

from collections.abc import Sequence

from popart.array import Array, convolve, convolve_transposed, pad
from popart.plugin import PopartError, Shape, op
from popart.primitives import Convolution
from popart_ops.common import per_channel
from popart_ops.onnx.windowing import per_axis, read_window


def _kernel(weight: Array, declared: Sequence[int]) -> Shape:
    if declared and tuple(declared) != weight.shape[2:]:
        raise PopartError(f"needs a weight with a kernel of {list(declared)}, got {weight.type}")
    return weight.shape[2:]


def _biased(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + per_channel("a bias", bias, y)


@op("Conv")
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    group: int = 1,
) -> Array:
    window = read_window(x.shape, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    geometry = Convolution(
        x.shape, weight.shape, window.strides, window.dilations, window.pads_for(x.shape[2:]), group
    )
    return _biased(convolve(x, weight, geometry), bias)


@op("ConvTranspose")
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    window = read_window(x.shape, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    rank = len(window.sizes)
    extra = per_axis("output_padding", output_padding, rank, 0)
    wanted = per_axis("an output_shape", output_shape[-rank:], rank, 1)
    extents, crops, margins = [], [], []
    for axis, (size, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        reached = stride * (size - 1) + window.spans[axis]
        whole, before = reached + extra[axis], window.pads[axis][0]
        extent = whole - sum(window.pads[axis])
        if output_shape or window.keeps_size:
            extent = wanted[axis] if output_shape else size * stride
            before, _ = window.shared_out(max(whole - extent, 0))
        if extent < 1:
            raise PopartError(f"pads of {list(pads)} leave nothing of axis {axis + 2}")
        # No input reaches the last `beyond` outputs. Less than a stride of them is the remainder
        # that a convolution skips, which its transpose fills with zeros; more must be padded.
        beyond = before + extent - reached
        margin = min(beyond, extent) if beyond >= stride else 0
        extents.append(extent - margin)
        crops.append((before, max(-beyond, 0)))
        margins.append((0, margin))
    shape = (len(x), weight.shape[1] * group, *extents)
    geometry = Convolution(
        shape, weight.shape, window.strides, window.dilations, tuple(crops), group
    )
    return _biased(pad(convolve_transposed(x, weight, geometry), margins), bias)
