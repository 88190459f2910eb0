"""Convolution, its transpose, and their relatives."""

from collections.abc import Sequence
from math import prod

from popart.array import Array, arange, contract, convolve, convolve_transposed, overlap_add, pad
from popart.plugin import PopartError, Shape, op
from popart.primitives import Convolution, window_counts
from popart_ops.common import at_least, on_axis, per_channel, ranked, shaped, widened
from popart_ops.onnx.sampling import interpolate, linear_taps, zero_outside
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


@op("DeformConv")
def deformable_conv(
    x: Array,
    weight: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    window = read_window(x.shape, _kernel(weight, kernel_shape), strides, dilations, pads, "")
    geometry = Convolution(
        x.shape, weight.shape, window.strides, window.dilations, window.pads, group
    )
    (batch, channels), counts, rank = x.shape[:2], geometry.output[2:], x.ndim - 2
    taps, places, planes = prod(window.sizes), prod(counts), batch * offset_group
    if channels % at_least("offset_group", offset_group, 1):
        raise PopartError(f"needs offset_group to divide {channels} channels, got {offset_group}")
    offset = shaped("an offset", widened(offset), batch, offset_group * taps * rank, *counts)
    offset = offset.reshape(planes, window.sizes, rank, counts).moveaxis(rank + 1, 0)
    neighbours = []
    for axis, moved in enumerate(offset):
        tap = arange(window.sizes[axis], moved.dtype) * window.dilations[axis]
        start = arange(counts[axis], moved.dtype) * window.strides[axis] - window.pads[axis][0]
        regular = on_axis(tap, axis, 2 * rank) + on_axis(start, rank + axis, 2 * rank)
        neighbours.append(zero_outside(linear_taps(regular + moved), x.shape[axis + 2]))
    images = widened(x).reshape(planes, channels // offset_group, x.shape[2:])
    samples = interpolate(images, neighbours)
    if mask is not None:
        mask = shaped("a mask", mask, batch, offset_group * taps, *counts)
        samples = samples * mask.reshape(planes, 1, window.sizes, counts)
    samples = samples.reshape(batch, group, channels // group, taps, places)
    filters = weight.reshape(group, len(weight) // group, channels // group, taps)
    y = contract(samples, "bgctp", filters, "gfct", "bgfp").reshape(geometry.output)
    return _biased(y, bias).astype(x.dtype)


@op("Col2Im")
def columns_to_image(
    x: Array,
    *,
    image_shape: Sequence[int],
    block_shape: Sequence[int],
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    window = read_window((1, 1, *image_shape), block_shape, strides, dilations, pads, "")
    extents = tuple(size + sum(each) for size, each in zip(image_shape, window.pads, strict=True))
    counts = window_counts(extents, window.sizes, window.strides, window.dilations)
    batch, rows, _ = ranked("an input", x, 3).shape
    taps = prod(window.sizes)
    leading = batch, -(-rows // taps)
    blocks = shaped("an input", x, batch, leading[1] * taps, prod(counts))
    blocks = blocks.reshape(leading, taps, prod(counts)).moveaxis(2, 3)
    blocks = blocks.reshape(leading, counts, window.sizes)
    image = overlap_add(blocks, (*leading, *extents), window.strides, window.dilations)
    return pad(image, [(-before, -after) for before, after in window.pads])
