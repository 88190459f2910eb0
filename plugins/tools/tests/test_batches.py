"""Data of other forms and sizes than the model's own, and losses over several outputs."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

import popart


def loader(data, size):
    return DataLoader(TensorDataset(*map(torch.from_numpy, data.values())), size)


@pytest.mark.parametrize(("fixed", "size"), [(1, 8), (3, 8), (8, 5), (None, 8)])
@pytest.mark.parametrize("form", ["arrays", "loader", "steps"])
def test_any_batch_size_trains_as_in_pytorch(export, net, data, assert_follows, fixed, size, form):
    model = export(net, data["x"][:fixed], fixed=bool(fixed))
    trainer = popart.Trainer(model, "cross_entropy", "sgd", 0.1, device="reference")
    batches = [{"x": x.numpy(), "labels": labels.numpy()} for x, labels in loader(data, size)]
    if form == "arrays":
        trainer.fit(data, 1, size, shuffle=False)
    elif form == "loader":
        trainer.fit(loader(data, size))
    assert_follows(trainer, net, cross_entropy, batches, step=form == "steps")
    logits = net(torch.tensor(data["x"])).detach()
    given = (data, size) if form == "arrays" else (loader(data, size),)
    assert_allclose(trainer.predict(*given)["y"], logits, atol=1e-5)
    loss = cross_entropy(logits, torch.tensor(data["labels"])).item()
    assert trainer.evaluate(*given)["loss"] == pytest.approx(loss, rel=1e-5)


def test_accumulating_for_a_fixed_size_resumes_exactly(export, net, data, tmp_path):
    model = export(net, data["x"][:1], fixed=True)
    first, second = popart.Trainer(model), popart.Trainer(model)
    first.fit(data, 1, 8, checkpoint=tmp_path / "state")
    second.load_checkpoint(tmp_path / "state")
    assert first.fit(data, 1, 8) == second.fit(data, 1, 8)
    assert first.history == second.history


def test_predicting_between_steps_leaves_dropout_alone(noisy_model, parse, data):
    # Unlike dropout, this op draws numbers in inference mode too.
    nodes = "{ noise = RandomNormalLike(x) noisy = Add(x, noise) y = MatMul(noisy, w) }"
    other = parse(f"(float[N, 4] x) => (float[N, 3] y) {nodes}", {"w": np.ones((4, 3), "f")})
    for model in (noisy_model, other):
        watched, alone = popart.Trainer(model), popart.Trainer(model)
        for _ in range(2):
            watched.predict(data)
            assert watched.step(data) == alone.step(data)


def test_fit_takes_an_input_that_is_a_shape(parse, data):
    nodes = "{ z = MatMul(x, w) y = Reshape(z, shape) }"
    weights = {"w": np.ones((4, 3), "f")}
    model = parse(f"(float[N, 4] x, int64[K] shape) => (float[N, 3] y) {nodes}", weights)
    batch = {"x": data["x"][:2], "shape": np.array([2, 3]), "labels": data["labels"][:2]}
    fitted, stepped = popart.Trainer(model), popart.Trainer(model)
    assert fitted.fit(batch, shuffle=False) == [{"loss": stepped.step(batch)}]
    assert_equal(fitted.weights, stepped.weights)


@pytest.mark.parametrize("size", ["N", 4])
def test_losses_over_several_outputs_add_up(parse, rng, data, size):
    nodes = "{ h = MatMul(x, u) kind = MatMul(h, v) angle = MatMul(h, w) }"
    shapes = {"u": (4, 5), "v": (5, 3), "w": (5, 1)}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    signature = f"(float[{size}, 4] x) => (float[{size}, 3] kind, float[{size}, 1] angle)"
    losses = {"kind": "cross_entropy", "angle": ("mse", 0.25)}
    trainer = popart.Trainer(parse(f"{signature} {nodes}", weights), losses, "sgd", 0.1)
    batch = {"x": data["x"], "kind": data["labels"], "angle": data["x"][:, 0]}

    u, v, w = (torch.tensor(x, requires_grad=True) for x in weights.values())
    x, kind, angle = map(torch.tensor, batch.values())
    loss = cross_entropy(x @ u @ v, kind) + 0.25 * mse_loss((x @ u @ w)[:, 0], angle)
    loss.backward()
    accuracy = ((x @ u @ v).argmax(1) == kind).double().mean().item()
    expected = {"loss": loss.item(), "kind_accuracy": accuracy}
    assert trainer.evaluate(batch) == pytest.approx(expected, rel=1e-5)
    assert trainer.fit(batch, 1, 22)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_allclose(trainer.weights["u"], (u - 0.1 * u.grad).detach(), atol=1e-5)
    with pytest.raises(popart.popart_exception, match=r"'kind'.*from 0 to 2"):
        trainer.fit(batch | {"kind": batch["kind"] + 1})
