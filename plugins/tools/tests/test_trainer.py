import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from torch import nn, optim
from torch.nn.functional import cross_entropy

import popart


def in_batches(data, size):
    starts = range(0, len(data["x"]), size)
    return [{name: x[start : start + size] for name, x in data.items()} for start in starts]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, optim.AdamW),
        ({"optimizer": "adam", "learning_rate": 0.01}, lambda p: optim.Adam(p, 0.01)),
        ({"optimizer": "sgd", "momentum": 0.9}, lambda p: optim.SGD(p, momentum=0.9)),
    ],
)
def test_optimizers_by_name(model, net, data, assert_follows, ours, theirs):
    trainer = popart.Trainer(model, **ours)
    assert_follows(trainer, net, cross_entropy, [data] * 4, theirs(net.parameters()))


def test_an_optimizer_object_and_a_changing_learning_rate(model, net, data, assert_follows):
    trainer = popart.Trainer(model, optimizer=popart.Adam({"defaultLearningRate": (0.02, True)}))
    theirs = optim.Adam(net.parameters(), 0.02, eps=1e-6)
    assert_follows(trainer, net, cross_entropy, [data] * 2, theirs)
    trainer.learning_rate = theirs.param_groups[0]["lr"] = 0.005
    assert_follows(trainer, net, cross_entropy, [data] * 2, theirs)
    assert (trainer.learning_rate, trainer.steps) == (0.005, 4)


def test_a_learning_rate_set_before_the_first_step(model, net, data, assert_follows):
    trainer = popart.Trainer(model, optimizer="sgd")
    trainer.learning_rate = 0.3
    assert_follows(trainer, net, cross_entropy, [data], optim.SGD(net.parameters(), 0.3))


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_fit_with_a_short_last_batch(export, net, data, assert_follows, fixed, batched):
    model = export(net, data["x"][:8], fixed=fixed)
    trainer, batches = popart.Trainer(model, "cross_entropy", "sgd", 0.1), in_batches(data, 8)
    if batched:
        history = trainer.fit(batches, 2, validation=batches)
    else:
        history = trainer.fit(data, 2, None if fixed else 8, validation=data, shuffle=False)
    losses = assert_follows(trainer, net, cross_entropy, batches * 2, step=False)
    logits = net(torch.tensor(data["x"])).detach()
    assert len(history) == 2
    assert history[1] == pytest.approx(
        {
            "loss": np.average(losses[3:], weights=[8, 8, 6]),
            "validation_loss": cross_entropy(logits, torch.tensor(data["labels"])).item(),
            "validation_accuracy": np.mean(logits.argmax(1).numpy() == data["labels"]),
        },
        rel=1e-5,
    )
    assert_allclose(trainer.predict(batches if batched else data)["y"], logits, atol=1e-5)


def test_evaluation_weighs_batches_by_the_labels_that_count(model, net, data):
    data["labels"][:10] = -100
    logits = net(torch.tensor(data["x"])).detach()
    expected = {
        "loss": cross_entropy(logits, torch.tensor(data["labels"])).item(),
        "accuracy": np.mean((logits.argmax(1).numpy() == data["labels"])[10:]),
    }
    assert popart.Trainer(model).evaluate(data, 8) == pytest.approx(expected, rel=1e-5)


def test_shuffling_follows_the_seed_and_shows_every_example_once(model, data):
    def fit(seed, rate):
        trainer = popart.Trainer(model, learning_rate=rate, seed=seed)
        return [epoch["loss"] for epoch in trainer.fit(data, 2, 8)]

    assert fit(0, 0.1) == fit(0, 0.1) != fit(1, 0.1)
    assert fit(0, 0) == pytest.approx([popart.Trainer(model).evaluate(data)["loss"]] * 2)


def test_fit_shows_progress_only_on_a_terminal(model, data, capfd, monkeypatch):
    trainer = popart.Trainer(model)
    trainer.fit(data)
    assert capfd.readouterr() == ("", "")
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    trainer.fit(data)
    assert "epoch 2" in capfd.readouterr().err


def test_a_loss_that_is_not_finite_stops_fit_and_spares_the_weights(model, data):
    data["x"][20, 0] = np.nan
    trainer, expected = popart.Trainer(model), popart.Trainer(model)
    expected.fit(in_batches(data, 8)[:2])
    with pytest.raises(popart.popart_exception, match=r"step 3: .*must be finite.*got nan"):
        trainer.fit(data, batch_size=8, shuffle=False)
    assert_equal(trainer.weights, expected.weights)


