import numpy as np
import pytest
import torch

from popart.plugin import Hyperparameter, PopartError, registry

NAMES = "SGD", "Adam", "AdamW", "Adamax", "RMSprop", "Adagrad", "Adadelta"
PEERS = {name.lower(): getattr(torch.optim, name) for name in NAMES}


def train_with_pytorch(task, name, rates=None, **keywords):
    weights = {k: torch.tensor(x.astype(np.float64)) for k, x in task.initial.items()}
    if "beta1" in keywords:
        keywords["betas"] = keywords.pop("beta1"), keywords.pop("beta2")
    if "learning_rate" in keywords:
        keywords["lr"] = keywords.pop("learning_rate")
    peer = PEERS[name](weights.values(), **keywords)
    for index, x in enumerate(task.batches):
        if rates:
            peer.param_groups[0]["lr"] = rates[index]
        for key, weight in weights.items():
            weight.grad = task.gradient(key, weight, torch.tensor(x))
        peer.step()
    return {key: weight.numpy() for key, weight in weights.items()}


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("sgd", {}),
        ("sgd", {"learning_rate": 0.1, "weight_decay": 0.1, "dampening": 0.5}),
        ("sgd", {"learning_rate": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("sgd", {"learning_rate": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("adam", {}),
        ("adam", {"learning_rate": 0.05, "weight_decay": 0.2, "eps": 1e-2}),
        ("adamw", {}),
        ("adamw", {"learning_rate": 0.05, "weight_decay": 0.2, "beta1": 0.0, "beta2": 0.9}),
        ("adamax", {}),
        ("adamax", {"learning_rate": 0.05, "weight_decay": 0.2, "eps": 1e-1}),
        ("rmsprop", {}),
        ("rmsprop", {"alpha": 0.8, "weight_decay": 0.2, "momentum": 0.5, "centered": True}),
        ("adagrad", {}),
        ("adagrad", {"learning_rate": 0.1, "weight_decay": 0.2, "eps": 1e-1}),
        ("adadelta", {}),
        ("adadelta", {"rho": 0.5, "weight_decay": 0.2, "eps": 1e-2}),
    ],
)
def test_matches_pytorch(problem, name, keywords):
    task = problem(registry.optimizer(name)(**keywords))
    task.train()
    task.assert_weights(train_with_pytorch(task, name, **keywords))


@pytest.mark.parametrize("name", PEERS)
def test_follows_a_schedule(problem, name):
    rates = np.linspace(0.1, 0, 20).tolist()
    rule = registry.optimizer(name)
    task = problem(rule(learning_rate=Hyperparameter(1.0, False)))
    for rate, x in zip(rates, task.batches, strict=True):
        task.session.update_optimizer(rule(learning_rate=Hyperparameter(rate, False)))
        task.step(x)
    task.assert_weights(train_with_pytorch(task, name, rates))


def test_epsilon_survives_half_precision(problem):
    task = problem(registry.optimizer("adam")(), np.float16)
    task.step(task.initial["a"])  # The gradient is zero, so the step is 0 / epsilon.
    np.testing.assert_array_equal(task.session.read("a"), task.initial["a"])
    assert task.session.read("Accl2___a").dtype == np.float32


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("adam", {"learning_rate": -1}, "learning_rate must be"),
        ("adam", {"learning_rate": float("nan")}, "got nan"),
        ("adamw", {"beta2": 1}, "beta2 must be below 1"),
        ("adamw", {"weight_decy": 1}, "did you mean 'weight_decay'"),
        ("sgd", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "dampening of 0"),
    ],
)
def test_refuses_bad_values(name, keywords, message):
    with pytest.raises(PopartError, match=message):
        registry.optimizer(name)(**keywords)
