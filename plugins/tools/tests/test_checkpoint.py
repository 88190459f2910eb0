import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_equal

import popart


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.parametrize("epochs_before", [0, 2])
@pytest.mark.parametrize("used", [False, True])
def test_resuming_gives_the_same_bits(noisy_model, data, path, epochs_before, used):
    original, resumed = popart.Trainer(noisy_model, seed=5), popart.Trainer(noisy_model)
    if epochs_before:
        original.fit(data, epochs_before, 11)
    if used:
        resumed.step(data)
    original.save_checkpoint(path)
    resumed.load_checkpoint(path)
    resumed.save_checkpoint(path)
    resumed.load_checkpoint(path)
    assert resumed.steps == 2 * epochs_before
    assert resumed.fit(data, 2, 11) == original.fit(data, 2, 11)
    assert_equal(resumed.weights, original.weights)


def test_the_learning_rate_is_the_trainers_own(model, data, path):
    original, resumed = popart.Trainer(model), popart.Trainer(model, learning_rate=0)
    original.step(data)
    original.save_checkpoint(path)
    resumed.load_checkpoint(path)
    resumed.step(data)
    assert_equal(resumed.weights, original.weights)


@pytest.mark.parametrize(("name", "dtype"), [("float16", "f2"), ("bfloat16", ml_dtypes.bfloat16)])
def test_half_precision_weights(parse, path, name, dtype):
    graph = f"({name}[N] x) => ({name}[N] y) {{ y = Mul(x, w) }}"
    model, batch = parse(graph, {"w": np.ones(1, dtype)}), {"x": [1, 2], "labels": [0, 0]}
    original, resumed = (popart.Trainer(model, "mse", learning_rate=0.1) for _ in range(2))
    assert original.step(batch) == 2.5
    original.save_checkpoint(path)
    resumed.load_checkpoint(path)
    assert resumed.step(batch) == original.step(batch) < 2.5


def assert_refused(model, data, path, message):
    trainer, untouched = popart.Trainer(model), popart.Trainer(model)
    assert trainer.step(data) == untouched.step(data)
    with pytest.raises(popart.popart_exception, match=message):
        trainer.load_checkpoint(path)
    assert trainer.fit(data, 2) == untouched.fit(data, 2)
    assert_equal((trainer.weights, trainer.steps), (untouched.weights, 3))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optimizer": "adam"}, "needs the optimizer 'adamw', got 'adam'"),
        ({"freeze": "0.bias"}, "other weights frozen: .*0.bias"),
    ],
)
def test_another_set_up_is_refused(model, data, path, keywords, message):
    other = popart.Trainer(model, **keywords)
    other.fit(data, 3)
    other.save_checkpoint(path)
    assert_refused(model, data, path, message)


def test_another_model_is_refused(model, noisy_model, data, path):
    popart.Trainer(noisy_model).save_checkpoint(path)
    assert_refused(model, data, path, "another model")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-3], "cut short"),
        (lambda content: safetensors.numpy.save({"w": np.ones(2)}), "not a checkpoint"),
        (lambda content: content.replace(b'version\\": 1', b'version\\": 9'), "version 1, got 9"),
    ],
)
def test_other_files_are_refused(model, data, path, damage, message):
    assert_refused(model, data, path, "state.safetensors.*cannot be read")
    popart.Trainer(model).save_checkpoint(path)
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(model, data, path, message)
