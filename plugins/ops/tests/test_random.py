"""The distributions of the random ops. Each bound is some five standard errors wide."""

import numpy as np
import pytest

from popart.plugin import Anchor, Plan, Session

COUNT = 40_000
LIKE = [np.zeros(COUNT, np.float32)]


@pytest.mark.parametrize(
    ("suffix", "inputs", "shape"), [("", [], {"shape": [COUNT]}), ("Like", LIKE, {})]
)
def test_normal_and_uniform(one_node, device, suffix, inputs, shape):
    (y,) = one_node(f"RandomNormal{suffix}", inputs, {"mean": 3.0, "scale": 2.0, **shape}).run(
        device
    )
    np.testing.assert_allclose(np.quantile(y, [0.1587, 0.5, 0.8413]), [1, 3, 5], atol=0.08)
    attributes = {"low": -1.0, "high": 3.0, "dtype": 11, **shape}
    (y,) = one_node(f"RandomUniform{suffix}", inputs, attributes).run(device)
    assert y.dtype == np.float64
    assert -1 <= y.min() < y.max() < 3
    np.testing.assert_allclose(np.quantile(y, [0.25, 0.5, 0.75]), [0, 1, 2], atol=0.05)


def test_bernoulli(one_node, device):
    (y,) = one_node("Bernoulli", [np.tile(np.float32([0, 0.2, 1]), (COUNT, 1))]).run(device)
    assert y.mean(0).tolist() == [0, pytest.approx(0.2, abs=0.01), 1]


def test_multinomial(one_node, device):
    logits = np.float32([[-np.inf, 900, 900 + np.log(3), -np.inf], [0, 0, 0, 0]])
    (y,) = one_node("Multinomial", [logits], {"sample_size": COUNT}).run(device)
    shares = np.array([np.bincount(row, minlength=4) for row in y]) / COUNT
    assert (y.dtype, shares[0, 0], shares[0, 3]) == (np.int32, 0, 0)
    np.testing.assert_allclose(shares, [[0, 0.25, 0.75, 0], [0.25] * 4], atol=0.012)


def test_draws_follow_the_seed_and_change_with_each_run(one_node):
    def two_runs(seed):
        session = Session(one_node("RandomNormal", [], {"shape": [4], "seed": seed}).model)
        return [tuple(session.run(Plan({"y0": Anchor()}), {})["y0"]) for _ in range(2)]

    assert two_runs(1.0) == two_runs(1.0)
    assert len({*two_runs(1.0), *two_runs(2.0)}) == 4