def last_label(data, value):
    return data | {"labels": np.append(data["labels"][1:], value)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, d: t.step({"x": d["x"]}), "missing input: needs 'labels'"),
        (lambda t, d: t.step({"labels": d["labels"]}), "missing input: needs 'x'"),
        (lambda t, d: t.step(d | {"x": d["x"].T}), r"'x' needs float32\[batch, 4\], got shape"),
        (lambda t, d: t.step(d | {"z": d["x"]}), "no input named 'z'"),
        (lambda t, d: t.step(last_label(d, 3)), "step 2: .*got 3"),
        (lambda t, d: t.step({k: x[:0] for k, x in d.items()}), "empty batch"),
        (lambda t, d: t.step(d["x"]), "needs arrays by name"),
        (lambda t, d: t.step([d["x"]] * 3), "a batch in order holds"),
        (lambda t, d: t.fit(last_label(d, 7), 1, 2, shuffle=False), "from 0 to 2, or -100, got 7"),
        (lambda t, d: t.fit(d, validation=last_label(d, 7)), "validation: .*got 7"),
        (lambda t, d: t.fit(d, validation={"x": d["x"]}), "validation: missing input"),
        (lambda t, d: t.fit(d | {"x": d["x"][1:]}), "21 in 'x', 22 in 'labels'"),
        (lambda t, d: t.fit(d, epochs=0), "epochs must be a whole number"),
        (lambda t, d: t.fit(d, batch_size=0), "batch_size must be a whole number"),
        (lambda t, d: t.fit(d["x"]), "arrays by name or an iterable of batches"),
        (lambda t, d: t.fit(iter([d]), epochs=2), "only once"),
        (lambda t, d: t.fit([d], batch_size=4), "batch_size is for arrays"),
        (lambda t, d: t.fit([]), "at least one batch"),
        (lambda t, d: setattr(t, "learning_rate", -1), "at least 0, got -1"),
    ],
)
def test_bad_input_changes_nothing(noisy_model, data, call, message):
    trainer, untouched = popart.Trainer(noisy_model), popart.Trainer(noisy_model)
    assert trainer.step(data) == untouched.step(data)
    with pytest.raises(popart.popart_exception, match=message):
        call(trainer, data)
    assert trainer.step(data) == untouched.step(data)
    assert_equal(trainer.weights, untouched.weights)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"source": b"PK\x03\x04 an archive"}, "not an ONNX model"),
        ({"loss": "crossentropy"}, "did you mean 'cross_entropy'"),
        ({"loss": "mse", "class_axis": 1}, "class_axis= is for cross_entropy"),
        ({"optimizer": "adamm"}, "did you mean .*'adam'"),
        ({"optimizer": optim.Adam}, "a name or an object"),
        ({"weight_decoy": 0.1}, "weight_decoy"),
        ({"learning_rate": float("nan")}, "finite number"),
        ({"device": "abacus"}, "no device plugin named 'abacus'"),
        ({"options": {"fast": True}}, "SessionOptions"),
        ({"options": popart.SessionOptions(compileEngine=False)}, "options: 'compileEngine'"),
    ],
)
def test_bad_arguments(model, keywords, message):
    with pytest.raises(popart.popart_exception, match=message):
        popart.Trainer(**{"source": model} | keywords)


def test_unknown_ops_are_listed_together(parse):
    model = parse("(float[2] x) => (float[2] y) { t = Frobnicate(x) y = com.acme.Twiddle(t) }")
    with pytest.raises(popart.popart_exception, match=r"'Frobnicate'.*'Twiddle'"):
        popart.Trainer(model)


def test_the_saved_model_is_pytorchs_in_evaluation_mode(export, data, assert_follows, tmp_path):
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    original = onnx.load_from_string(export(net, data["x"], training=True))
    original.metadata_props.add(key="licence", value="MIT")
    trainer = popart.Trainer(original, optimizer="sgd", learning_rate=0.1)
    # Exporting runs the model once, so the file's statistics have moved already.
    for name in ("running_mean", "running_var"):
        setattr(net[1], name, torch.tensor(trainer.weights[f"1.{name}"]))
    start = 0.9**3 * net[1].running_var
    assert_follows(trainer, net, cross_entropy, [data] * 3)
    trainer.save(path := tmp_path / "tuned.onnx")

    saved = onnx.load(path)
    onnx.checker.check_model(saved, full_check=True)
    for field in ("opset_import", "metadata_props"):
        assert getattr(saved, field) == getattr(original, field)
    assert (saved.graph.input, saved.graph.output) == (original.graph.input, original.graph.output)
    # ONNX keeps the biased variance of each batch, where PyTorch corrects it.
    net[1].running_var = start + (net[1].running_var - start) * 21 / 22
    expected = net.eval()(torch.tensor(data["x"])).detach()
    [theirs] = onnxruntime.InferenceSession(path).run(None, {"x": data["x"]})
    assert_allclose(theirs, expected, atol=1e-5)
    assert_allclose(trainer.predict(data)["y"], expected, atol=1e-5)


def test_validation_does_not_change_training(noisy_model, data):
    watched, unwatched = popart.Trainer(noisy_model), popart.Trainer(noisy_model)
    watched.fit(data, 2, validation=data)
    unwatched.fit(data, 2)
    assert_equal(watched.weights, unwatched.weights)
