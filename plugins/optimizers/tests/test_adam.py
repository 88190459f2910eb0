import numpy as np
import pytest

import popart
from popart.plugin import registry

VALUES = {"LearningRate": 0.05, "WeightDecay": 0.1, "Beta1": 0.8, "Beta2": 0.95, "Eps": 1e-2}
VALUES["MaxWeightNorm"] = 2.0  # Above the norm of one weight, and below that of the other.


def make(mode, decay=popart.WeightDecayMode.Decay, constant=True, scale=16, **keywords):
    pairs = {f"default{key}": (value, constant) for key, value in VALUES.items()}
    return popart.Adam(pairs | {"lossScaling": (scale, constant)}, mode, decay, **keywords)


def textbook(task, name, mode, decay):
    rate, weight_decay, beta1, beta2, eps, max_norm = VALUES.values()
    w, m, v = task.initial[name].astype(np.float64), 0, 0
    for t, x in enumerate(task.batches, 1):
        g = task.gradient(name, w, x) + (weight_decay * w if decay == "L2Regularization" else 0)
        m = beta1 * m + (1 - beta1) * g
        v = np.maximum(beta2 * v, abs(g)) if mode == "AdaMax" else beta2 * v + (1 - beta2) * g**2
        if mode == "AdaMax":
            u = m / (1 - beta1**t) / (v + eps)
        elif mode.endswith("NoBias"):
            u = m / (np.sqrt(v) + eps)
        else:
            u = m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps)
        u += weight_decay * w if decay == "Decay" else 0
        trust = min(np.linalg.norm(w), max_norm) / np.linalg.norm(u) if "Lamb" in mode else 1
        w = w - rate * trust * u
    return w


@pytest.mark.parametrize("mode", popart.AdamMode)
@pytest.mark.parametrize("decay", popart.WeightDecayMode)
@pytest.mark.parametrize("constant", [True, False])
def test_follows_the_equations(problem, mode, decay, constant):
    task = problem(make(mode, decay, constant))
    task.train()
    task.assert_weights({name: textbook(task, name, mode.name, decay.name) for name in "ab"})
    assert ("Step___a" in task.session.state_types) != mode.name.endswith("NoBias")


@pytest.mark.parametrize("mode", [popart.AdamMode.Adam, popart.AdamMode.AdaMax])
def test_scaled_state_follows_the_loss_scale(problem, mode):
    scaled, plain = (
        problem(make(mode, constant=False, scaled_optimizer_state=each)) for each in (True, False)
    )
    for scale, x in enumerate(scaled.batches, 1):
        optimizer = make(mode, constant=False, scale=scale, scaled_optimizer_state=True)
        scaled.session.update_optimizer(optimizer)
        scaled.step(x)
    scaled.assert_weights(plain.train())
    moments = [task.session.read("Accl1___a") for task in (scaled, plain)]
    np.testing.assert_allclose(moments[0] / 20, moments[1], rtol=1e-4, atol=1e-6)


def test_lamb_moves_a_weight_of_zeros(problem):
    task = problem(popart.Adam({}, popart.AdamMode.Lamb))
    task.session.write({"a": np.zeros((3, 7))})
    task.step(np.ones((3, 7), np.float32))
    np.testing.assert_allclose(task.session.read("a"), 0.1, rtol=1e-5)


def test_state_has_the_type_asked_for(problem):
    task = problem(popart.Adam({}, accl1_type=popart.DataType.FLOAT16))
    task.step(task.batches[0])
    types = task.session.state_types
    assert (types["Accl1___a"].dtype, types["Accl2___a"].dtype) == (np.float16, np.float32)


def test_defaults_and_getters():
    optimizer = popart.Adam({"maxWeightNorm": (3, True)})
    getters = "learningRates", "weightDecays", "beta1s", "beta2s", "epss", "maxWeightNorms"
    values = [getattr(optimizer, name)().getDefault().val() for name in getters]
    assert values == [0.1, 0, 0.9, 0.999, 1e-6, 3]


def test_refuses_bad_values():
    with pytest.raises(popart.popart_exception, match="eps must be finite and positive"):
        popart.Adam({"defaultEps": (0, True)})
    with pytest.raises(popart.popart_exception, match=r"needs a popart\.AdamMode, got 'Lamb'"):
        popart.Adam({}, mode="Lamb")


def test_lamb_by_name(problem):
    keys = "learning_rate", "weight_decay", "beta1", "beta2", "eps", "max_weight_norm"
    task = problem(registry.optimizer("lamb")(**dict(zip(keys, VALUES.values(), strict=True))))
    task.train()
    task.assert_weights({name: textbook(task, name, "Lamb", "Decay") for name in "ab"})
