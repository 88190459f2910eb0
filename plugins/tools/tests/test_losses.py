import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import popart


class Ending(nn.Module):
    """Gives PyTorch the logits, and puts `last` after them in the exported file."""

    def __init__(self, body, last):
        super().__init__()
        self.body, self.last = body, last

    def forward(self, x):
        return self.last(self.body(x)) if torch.onnx.is_in_onnx_export() else self.body(x)


def sgd(model, loss, **keywords):
    return popart.Trainer(model, loss, "sgd", 0.1, **keywords)


@pytest.mark.parametrize(
    ("loss", "oracle"),
    [
        ("mse", functional.mse_loss),
        ("l1", functional.l1_loss),
        ("binary_cross_entropy", functional.binary_cross_entropy_with_logits),
    ],
)
def test_elementwise_losses(model, net, data, rng, assert_follows, loss, oracle):
    batch = data | {"labels": rng.random((22, 3), np.float32)}
    assert_follows(sgd(model, loss), net, oracle, [batch] * 3)


def test_cross_entropy_leaves_ignored_labels_out(model, net, data, assert_follows):
    data["labels"][::3] = -100
    assert_follows(sgd(model, "cross_entropy"), net, functional.cross_entropy, [data] * 3)


def test_binary_cross_entropy_leaves_ignored_labels_out(model, net, data, rng, assert_follows):
    def oracle(logits, labels):
        kept = labels != -100
        return functional.binary_cross_entropy_with_logits(logits[kept], labels[kept].float())

    batch = data | {"labels": rng.choice([0, 1, -100], (22, 3))}
    assert_follows(sgd(model, "binary_cross_entropy"), net, oracle, [batch] * 2)


def test_a_batch_of_only_ignored_labels_has_no_gradient(model, data):
    trainer = sgd(model, "cross_entropy")
    before = trainer.weights
    assert trainer.step(data | {"labels": np.full(22, -100)}) == 0
    np.testing.assert_equal(trainer.weights, before)


@pytest.mark.parametrize(
    "stored",
    [np.uint8, np.int32, np.float64, list, lambda labels: labels[:, None], torch.tensor],
)
def test_labels_as_users_store_them(model, net, data, stored):
    expected = functional.cross_entropy(net(torch.tensor(data["x"])), torch.tensor(data["labels"]))
    loss = sgd(model, "cross_entropy").step(data | {"labels": stored(data["labels"])})
    assert loss == pytest.approx(expected.item(), rel=1e-5)


@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(st.lists(st.integers(2, 5), min_size=2, max_size=4), st.data())
def test_cross_entropy_along_any_axis(shape, draws):
    axis = draws.draw(st.integers(1, len(shape) - 1))
    rng = np.random.default_rng(shape)
    logits = (rng.standard_normal(shape) * draws.draw(st.sampled_from([1, 300]))).astype("f")
    labels = rng.integers(shape[axis], size=shape[:axis] + shape[axis + 1 :])
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", shape, "x")
    w = builder.addInitializedInputTensor(logits, "w")
    builder.addOutputTensor(builder.aiOnnx.add([x, w]))
    trainer = sgd(builder.getModelProto(), "cross_entropy", class_axis=axis - len(shape))
    weight = torch.tensor(logits, requires_grad=True)
    expected = functional.cross_entropy(weight.movedim(axis, 1), torch.tensor(labels))
    expected.backward()
    loss = trainer.step({x: np.zeros(shape), "labels": labels})
    assert loss == pytest.approx(expected.item(), rel=1e-5, abs=1e-6)
    np.testing.assert_allclose(trainer.weights[w], logits - 0.1 * weight.grad.numpy(), rtol=1e-5)


def test_the_class_axis_is_inferred_or_asked_for(export, rng, assert_follows):
    net, x = nn.Linear(4, 3), rng.standard_normal((2, 5, 4), np.float32)
    model = export(net, x)
    for axis, labels in {1: rng.integers(5, size=(2, 3)), 2: rng.integers(3, size=(2, 5))}.items():
        assert_follows(
            sgd(export(net, x), "cross_entropy"),
            net,
            lambda y, labels, axis=axis: functional.cross_entropy(y.movedim(axis, 1), labels),
            [{"x": x, "labels": labels}],
        )
    model = export(net, x[:, :3])
    with pytest.raises(popart.popart_exception, match=r"axes \[1, 2\].*class_axis="):
        sgd(model, "cross_entropy").step({"x": x[:, :3], "labels": np.zeros((2, 3), int)})


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    "last",
    [
        lambda y: y.softmax(1),
        lambda y: y.log_softmax(1),
        lambda y: y.softmax(1).log(),
        lambda y: y.permute(0, 2, 1).softmax(2).permute(0, 2, 1),
    ],
)
def test_a_final_softmax_is_looked_through(export, rng, assert_follows, last, opset):
    net = Ending(nn.Linear(4, 5), last)
    # So large that the softmax itself underflows to zero.
    batch = {"x": 300 * rng.standard_normal((2, 3, 4), "f"), "labels": rng.integers(3, size=(2, 5))}
    trainer = sgd(export(net, batch["x"], opset=opset), "cross_entropy")
    assert_follows(trainer, net, functional.cross_entropy, [batch])


