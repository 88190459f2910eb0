import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from torch import nn
from torch.nn.functional import cross_entropy

import popart


class Tied(nn.Module):
    """Has a convolution, a Gemm, a MatMul behind a Transpose, and a table that is also a matrix."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(6, 4), nn.Linear(4, 5)
        self.conv, self.head = nn.Conv1d(3, 2, 2), nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.conv(self.mix(self.table(x)).tanh()).flatten(1)
        return self.head(hidden) @ self.table.weight.T


@pytest.fixture
def batch(rng):
    return {"x": rng.integers(6, size=(7, 3)), "labels": rng.integers(6, size=7)}


@pytest.mark.parametrize(
    ("targets", "adapted"),
    [(None, {"mix", "head"}), ("*.weight", {"mix", "head", "conv", "table"})],
)
def test_adapters_train_as_in_pytorch_and_merge_away(export, batch, targets, adapted, tmp_path):
    module = Tied()
    source = export(module, batch["x"])
    lora = popart.LoRA(2, alpha=6, targets=targets)
    trainer = popart.Trainer(source, "cross_entropy", "sgd", 0.3, lora=lora, train="head.bias")
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in trainer.weights.items()}
    factors = [f"{name}.weight.lora_{part}" for name in adapted for part in "ab"]
    optimizer = torch.optim.SGD([weights[name] for name in (*factors, "head.bias")], 0.3)

    def merged():
        result = {name: weights[name] for name, _ in module.named_parameters()}
        for name in (f"{each}.weight" for each in adapted):
            change = 3 * weights[f"{name}.lora_a"] @ weights[f"{name}.lora_b"]
            result[name] = result[name] + change.T.reshape(result[name].shape)
        return result

    for _ in range(4):
        optimizer.zero_grad()
        logits = torch.func.functional_call(module, merged(), torch.tensor(batch["x"]))
        (loss := cross_entropy(logits, torch.tensor(batch["labels"]))).backward()
        optimizer.step()
        assert trainer.step(batch) == pytest.approx(loss.item(), rel=1e-4)
    assert set(trainer.selection().trained) == {*factors, "head.bias"}

    trainer.save(tmp_path / "tuned.onnx")
    saved, expected = onnx.load(tmp_path / "tuned.onnx").graph, merged()
    assert saved.node == onnx.load_from_string(source).graph.node
    for tensor in saved.initializer:
        assert_allclose(
            onnx.numpy_helper.to_array(tensor), expected[tensor.name].detach(), atol=1e-4
        )
    [y] = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": batch["x"]})
    assert_allclose(trainer.predict(batch)["y"], y, atol=1e-4)


@pytest.mark.parametrize(
    "product", ["MatMul(x, w)", "Gemm<alpha = 2.0>(x, w)", "Gemm<transA = 1, transB = 1>(x, w)"]
)
def test_the_saved_model_computes_what_was_trained(parse, rng, product, tmp_path):
    x, w = rng.standard_normal((2, 3, 3), np.float32)
    model = parse(f"(float[3, 3] x) => (float[3, 3] y) {{ y = {product} }}", {"w": w})
    trainer = popart.Trainer(model, "mse", learning_rate=0.1, lora=1, device="reference")
    assert_equal(trainer.predict({"x": x}), popart.Model(model, "reference").run({"x": x}))
    trainer.fit({"x": x, "labels": x}, 3)
    trainer.save(tmp_path / "tuned.onnx")
    [y] = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": x})
    assert_allclose(trainer.predict({"x": x})["y"], y, atol=1e-5)
    change = onnx.numpy_helper.to_array(onnx.load(tmp_path / "tuned.onnx").graph.initializer[0]) - w
    assert np.linalg.matrix_rank(change, 1e-5) == 1


def test_a_checkpoint_holds_the_adapters(noisy_model, data, tmp_path):
    first, second = (popart.Trainer(noisy_model, lora=2, seed=seed) for seed in (1, 2))
    first.step(data)
    first.save_checkpoint(tmp_path / "state")
    second.load_checkpoint(tmp_path / "state")
    assert first.step(data) == second.step(data)
    second.save(tmp_path / "tuned.onnx")
    [y] = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": data["x"]})
    assert_allclose(first.predict(data)["y"], y, atol=1e-5)
    with pytest.raises(popart.popart_exception, match="another model"):
        popart.Trainer(noisy_model, lora=3).load_checkpoint(tmp_path / "state")


def test_having_nothing_to_adapt_is_an_error(model):
    with pytest.raises(popart.popart_exception, match="no weight to adapt"):
        popart.Trainer(model, lora=2, freeze="*.weight")
