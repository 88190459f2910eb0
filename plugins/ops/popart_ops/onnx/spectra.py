"""Fourier transforms, and the windows and filter banks that go with them."""

from __future__ import annotations

from collections.abc import Callable
from math import isqrt

import numpy as np

from popart.array import Array, asarray, concatenate, flip, stack, windows, zeros_like
from popart.plugin import AnyOp, NDArray, PopartError, op
from popart_ops.common import at_least, element_type, padded, ranked, shaped, widened

# The real part, and the imaginary part unless that is zero.
Complex = list[Array]

# Up to this length, one matrix product is faster than several smaller ones.
_DIRECT = 128


def _roots(powers: NDArray, order: int) -> NDArray:
    roots: NDArray = np.exp(-2j * np.pi * (powers % order) / order)
    return roots


def _product(z: Complex, factors: NDArray, times: Callable[[Array, Array], Array]) -> Complex:
    real, imaginary = (asarray(part.astype(z[0].dtype)) for part in (factors.real, factors.imag))
    if len(z) == 1:
        return [times(z[0], real), times(z[0], imaginary)]
    return [times(z[0], real) - times(z[1], imaginary), times(z[0], imaginary) + times(z[1], real)]


def _transform(z: Complex, count: int) -> Complex:
    """The first `count` frequencies, along the last axis."""
    *batch, length = z[0].shape
    if length <= _DIRECT:
        matrix = _roots(np.outer(np.arange(length), np.arange(count)), length)
        return _product(z, matrix, Array.__matmul__)
    rows = next(each for each in range(isqrt(length), 0, -1) if length % each == 0)
    if rows == 1:
        return _chirp_transform(z, count)
    # Cooley and Tukey: transform the columns of a table, turn each element, transform the rows.
    columns = length // rows
    z = _transform([x.reshape(batch, rows, columns).moveaxis(-1, -2) for x in z], rows)
    z = _product(z, _roots(np.outer(np.arange(columns), np.arange(rows)), length), Array.__mul__)
    needed = -(-count // rows)
    z = _transform([x.moveaxis(-1, -2) for x in z], needed)
    return [x.moveaxis(-1, -2).reshape(batch, needed * rows)[..., :count] for x in z]


def _chirp_transform(z: Complex, count: int) -> Complex:
    """Bluestein's way with a prime length: a convolution, done at a length that has factors."""
    length = z[0].shape[-1]
    size = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    z = [padded(x, -1, 0, size - length) for x in _product(z, chirp, Array.__mul__)]
    z = _product(_transform(z, size), np.fft.fft(kernel) / size, Array.__mul__)
    return _product(_transform(z[::-1], count)[::-1], chirp[:count], Array.__mul__)


def _parts(x: Array) -> Complex:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise PopartError(f"needs a signal whose last axis has one or two parts, got {x.type}")
    return list(widened(x).moveaxis(-1, 0))


def _forward(z: Complex, onesided: bool) -> Complex:
    length = z[0].shape[-1]
    return _transform(z, length // 2 + 1 if onesided else length)


def _inverse(z: Complex, length: int, onesided: bool) -> Complex:
    real, imaginary = z if len(z) == 2 else (z[0], zeros_like(z[0]))
    if onesided:
        mirrored = slice(1, (length + 1) // 2)
        real = concatenate([real, flip(real[..., mirrored], -1)], -1)
        imaginary = concatenate([imaginary, -flip(imaginary[..., mirrored], -1)], -1)
    # Swapping the parts before and after a transform reverses it.
    imaginary, real = _transform([imaginary, real], length)
    return [x / length for x in ([real] if onesided else [real, imaginary])]


@op("DFT", since=20)
def dft(
    x: Array,
    *,
    dft_length: int | None = None,
    axis: int = -2,
    inverse: bool = False,
    onesided: bool = False,
) -> Array:
    z, axis = _parts(x), x.axis(axis)
    if axis == x.ndim - 1:
        raise PopartError(f"needs an axis other than the last of {x.type}, which holds the parts")
    if onesided and len(z) != (2 if inverse else 1):
        kind = "a complex" if inverse else "a real"
        raise PopartError(f"needs {kind} input for a one-sided transform, got {x.type}")
    given, halved = x.shape[axis], inverse and onesided
    usual = 2 * (given - 1) if halved else given
    length = at_least("dft_length", usual if dft_length is None else dft_length, 1)
    missing = (length // 2 + 1 if halved else length) - given
    z = [padded(part.moveaxis(axis, -1), -1, 0, missing) for part in z]
    z = _inverse(z, length, onesided) if inverse else _forward(z, onesided)
    return stack([part.moveaxis(-1, axis) for part in z], -1).astype(x.dtype)


@op("DFT")
def dft_after_batch(
    x: Array,
    *,
    dft_length: int | None = None,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
) -> Array:
    """Until opset 20, the default axis is the one after the batch's."""
    return dft(x, dft_length=dft_length, axis=axis, inverse=inverse, onesided=onesided)


@op("STFT", settings=("window",))
def stft(
    signal: Array,
    window: Array | None = None,
    *,
    frame_step: int,
    frame_length: int | None = None,
    onesided: bool = True,
) -> Array:
    # PyTorch exports a real signal without the axis for its parts.
    z = _parts(signal[..., None] if ranked("a signal", signal, 2, 3).ndim == 2 else signal)
    if frame_length is None:
        frame_length = signal.shape[1] if window is None else window.size
    z = [windows(part, (frame_length,), (frame_step,), (1,)) for part in z]
    if window is not None:
        z = [part * shaped("a window", window, frame_length) for part in z]
    return stack(_forward(z, onesided), -1).astype(signal.dtype)


def _cosine_window(terms: tuple[float, ...], size: int, periodic: bool, code: int) -> Array:
    period = at_least("size", size, 0) if periodic else size - 1
    angles = 2 * np.pi * np.arange(size) / max(period, 1)
    return asarray(np.cos(np.outer(angles, np.arange(len(terms)))) @ terms).astype(
        element_type(code)
    )


def _window(op_type: str, *terms: float) -> AnyOp:
    def window(*, size: int, output_datatype: int = 1, periodic: bool = True) -> Array:
        return _cosine_window(terms, size, periodic, output_datatype)

    return op(op_type)(window)


hann_window = _window("HannWindow", 0.5, -0.5)
blackman_window = _window("BlackmanWindow", 0.42, -0.5, 0.08)
fixed_hamming_window = _window("HammingWindow", 25 / 46, -21 / 46)


@op("HammingWindow", since=29)
def hamming_window(
    *,
    size: int,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: bool = True,
) -> Array:
    return _cosine_window((alpha, -beta), size, periodic, output_datatype)


@op("MelWeightMatrix")
def mel_weights(
    *,
    num_mel_bins: int,
    dft_length: int,
    sample_rate: int,
    lower_edge_hertz: float,
    upper_edge_hertz: float,
    output_datatype: int = 1,
) -> Array:
    """Triangles whose corners are evenly spaced in mels, and then rounded down to whole bins."""
    if not 0 <= lower_edge_hertz <= upper_edge_hertz <= at_least("sample_rate", sample_rate, 1) / 2:
        raise PopartError(
            f"needs rising edges between 0 and half of {sample_rate} hertz, "
            f"got {lower_edge_hertz} and {upper_edge_hertz}"
        )
    low, high = np.log1p(np.array([lower_edge_hertz, upper_edge_hertz]) / 700)
    mels = np.linspace(low, high, at_least("num_mel_bins", num_mel_bins, 0) + 2, endpoint=False)
    corners = (at_least("dft_length", dft_length, 1) + 1) * 700 * np.expm1(mels) // sample_rate
    offsets = np.arange(dft_length // 2 + 1)[:, None] - corners[1:-1]
    widths = np.maximum(np.diff(corners), 1)
    weights = np.maximum(1 - abs(offsets) / np.where(offsets < 0, widths[:-1], widths[1:]), 0)
    return asarray(weights).astype(element_type(output_datatype))