@pytest.mark.parametrize("last", [torch.sigmoid, lambda y: y.sigmoid().reshape(-1)])
def test_a_final_sigmoid_is_looked_through(export, data, assert_follows, last):
    def oracle(logits, labels):
        return functional.binary_cross_entropy_with_logits(logits[:, 0], labels.float())

    net, batch = Ending(nn.Linear(4, 1), last), {"x": 99 * data["x"], "labels": data["labels"] > 0}
    assert_follows(sgd(export(net, data["x"]), "binary_cross_entropy"), net, oracle, [batch])


def test_regression_reads_the_output_itself(export, data, assert_follows):
    net = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    trainer = sgd(export(net, data["x"]), "mse")
    batch = data | {"labels": data["x"][:, 0]}
    assert_follows(trainer, net, lambda y, labels: ((y[:, 0] - labels) ** 2).mean(), [batch] * 2)


def test_a_softmax_that_does_not_suit_the_loss_is_refused(export, net, data):
    model = export(Ending(net, lambda y: y.softmax(0)), data["x"])
    with pytest.raises(popart.popart_exception, match="normalises along another"):
        sgd(model, "cross_entropy").step(data)
    with pytest.raises(popart.popart_exception, match="calls for cross_entropy"):
        sgd(model, "binary_cross_entropy").step(data | {"labels": np.ones((22, 3))})


@pytest.mark.parametrize(
    ("loss", "labels", "message"),
    [
        ("cross_entropy", np.full(22, 3), "from 0 to 2, or -100, got 3"),
        ("cross_entropy", np.full(22, -1), "got -1"),
        ("cross_entropy", np.full(22, 2**32), "got 4294967296"),
        ("cross_entropy", np.full(22, 0.5), "got 0.5"),
        ("cross_entropy", np.full(22, np.nan), "class numbers.*got nan"),
        ("cross_entropy", np.zeros((22, 3)), "not one-hot"),
        ("cross_entropy", np.zeros(21, int), r"\[22, 3\] less its class axis, got \[21\]"),
        ("cross_entropy", np.full(22, "cat"), "needs an array of numbers"),
        ("binary_cross_entropy", np.full((22, 3), 2), "from 0 to 1, or -100, got 2"),
        ("mse", np.zeros(22), r"shape \[22, 3\], got \[22\]"),
        ("mse", np.zeros((22, 1)), r"got \[22, 1\]"),
        ("l1", np.zeros((1, 3)), r"got \[1, 3\]"),
        ("l1", np.full((22, 3), np.inf), "'labels' needs finite numbers, got inf"),
    ],
)
def test_bad_labels_write_no_weight(model, data, loss, labels, message):
    trainer = sgd(model, loss)
    before = trainer.weights
    with pytest.raises(popart.popart_exception, match=message):
        trainer.step(data | {"labels": labels})
    np.testing.assert_equal((trainer.weights, trainer.steps), (before, 0))


def test_a_function_as_the_loss(model, net, data, assert_follows):
    def quartic(y, labels):
        return ((y[:, 0] - labels) ** 4).mean()

    trainer = sgd(model, lambda outputs, batch: quartic(outputs["y"], batch["labels"]))
    assert_follows(trainer, net, quartic, [data | {"labels": data["x"][:, 1] / 4}] * 3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda outputs, batch: outputs["y"], r"one traced floating-point number.*\[22, 3\]"),
        (lambda outputs, batch: 1.0, "got 1.0"),
        (lambda outputs, batch: batch["target"], "KeyError: 'target'"),
    ],
)
def test_a_faulty_loss_function(model, data, function, message):
    with pytest.raises(popart.popart_exception, match=message):
        sgd(model, function).step(data)


TWO_OUTPUTS = """(float[2] x) => (float[2] y, float cost, int64 best) {
    y = Mul(x, w)
    cost = ReduceSum <keepdims = 0> (y)
    best = Size(y)
}"""


def test_a_tensor_as_the_loss(parse):
    trainer = sgd(parse(TWO_OUTPUTS, {"w": [1, 2]}), "cost")
    assert trainer.step({"x": [3, 4]}) == 11
    np.testing.assert_allclose(trainer.weights["w"], [0.7, 1.6])
    with pytest.raises(popart.popart_exception, match=r"exactly 2 examples.*got 3"):
        trainer.evaluate({"x": [1, 2, 3]})


def test_several_float_outputs_need_a_choice(parse):
    model = parse(TWO_OUTPUTS, {"w": [1, 2]})
    with pytest.raises(popart.popart_exception, match="among 'y', 'cost' with output="):
        sgd(model, "mse")
    assert sgd(model, "mse", output="y").step({"x": [3, 4], "labels": [1, 4]}) == 10


def test_an_output_may_be_named_like_the_labels(parse):
    graph = "(float[N] x) => (float[N] labels) { labels = Mul(x, w) }"
    trainer = sgd(parse(graph, {"w": [2]}), "mse")
    data = {"x": [1, 2], "labels": [0, 0]}
    assert trainer.evaluate(data) == {"loss": 10}
    assert trainer.fit(data) == [{"loss": 10}]
    assert trainer.step(data) == 2.5
    np.testing.assert_allclose(trainer.predict(data)["labels"], [0.5, 1])
