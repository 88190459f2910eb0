import numpy as np
import pytest

import popart
from popart.plugin import TensorType

VARIANTS = list(popart.SGDAccumulatorAndMomentum)
FULL = {"LearningRate": 0.1, "WeightDecay": 0.2, "Momentum": 0.8, "Dampening": 0.3}


def make(values, variant=VARIANTS[0], constant=True, **others):
    given = {f"default{key}": value for key, value in values.items()} | others
    pairs = {key: (value, constant) for key, value in given.items()}
    return popart.SGD(pairs, accumulatorAndMomentum=variant)


class Textbook:
    def __init__(self, task):
        self.task = task
        self.weights = {name: x.astype(np.float64) for name, x in task.initial.items()}
        self.velocities = dict.fromkeys(self.weights, 0)

    def step(self, x, values, nesterov=False, names="ab"):
        momentum = values.get("Momentum", 0)
        for name in names:
            w = self.weights[name]
            g = self.task.gradient(name, w, x) + values.get("WeightDecay", 0) * w
            v = momentum * self.velocities[name] + (1 - values.get("Dampening", 0)) * g
            self.velocities[name] = v
            self.weights[name] = w - values["LearningRate"] * (g + momentum * v if nesterov else v)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("values", "nesterov"),
    [
        (FULL | {"Momentum": 0}, False),
        (FULL | {"VelocityScaling": 8}, False),
        (FULL | {"VelocityScaling": 8, "Dampening": 0}, True),
    ],
)
def test_follows_the_equations(problem, variant, constant, values, nesterov):
    task = problem(make(values, variant, constant, lossScaling=48, nesterov=nesterov))
    expected = Textbook(task)
    for x in task.batches:
        task.step(x)
        expected.step(x, values, nesterov)
    task.assert_weights(expected.weights)


@pytest.mark.parametrize("variant", VARIANTS)
def test_new_values_and_weights_take_effect_at_once(problem, variant):
    random = np.random.default_rng(1)
    task = problem(make(FULL | {"VelocityScaling": 1}, variant, False, lossScaling=1))
    expected = Textbook(task)
    for index, x in enumerate(task.batches):
        values = {key: random.uniform(0.5, 1) * value for key, value in FULL.items()}
        values["VelocityScaling"] = random.uniform(1, 9)
        task.session.update_optimizer(make(values, variant, False, lossScaling=index + 1))
        if index % 5 == 0:
            expected.weights["a"] = random.normal(size=(3, 7))
            task.session.write({"a": expected.weights["a"]})
        task.step(x)
        expected.step(x, values)
    task.assert_weights(expected.weights)


def test_a_new_learning_rate_moves_no_weights(problem, monkeypatch):
    task = problem(make(FULL, constant=False))
    task.step(task.batches[0])
    read = []
    monkeypatch.setattr(task.session.device, "read", read.append)
    task.session.update_optimizer(make(FULL | {"LearningRate": 0.5}, constant=False))
    assert read == []


def test_a_weight_has_its_own_values_and_variant(problem):
    optimizer = popart.ConstSGD(0.1, weight_decay=0.2, loss_scaling=4)
    optimizer.insertSpecific("b", {"momentum": (0.5, False), "learningRate": (0.02, False)})
    task = problem(optimizer)
    expected = Textbook(task)
    for x in task.batches:
        task.step(x)
        expected.step(x, {"LearningRate": 0.1, "WeightDecay": 0.2}, names="a")
        expected.step(x, {"LearningRate": 0.02, "WeightDecay": 0.2, "Momentum": 0.5}, names="b")
    task.assert_weights(expected.weights)
    graph = task.session.specialise(task.plan, {"x": TensorType.of(x)}).graph
    assert [node.inputs[0].name for node in graph.ops_of_type("SGD0VarUpdate")] == ["a"]
    assert [node.inputs[0].name for node in graph.ops_of_type("SGD1VarUpdate")] == ["b"]


def test_getters():
    optimizer = make(FULL, constant=False, lossScaling=2)
    optimizer.insertSpecific("w", {"momentum": (0.1, True)})
    assert optimizer.momentums().getDefault().val() == 0.8
    assert not optimizer.dampenings().getDefault().isConst()
    assert optimizer.momentums().get("w") == (0.1, True)
    assert optimizer.velocityScalings().getDefault() == (1, True)
    assert optimizer.getLossScalingVal() == 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"defaultLearningRat": (1, True)}, "did you mean 'defaultLearningRate'"),
        ({"defaultLearningRate": 0.1}, "needs a pair"),
        ({"defaultLearningRate": (0, True)}, "constant zero"),
        ({"defaultMomentum": (-1, True)}, "momentum must be"),
        ({"defaultVelocityScaling": (0, False)}, "velocity_scaling must be finite and positive"),
        ({"lossScaling": (0, True)}, "loss scaling must be"),
        ({"nesterov": (True, True), "defaultDampening": (0.1, True)}, "dampening of 0"),
    ],
)
def test_refuses_bad_values(values, message):
    with pytest.raises(popart.popart_exception, match=message):
        popart.SGD(values)


def test_refused_specific_values_are_not_kept():
    optimizer = popart.ConstSGD(0.1)
    with pytest.raises(popart.popart_exception, match="on 'w': weight_decay must be"):
        optimizer.insertSpecific("w", {"weightDecay": (-1, True)})
    assert optimizer.weightDecays().get("w").val() == 0


def test_a_constant_cannot_change(problem):
    task = problem(popart.ConstSGD(0.1))
    task.step(task.batches[0])
    with pytest.raises(popart.popart_exception, match="learning_rate is compiled in"):
        task.session.update_optimizer(popart.ConstSGD(0.2))
