"""Ops that draw random numbers."""

import zlib
from collections.abc import Sequence

from popart.array import Array, Random, cumsum, exp, stop_gradient
from popart.plugin import DType, PopartError, op
from popart_ops.common import at_least, element_type, ranked, widened


def seeded(random: Random, seed: float | None) -> Random:
    """Nodes with equal seeds draw equal numbers, which still change from step to step."""
    return random if seed is None else Random(random.state, zlib.crc32(str(seed).encode()))


def _like(x: Array, dtype: int | None) -> DType:
    return x.dtype if dtype is None else element_type(dtype)


def _scaled(draws: Array, scale: float, shift: float, dtype: DType) -> Array:
    return (draws * scale + shift).astype(dtype)


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(at_least("each size", size, 0) for size in shape)


@op("RandomNormal")
def normal(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    random: Random,
) -> Array:
    return _scaled(seeded(random, seed).normal(_sizes(shape)), scale, mean, element_type(dtype))


@op("RandomNormalLike")
def normal_like(
    x: Array,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    random: Random,
) -> Array:
    return _scaled(seeded(random, seed).normal(x.shape), scale, mean, _like(x, dtype))


@op("RandomUniform")
def uniform(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    random: Random,
) -> Array:
    draws = seeded(random, seed).uniform(_sizes(shape))
    return _scaled(draws, high - low, low, element_type(dtype))


@op("RandomUniformLike")
def uniform_like(
    x: Array,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    random: Random,
) -> Array:
    return _scaled(seeded(random, seed).uniform(x.shape), high - low, low, _like(x, dtype))


@op("Bernoulli")
def bernoulli(
    x: Array, *, dtype: int | None = None, seed: float | None = None, random: Random
) -> Array:
    return (seeded(random, seed).uniform(x.shape) < widened(x)).astype(_like(x, dtype))


@op("Multinomial")
def multinomial(
    x: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, random: Random
) -> Array:
    logits = stop_gradient(widened(ranked("log-probabilities", x, 2)))
    if not logits.shape[1]:
        raise PopartError(f"needs at least one class, got {x.type}")
    totals = cumsum(exp(logits - logits.max(1, keepdims=True)), 1)[:, None]
    draws = seeded(random, seed).uniform((len(x), at_least("sample_size", sample_size, 0), 1))
    return (totals[..., :-1] <= draws * totals[..., -1:]).sum(2).astype(element_type(dtype))
