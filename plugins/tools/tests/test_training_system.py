import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from torch.nn import functional

import popart
from popart_tools.cli import main

Error = popart.popart_exception


def options(micro_batches=1, replicas=1, **others):
    switches = {"enableGradientAccumulation": True, "enableReplicatedGraphs": True}
    counts = {"accumulationFactor": micro_batches, "replicatedGraphCount": replicas}
    return popart.SessionOptions(**switches, **counts, **others)


def squared(outputs, batch):
    return ((outputs["y"].sum(1) - batch["labels"]) ** 2).mean()


PIPELINE = {
    "virtualGraphMode": popart.VirtualGraphMode.Auto,
    "enablePipelining": True,
    "autoRecomputation": popart.RecomputationType.Pipeline,
}


@pytest.mark.parametrize("chosen", [options(4), options(1, 3), options(3, 2, **PIPELINE)])
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("loss", ["cross_entropy", squared])
def test_parts_are_weighed_by_their_examples(export, net, model, data, chosen, fixed, loss):
    if loss == "cross_entropy":
        data["labels"][[0, 1, 2, 3, 9]] = -100
    parts = chosen.accumulationFactor * chosen.replicatedGraphCount
    source = export(net, data["x"][: 12 // parts], fixed=True) if fixed else model
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": 4})
    split = popart.Trainer(source, loss, "sgd", 0.1, options=chosen, device=device)
    whole = popart.Trainer(model, loss, "sgd", 0.1)
    for trainer in split, whole:
        trainer.history = trainer.fit(data, 2, 12, data)
        trainer.history.append({"loss": trainer.step({k: x[:7] for k, x in data.items()})})
    for actual, expected in zip(split.history, whole.history, strict=True):
        assert actual == pytest.approx(expected, rel=1e-5)
    for name, expected in whole.weights.items():
        assert_allclose(split.weights[name], expected, 1e-5, 1e-6)


def test_a_micro_batch_that_fails_changes_nothing(noisy_model, data):
    trainer, untouched = (popart.Trainer(noisy_model, options=options(2)) for _ in range(2))
    with pytest.raises(Error, match=r"step 1: .*got 7"):
        trainer.step(data | {"labels": np.append(data["labels"][:-1], 7)})
    assert trainer.step(data) == untouched.step(data)
    assert_equal(trainer.weights, untouched.weights)


def test_clipping_and_a_schedule_match_pytorch(model, net, data):
    schedule = popart.Schedule("cosine", 0.1, steps=20)
    trainer = popart.Trainer(
        model, "cross_entropy", "adam", schedule, max_gradient_norm=0.2, weight_decay=0.1
    )
    peer = torch.optim.Adam(net.parameters(), 0.1, weight_decay=0.1)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(peer, 20)
    for _ in range(20):
        peer.zero_grad()
        functional.cross_entropy(
            net(torch.tensor(data["x"])), torch.tensor(data["labels"])
        ).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.2)
        peer.step(), rates.step(), trainer.step(data)
    for name, expected in net.named_parameters():
        assert_allclose(trainer.weights[name], expected.detach(), 1e-4, 1e-5)
    assert len(trainer._session._specialisations) == 1


def test_a_schedule_warms_up_and_stays_at_its_end():
    assert list(map(popart.Schedule("linear", 4, 6, 2), range(8))) == [2, 4, 4, 3, 2, 1, 0, 0]
    with pytest.raises(Error, match="did you mean 'cosine'"):
        popart.Schedule("cosin", 1, 5)


def test_a_named_optimizer_has_its_usual_rate(model):
    assert popart.Trainer(model, optimizer="adadelta").learning_rate == 1


@pytest.mark.parametrize(("name", "dtype"), [("float16", "f2"), ("bfloat16", ml_dtypes.bfloat16)])
def test_small_updates_of_half_precision_weights_add_up(parse, name, dtype):
    model = parse(f"({name}[N] x) => ({name}[N] y) {{ y = Mul(x, w) }}", {"w": np.ones(1, dtype)})
    trainer = popart.Trainer(model, "l1", "sgd", 2.0**-13)
    for _ in range(256):
        trainer.step({"x": [1], "labels": [0]})
    assert trainer.weights["w"].item() == 1 - 2.0**-5


@pytest.mark.parametrize(("scaling", "moves"), [(None, True), (2**14, True), (1, False)])
def test_float16_gradients_are_scaled_by_default(parse, scaling, moves):
    model = parse("(float16[N] x) => (float16[N] y) { y = Mul(x, w) }", {"w": np.ones(1, "f2")})

    def faint(outputs, batch):
        return outputs["y"].astype(np.float32).mean() * 2.0**-30

    trainer = popart.Trainer(model, faint, "sgd", 2.0**24, loss_scaling=scaling)
    for _ in range(10):
        trainer.step({"x": [1]})
    assert (trainer.weights["w"].item() < 0.99) == moves


RESUME = """
import numpy, popart
options = popart.SessionOptions(enableGradientAccumulation=True, accumulationFactor=2)
rate = popart.Schedule("cosine", 0.1, 12, 2)
trainer = popart.Trainer("model.onnx", learning_rate=rate, options=options)
trainer.load_checkpoint("state")
print(trainer.fit(dict(numpy.load("data.npz")), 3 - trainer.epochs, 6))
trainer.save("resumed.onnx")
"""


def test_training_that_stops_within_an_epoch_resumes_in_a_new_process(noisy_model, data, tmp_path):
    (tmp_path / "model.onnx").write_bytes(noisy_model)
    np.savez(tmp_path / "data.npz", **data)
    schedule = popart.Schedule("cosine", 0.1, 12, 2)

    def interrupted(step):
        if step == 7:
            raise KeyboardInterrupt
        return schedule(step)

    unbroken, stopped = (
        popart.Trainer(noisy_model, learning_rate=rate, options=options(2), seed=3)
        for rate in (schedule, interrupted)
    )
    history = unbroken.fit(data, 3, 6)
    unbroken.save(tmp_path / "unbroken.onnx")
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(data, 3, 6, checkpoint=tmp_path / "state", checkpoint_every=3)
    printed = subprocess.check_output([sys.executable, "-c", RESUME], cwd=tmp_path, text=True)
    assert printed.strip() == str(history[1:])
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "unbroken.onnx").read_bytes()

    unbroken.load_checkpoint(tmp_path / "state")
    assert (unbroken.steps, unbroken.epochs) == (6, 1)
    with pytest.warns(UserWarning, match="a new epoch starts: .* batches of 6.* batches of 8"):
        unbroken.fit(data, 1, 8)
    assert unbroken.steps == 9


def test_the_command_line_resumes_from_its_checkpoint(
    noisy_model, data, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(noisy_model)
    np.savez("data.npz", **data)
    line = "train model.onnx data.npz --batch-size 8 --accumulate 2 --recompute --warmup 2"
    line += " --max-gradient-norm 1"
    for ending in (
        "--epochs 3 -o unbroken.onnx",
        "--epochs 1 -o resumed.onnx --checkpoint state",
        "--epochs 3 -o resumed.onnx --checkpoint state --resume",
    ):
        assert main(f"{line} {ending}".split()) == 0
    assert "resuming from 'state' after 3 steps" in capsys.readouterr().out
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "unbroken.onnx").read_bytes()
