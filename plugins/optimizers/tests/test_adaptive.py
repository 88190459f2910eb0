import numpy as np
import pytest

import popart

Mode = popart.AdaptiveMode
VARIANTS = [*((mode, False) for mode in Mode), (Mode.RMSProp, True), (Mode.CenteredRMSProp, True)]


def textbook(task, name, mode, is_l2, is_tf, rate, decay, alpha, momentum, eps):
    w, s, c, p = task.initial[name].astype(np.float64), float(is_tf), 0, 0
    for x in task.batches:
        g = task.gradient(name, w, x) + is_l2 * decay * w
        s = s + g**2 if mode is Mode.AdaGrad else alpha * s + (1 - alpha) * g**2
        if mode is Mode.AdaDelta:
            u = g * np.sqrt(c + eps) / np.sqrt(s + eps)
            c = alpha * c + (1 - alpha) * u**2
        else:
            c = alpha * c + (1 - alpha) * g if mode is Mode.CenteredRMSProp else 0
            u = g / (np.sqrt(s - c**2 + eps) if is_tf else np.sqrt(s - c**2) + eps)
        p = momentum * p + u
        w = w - (not is_l2) * rate * decay * w - rate * p
    return w


@pytest.mark.parametrize(("mode", "is_tf"), VARIANTS)
@pytest.mark.parametrize("decay", popart.WeightDecayMode)
@pytest.mark.parametrize("momentum", [0, 0.5])
def test_follows_the_equations(problem, mode, is_tf, decay, momentum):
    values = {
        "LearningRate": 0.02,
        "WeightDecay": 0.1,
        "Alpha": 0.8,
        "Momentum": momentum,
        "Eps": 0.01,
    }
    pairs = {f"default{key}": (value, not momentum) for key, value in values.items()}
    optimizer = popart.Adaptive(
        pairs | {"lossScaling": (8, True)}, mode, decay, rmsprop_tf_variant=is_tf
    )
    optimizer.insertSpecific("b", {"learningRate": (0.01, True)})
    task = problem(optimizer)
    task.train()
    variant = mode, decay.name == "L2Regularization", is_tf
    numbers = {"a": values.values(), "b": (values | {"LearningRate": 0.01}).values()}
    task.assert_weights({name: textbook(task, name, *variant, *numbers[name]) for name in "ab"})
    assert ("Accl3___a" in task.session.state_types) == bool(momentum)


def test_refuses_what_has_no_meaning():
    with pytest.raises(popart.popart_exception, match="needs an RMSProp mode, got AdaGrad"):
        popart.Adaptive({}, Mode.AdaGrad, rmsprop_tf_variant=True)
    with pytest.raises(popart.popart_exception, match="alpha must be at most 1"):
        popart.Adaptive({"defaultAlpha": (1.5, True)})
