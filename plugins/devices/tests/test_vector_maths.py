"""The generated transcendental functions against float64, over all of float32's range."""

import math

import numpy as np
import pytest

from popart import array as xp

SPECIAL = np.array(
    [
        0,
        1e-45,
        1e-39,
        1.2e-38,
        0.5,
        1,
        2,
        3,
        80,
        88.72,
        88.73,
        103.9,
        2.0**24,
        3.4e38,
        np.inf,
        np.nan,
    ],
    np.float32,
)
FUNCTIONS = {
    "exp": (np.exp, 2),
    "expm1": (np.expm1, 2),
    "log": (np.log, 2),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 3),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "erf": (np.vectorize(math.erf), 2),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
}


def samples(seed):
    random = np.random.default_rng(seed)
    any_bits = random.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    usual = [random.uniform(-limit, limit, 50_000) for limit in (1, 5, 110)]
    near_zeros_of_sine = np.arange(1, 3000) * np.pi / 2
    parts = [SPECIAL, -SPECIAL, any_bits[np.isfinite(any_bits)], *usual, near_zeros_of_sine]
    return np.concatenate(parts, dtype=np.float32)


def assert_within_ulps(got, exact, ulps):
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    errors = np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert errors.max() <= ulps


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_functions_of_one_argument(compiled, name, lanes):
    x, (exact, ulps) = samples(0), FUNCTIONS[name]
    [got] = compiled(lambda x: [getattr(xp, name)(x)], [x], lanes=lanes)(x)
    assert_within_ulps(got, exact(x.astype(np.float64)), ulps)


@np.errstate(all="ignore")
def test_power(compiled):
    special = np.concatenate([SPECIAL, -SPECIAL])
    grid = [each.ravel() for each in np.meshgrid(special, special)]
    x = np.concatenate([grid[0], samples(1), samples(2)])
    y = np.concatenate(
        [grid[1], np.random.default_rng(0).permutation(samples(3))[: len(samples(1))]]
    )
    y = np.resize(
        np.concatenate([y, np.arange(-9, 10, dtype=np.float32).repeat(len(x) // 30)]), len(x)
    )
    [got] = compiled(lambda x, y: [x**y], [x, y])(x, y)
    assert_within_ulps(got, np.float_power(x, y), 1)


@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_float64_is_as_accurate_as_the_c_library(compiled, name):
    x = samples(0)[::100].astype(np.float64)
    [got] = compiled(lambda x: [getattr(xp, name)(x)], [x])(x)
    np.testing.assert_allclose(got, FUNCTIONS[name][0](x), rtol=1e-15, atol=1e-300)
