"""Random numbers as a pure function of the seed, the op, the micro-batch and the element.

They are a hash made of integer primitives, so every device gives the same ones, and they fuse.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod, tau

import numpy as np

from popart.array.array import Array
from popart.array.functions import arange, cos, log, sqrt
from popart.tensor_type import FLOAT32, INT32, UINT32, NDArray, Shape


def random_state(seed: int) -> NDArray:
    """The two halves of a 64-bit seed, and the number of micro-batches run since it was set."""
    return np.array([seed & 0xFFFFFFFF, (seed >> 32) & 0xFFFFFFFF, 0], UINT32)


def advance(state: Array) -> Array:
    return state + np.array([0, 0, 1], UINT32)


def _mix(x: Array) -> Array:
    # The multipliers and shifts of MurmurHash3's 32-bit finaliser.
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@dataclass(frozen=True, eq=False)
class Random:
    """An op's source of random numbers. An op gets one by annotating a keyword with this type."""

    state: Array
    stream: int

    def fork(self, number: int) -> Random:
        """An independent source, for an op that draws more than once."""
        return Random(self.state, (self.stream * 0x01000193 + number + 1) & 0xFFFFFFFF)

    def bits(self, shape: Shape) -> Array:
        low, high, count = self.state
        first = _mix(_mix(_mix(low + 0x9E3779B9) ^ self.stream) + count)
        second = _mix(_mix(_mix(high + 0x7F4A7C15) + self.stream) ^ first)
        return _mix(_mix(arange(prod(shape), UINT32) + first) ^ second).reshape(shape)

    def uniform(self, shape: Shape) -> Array:
        """float32 in [0, 1)."""
        return (self.bits(shape) >> 8).astype(INT32).astype(FLOAT32) * 2.0**-24

    def normal(self, shape: Shape) -> Array:
        """float32 with mean 0 and variance 1."""
        radius = sqrt(-2 * log(1 - self.fork(0).uniform(shape)))
        return radius * cos(tau * self.fork(1).uniform(shape))
