import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import popart
from popart.plugin import PopartWarning, TensorType, Value
from popart_tools.tables import table_kind

GRAPH = """(float[N, 4] x) => (float[N, 4] y) {
    normal = BatchNormalization(x, body_scale, body_shift, body_mean, body_variance)
    warm = Mul(normal, temperature)
    masked = Add(warm, body_mask)
    soft = Softmax(masked)
    once = MatMul(soft, head_weight)
    twice = MatMul(once, head_weight)
    open = Greater(x, threshold)
    gated = Where(open, twice, once)
    y = Add(gated, head_bias)
}"""


@pytest.fixture
def model(parse, rng):
    vectors = ("body_scale", "body_shift", "body_mean", "body_variance", "threshold", "unused")
    weights = {name: rng.random(4, np.float32) + 0.5 for name in vectors}
    weights |= {"temperature": 2, "body_mask": [0, 0, 0, -1e4], "head_bias": [0]}
    return parse(GRAPH, weights | {"head_weight": rng.random((4, 4), np.float32)})


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, {"body_scale", "body_shift", "head_weight", "head_bias"}),
        ({"train": ["head_*"]}, {"head_weight", "head_bias"}),
        ({"train": "body_*"}, {"body_scale", "body_shift"}),
        ({"train": ["temp*", "body_mean"]}, {"temperature", "body_mean"}),
        ({"freeze": ["body_*"]}, {"head_weight", "head_bias"}),
        ({"train": ["head_*"], "freeze": ["*bias"]}, {"head_weight"}),
    ],
)
def test_exactly_the_listed_weights_change(model, data, keywords, expected):
    trainer = popart.Trainer(model, **keywords, loss="mse")
    before, listed = trainer.weights, trainer.selection()
    trainer.step(data | {"labels": data["x"]})
    assert {name for name, x in trainer.weights.items() if (x != before[name]).any()} == expected
    assert (set(listed.trained), set(listed.frozen)) == (expected, before.keys() - expected)
    assert trainer.selection() == listed


def test_reasons(model):
    assert popart.Trainer(model, freeze="head_bias").selection().frozen == {
        "body_mean": "a statistic or a setting of its op",
        "body_variance": "a statistic or a setting of its op",
        "temperature": "a scalar",
        "body_mask": "a mask",
        "threshold": "reaches the loss only through inputs that have no derivative",
        "unused": "does not reach the loss",
        "head_bias": "matches freeze='head_bias'",
    }


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"train": ["head_wieght"]}, "did you mean 'head_weight'"),
        ({"freeze": ["encoder.*"]}, "freeze=: there is no weight named 'encoder.*'"),
        ({"train": ["unused"]}, "cannot train 'unused': does not reach the loss"),
        ({"freeze": ["*"]}, "nothing to train"),
    ],
)
def test_requests_that_cannot_be_met(model, keywords, message):
    with pytest.raises(popart.popart_exception, match=message):
        popart.Trainer(model, **keywords).selection()


def test_a_weight_behind_an_op_with_no_gradient(parse):
    graph = """(float[N] x) => (float[N] y) {
        early = Mul(x, first)
        held = com.acme.DontTrain(early)
        y = Mul(held, second)
    }"""
    model, batch = parse(graph, {"first": [2], "second": [3]}), {"x": [1], "labels": [0]}
    trainer = popart.Trainer(model, "l1", "sgd", 0.5)
    with pytest.warns(PopartWarning, match="'first' is not trained: DontTrain"):
        trainer.step(batch)
    assert trainer.weights == {"first": 2, "second": 2}
    with pytest.raises(popart.popart_exception, match="cannot train 'first': DontTrain"):
        popart.Trainer(model, "l1", train=["first", "second"]).step(batch)


def kind_of(table):
    table = np.asarray(table)
    return table_kind(Value("table", TensorType.of(table)), table)


def angles(positions, width):
    return np.arange(positions)[:, None] * 10000 ** (-np.arange(0, width, 2) / width)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(8, 600), st.sampled_from([8, 16, 64, 384]), st.sampled_from(["f2", "f4"]))
def test_position_tables_are_told_from_learned_ones(positions, width, dtype):
    sines, cosines = np.sin(angles(positions, width)), np.cos(angles(positions, width))
    interleaved = np.stack([sines, cosines], -1).reshape(positions, width)
    padded = np.hstack([sines, cosines]) * (np.arange(positions) != 1)[:, None]
    rotary = np.hstack([cosines, cosines])[None, None]
    for table in (interleaved[:, None], interleaved.T, padded, rotary, sines):
        assert kind_of(table.astype(dtype)) == "a sinusoidal or rotary table"
    assert kind_of(angles(2, width)[1].astype(dtype)) == "a table of rotary frequencies"
    noise = np.random.default_rng(positions).standard_normal((positions, width))
    for table in (noise, 0.02 * noise, 0.7 * noise, 1 + 1e-3 * noise, interleaved + 0.1 * noise):
        assert kind_of(table.astype(dtype)) is None


@pytest.mark.parametrize(
    "table",
    [np.tri(6)[None, None], 1 - np.tri(6), np.triu(np.full((6, 6), -np.inf), 1), np.eye(4) * -100],
)
def test_masks(table):
    assert kind_of(table) == "a mask"


@pytest.mark.parametrize(
    "weight",
    [np.zeros((8, 8)), np.ones((8, 8)), np.eye(8), [[0, 0, 1, 1.0]] * 2, [1, 0, 0, 0, 1, 0.0]],
)
def test_weights_that_start_as_zeros_and_ones(weight):
    assert kind_of(weight) is None
