"""GGUF's block formats. A decoder maps `[blocks, bytes]` of int32 to each block's elements."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import ml_dtypes
import numpy as np
from onnx import TensorProto

from popart.array import Array, arange, asarray, concatenate, take
from popart.plugin import FLOAT32, INT32, PopartError, op
from popart_ops.common import element_type, one_of, shaped
from popart_ops.onnx.casts import bit_cast

_HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(FLOAT32)
_FLOAT4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(FLOAT32)
_NON_LINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32
)


def _half(blocks: Array, at: int) -> Array:
    return take(asarray(_HALVES), blocks[:, at : at + 1] | (blocks[:, at + 1 : at + 2] << 8))


def _signed(octets: Array) -> Array:
    return (octets ^ 128) - 128


def _fields(octets: Array, bits: int, run: int) -> Array:
    """Of each `run` of bytes, the lowest field of every byte, then the next field, and so on."""
    count, size = octets.shape
    shifts = (arange(8 // bits, INT32) * bits)[:, None]
    fields = (octets.reshape(count, size // run, 1, run) >> shifts) & ((1 << bits) - 1)
    return fields.reshape(count, size * 8 // bits)


def _scaled(levels: Array, scales: Array, shifts: Array | None = None) -> Array:
    """Each scale and shift serves an equal share of the block."""
    count, groups = scales.shape
    y = levels.reshape(count, groups, levels.shape[1] // groups).astype(FLOAT32) * scales[..., None]
    return y if shifts is None else y + shifts[..., None]


def _small_block(blocks: Array, bits: int, shifted: bool) -> Array:
    levels = _fields(blocks[:, -16:], 4, 16)
    if bits == 5:
        levels = levels | (_fields(blocks[:, -20:-16], 1, 1) << 4)
    if shifted:
        return _scaled(levels, _half(blocks, 0), _half(blocks, 2))
    return _scaled(levels - 2 ** (bits - 1), _half(blocks, 0))


def _q8(blocks: Array) -> Array:
    return _scaled(_signed(blocks[:, -32:]), _half(blocks, 0))


def _q2_k(blocks: Array) -> Array:
    packed = blocks[:, :16]
    scales, shifts = _half(blocks, 80) * (packed & 15), _half(blocks, 82) * (packed >> 4)
    return _scaled(_fields(blocks[:, 16:80], 2, 32), scales, -shifts)


def _q3_k(blocks: Array) -> Array:
    levels = _fields(blocks[:, 32:96], 2, 32) | (_fields(blocks[:, :32], 1, 32) << 2)
    scales = _fields(blocks[:, 96:104], 4, 8) | (_fields(blocks[:, 104:108], 2, 4) << 4)
    return _scaled(levels - 4, _half(blocks, 108) * (scales - 32))


def _q4_or_q5_k(blocks: Array, bits: int) -> Array:
    def six_bits(first: Array, low: Array) -> Array:
        return concatenate([first & 63, low | ((first >> 6) << 4)], 1)

    levels, shared = _fields(blocks[:, -128:], 4, 32), blocks[:, 12:16]
    if bits == 5:
        levels = levels | (_fields(blocks[:, 16:48], 1, 32) << 4)
    scales, shifts = six_bits(blocks[:, 4:8], shared & 15), six_bits(blocks[:, 8:12], shared >> 4)
    return _scaled(levels, _half(blocks, 0) * scales, -(_half(blocks, 2) * shifts))


def _q6_k(blocks: Array) -> Array:
    levels = _fields(blocks[:, :128], 4, 64) | (_fields(blocks[:, 128:192], 2, 32) << 4)
    return _scaled(levels - 32, _half(blocks, 208) * _signed(blocks[:, 192:208]))


def _q8_k(blocks: Array) -> Array:
    word = (blocks[:, :4] << (arange(4, INT32) * 8)).sum(1, keepdims=True)
    return _scaled(_signed(blocks[:, 4:260]), bit_cast(word, to=TensorProto.FLOAT))


def _iq4_nl(blocks: Array) -> Array:
    return _scaled(take(asarray(_NON_LINEAR), _fields(blocks[:, 2:], 4, 16)), _half(blocks, 0))


def _iq4_xs(blocks: Array) -> Array:
    scales = _fields(blocks[:, 4:8], 4, 1) | (_fields(blocks[:, 2:4], 2, 1) << 4)
    levels = take(asarray(_NON_LINEAR), _fields(blocks[:, 8:], 4, 16))
    return _scaled(levels, _half(blocks, 0) * (scales - 32))


def _tq1_0(blocks: Array) -> Array:
    def digits(start: int, stop: int, count: int) -> Array:
        moved = blocks[:, None, start:stop] * asarray(3 ** np.arange(count)[:, None], INT32)
        return (((moved & 255) * 3) >> 8).reshape(len(blocks), count * (stop - start))

    levels = concatenate([digits(0, 32, 5), digits(32, 48, 5), digits(48, 52, 4)], 1)
    return _scaled(levels - 1, _half(blocks, 52))


def _mxfp4(blocks: Array) -> Array:
    # The levels are doubled and the scales halved, so that the largest scale is finite.
    scales = take(asarray(2.0 ** np.arange(-128, 128), FLOAT32), blocks[:, :1])
    return _scaled(take(asarray(2 * _FLOAT4), _fields(blocks[:, 1:], 4, 16)), scales)


def _nvfp4(blocks: Array) -> Array:
    sizes = np.arange(128, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(FLOAT32)
    # The scales have no sign and no NaN: 127 stands for zero, and 255 for the number after 448.
    table = np.concatenate([np.nan_to_num(sizes), np.nan_to_num(sizes, nan=480)])
    levels = take(asarray(_FLOAT4), _fields(blocks[:, 4:], 4, 8))
    return _scaled(levels, take(asarray(table), blocks[:, :4]))


# Each format's elements and bytes in a block, and its decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[Array], Array]]] = {
    "gguf:q1_0": (128, 18, lambda x: _scaled(2 * _fields(x[:, 2:], 1, 1) - 1, _half(x, 0))),
    "gguf:q2_0": (64, 18, lambda x: _scaled(_fields(x[:, 2:], 2, 1) - 1, _half(x, 0))),
    "gguf:q4_0": (32, 18, partial(_small_block, bits=4, shifted=False)),
    "gguf:q4_1": (32, 20, partial(_small_block, bits=4, shifted=True)),
    "gguf:q5_0": (32, 22, partial(_small_block, bits=5, shifted=False)),
    "gguf:q5_1": (32, 24, partial(_small_block, bits=5, shifted=True)),
    "gguf:q8_0": (32, 34, _q8),
    "gguf:q8_1": (32, 36, _q8),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_or_q5_k, bits=4)),
    "gguf:q5_k": (256, 176, partial(_q4_or_q5_k, bits=5)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, _q8_k),
    "gguf:iq4_nl": (32, 18, _iq4_nl),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda x: _scaled(_fields(x[:, :64], 2, 32) - 1, _half(x, 64))),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@op("DequantizePacked")
def dequantise_packed(
    x: Array, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Array:
    elements, size, decode = _FORMATS[one_of("format", format, _FORMATS)]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise PopartError(f"needs a shape whose last size {elements} divides, got {list(shape)}")
    count = prod(shape) // elements
    blocks = shaped("bytes", x, count * size).reshape(count, size).astype(INT32)
    return decode(blocks).reshape(shape).astype(element_type(output_dtype))
