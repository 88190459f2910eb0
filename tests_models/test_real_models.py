"""Published and exported models, beside ONNX Runtime and PyTorch. Run with `make test-models`."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

import popart
from popart.plugin import GRADIENT, Anchor, OnnxModel, Plan, Session
from popart_tools.inspection import inspect_model
from tests_models import exports

every_export = pytest.mark.parametrize("export", exports.EXPORTS, ids=lambda each: each.name)
MINI_LM_SHAPES = (1, 7), (3, 16)


def onnx_runtime(path):
    session = onnxruntime.InferenceSession(str(path))
    return lambda inputs: session.run(None, inputs)[0]


def difference(label, actual, expected):
    """The largest error as a share of the largest value. `pytest -s` shows it."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error = float(abs(actual - expected).max() / abs(expected).max())
    print(f"\n{label} {list(actual.shape)}: {error:.1e}", end="")
    return error


def compare(label, path, batches, tolerance):
    model, peer = popart.Model(path), onnx_runtime(path)
    for inputs in batches:
        assert difference(label, model.run(inputs)[model.outputs[0]], peer(inputs)) < tolerance


def sentences(shape):
    ids = np.random.default_rng(0).integers(1000, 20000, shape)
    mask = np.ones(shape, np.int64)
    mask[1:, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def test_mini_lm_matches():
    compare("MiniLM", exports.mini_lm(), map(sentences, MINI_LM_SHAPES), 1e-4)


def test_quantised_mini_lm_matches():
    # A last bit can tip a rounding, so the yardstick is what quantising itself changes.
    path, inputs = exports.mini_lm("model_quantized.onnx"), sentences(MINI_LM_SHAPES[1])
    pair = onnx_runtime(path)(inputs), onnx_runtime(exports.mini_lm())(inputs)
    noise = difference("quantised against float", *pair)
    compare("quantised", path, map(sentences, MINI_LM_SHAPES), noise / 10)


def test_the_voice_matches():
    def speech(length):
        return {
            "input": np.random.default_rng(length).integers(3, 60, (1, length)),
            "input_lengths": np.array([length]),
            "scales": np.array([0, 1, 0], np.float32),
        }

    compare("voice", exports.voice(), map(speech, (9, 20)), 1e-3)


@every_export
def test_an_export_matches(export):
    batches = [{"x": export.example(shape)} for shape in export.shapes]
    compare(export.name, export.path(), batches, 1e-4)


def fine_tune(label, path, inputs, labels, saved, **settings):
    trainer = popart.Trainer(path, **settings)
    losses = [trainer.step({**inputs, "labels": labels}) for _ in range(6)]
    chosen = trainer.selection()
    print(f"\n{label}: {len(chosen.trained)} weights train, loss {np.round(losses, 3)}", end="")
    assert 0 <= losses[-1] < losses[0]
    original = OnnxModel.load(path).initializers
    for name, data in trainer.weights.items():
        assert np.array_equal(data, original[name]) == (name in chosen.frozen), name
    trainer.save(saved)
    ours = next(iter(trainer.predict(inputs).values()))
    assert difference(f"{label}, saved", ours, onnx_runtime(saved)(inputs)) < 1e-4
    return chosen


def pooled_error(outputs, batch):
    (hidden,) = outputs.values()
    return ((hidden.mean(1) - batch["labels"]) ** 2).mean()


def test_mini_lm_fine_tunes(tmp_path):
    inputs, labels = sentences((3, 16)), np.random.default_rng(0).standard_normal((3, 384), "f")
    path, saved = exports.mini_lm(), tmp_path / "tuned.onnx"
    chosen = fine_tune("MiniLM", path, inputs, labels, saved, loss=pooled_error)
    assert not chosen.frozen


@every_export
def test_an_export_fine_tunes(export, tmp_path):
    x, random, settings = export.example(export.shapes[0]), np.random.default_rng(0), {}
    labels = {
        "u-net": random.integers(4, size=(1, 16, 16)),
        "distilgpt2": np.roll(x, -1, 1),
        "whisper-encoder": random.standard_normal((1, 384), np.float32),
    }.get(export.name, np.array([7]))
    if export.name == "whisper-encoder":
        settings["loss"] = pooled_error
    saved = tmp_path / "tuned.onnx"
    chosen = fine_tune(export.name, export.path(), {"x": x}, labels, saved, **settings)
    kinds = {"a scalar", "a setting that is compiled in", "a sinusoidal or rotary table"}
    assert set(chosen.frozen.values()) <= kinds


def test_a_stored_causal_mask_does_not_move(tmp_path):
    """At fixed shapes the exporter folds GPT-2's mask into an initializer."""
    (symbolic,) = (each for each in exports.EXPORTS if each.name == "distilgpt2")
    export = replace(symbolic, name="distilgpt2-fixed", shapes=((1, 7), (1, 7)))
    x, saved = export.example((1, 7)), tmp_path / "tuned.onnx"
    chosen = fine_tune(export.name, export.path(), {"x": x}, np.roll(x, -1, 1), saved)
    assert "a mask" in chosen.frozen.values(), chosen.frozen
    run, other = onnx_runtime(saved), x.copy()
    other[:, -1] += 1
    np.testing.assert_array_equal(run({"x": x})[:, :-1], run({"x": other})[:, :-1])


@every_export
def test_gradients_match_pytorch(export):
    module, x = export.build().eval(), export.example(export.shapes[0])
    y = module(torch.from_numpy(x))
    weights = np.random.default_rng(0).standard_normal(y.shape, np.float32)
    (y * torch.from_numpy(weights)).sum().backward()
    parameters = dict(module.named_parameters(remove_duplicate=False))
    parameters.pop("model.embed_positions.weight", None)  # Whisper's sinusoids stay as they are.

    # Exactly PyTorch's parameters train, each once: GPT-2's embedding has two names there.
    path = export.path(folded=False)
    names = popart.Trainer(path, lambda outputs, _: outputs["y"].sum()).selection({"x": x}).trained
    assert sorted(id(parameters[x]) for x in names) == sorted(set(map(id, parameters.values())))
    if export.name == "distilgpt2":
        assert inspect_model(path).shared == {"model.lm_head.weight": 2}

    def add_loss(graph):
        graph.apply("Loss", lambda y: (y * weights).sum(), [graph.tensor("y")], outputs=["loss"])

    plan = Plan({GRADIENT + name: Anchor() for name in names}, extend=add_loss, loss="loss")
    found = Session(path).run(plan, {"x": x})
    expected = {name: parameters[name].grad.numpy() for name in names}
    # A key's bias shifts all scores alike, so its gradient is zero but for rounding.
    floor = np.median([abs(each).max() for each in expected.values()]) / 100
    error = max(
        abs(found[GRADIENT + name] - each).max() / max(abs(each).max(), floor)
        for name, each in expected.items()
    )
    print(f"\n{export.name}, the worst of {len(names)} gradients: {error:.1e}", end="")
    assert error < 1e-3
