from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import popart
from popart.plugin import Anchor, Hyperparameter, Plan, PopartError, Session, registry

INFER = Plan({"Mul:0": Anchor()})


@pytest.fixture
def session():
    """y = x * w, for any number of rows."""
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", ["rows", 2], "x")
    y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(np.zeros(2, np.float32), "w")])
    builder.aiOnnx.reducesum([y])
    return Session(builder.getModelProto())


def sgd(rate, **keywords):
    return registry.optimizer("sgd")(learning_rate=Hyperparameter(rate, False), **keywords)


def training(optimizer):
    return Plan({}, loss="ReduceSum:0", optimizer=optimizer)


def rows(count):
    return {"x": np.ones((count, 2), np.float32)}


@pytest.fixture
def compiled(session, monkeypatch):
    steps, compile_step = [], session.device.compile
    monkeypatch.setattr(session.device, "compile", lambda x: steps.append(x) or compile_step(x))
    return steps


def test_every_plan_and_shape_shares_weights_and_optimizer_state(session):
    plan = training(sgd(1, momentum=0.5))
    session.run(INFER, rows(1))
    for count in (4, 2, 4):  # The velocities are 4, 4 and 6.
        session.run(plan, rows(count))
    assert session.run(INFER, rows(1))["Mul:0"].tolist() == [[-14, -14]]


def test_the_cache_drops_the_least_recently_used(session, compiled, monkeypatch):
    monkeypatch.setattr(popart.session, "SPECIALISATION_LIMIT", 2)
    plan, totals = training(sgd(1)), []
    for count in (1, 2, 1, 3, 1, 2):
        session.run(plan, rows(count))
        totals.append(len(compiled))
    assert totals == [1, 2, 2, 3, 3, 4]
    assert session.read("w").tolist() == [-10, -10]


def test_a_new_rate_reaches_old_and_new_programs_without_compiling(session, compiled):
    plan = training(sgd(1))
    session.run(plan, rows(1))
    session.update_optimizer(sgd(10))
    session.run(plan, rows(1))
    assert len(compiled) == 1
    session.run(plan, rows(2))
    assert session.read("w").tolist() == [-31, -31]


def test_later_edits_to_an_optimizer_do_not_reach_the_session(session):
    plan = training(sgd(1))
    session.run(plan, rows(1))
    plan.optimizer.hyperparameters["learning_rate"] = Hyperparameter(100, False)
    session.run(plan, rows(2))
    assert session.read("w").tolist() == [-3, -3]


def test_a_second_optimizer_is_refused_rather_than_ignored(session):
    session.run(training(sgd(1)), rows(1))
    with pytest.raises(PopartError, match="rule is compiled in as sgd"):
        session.run(training(registry.optimizer("adam")()), rows(1))


def test_threads_lose_no_update(session):
    plan = training(sgd(1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: session.run(plan, rows(1 + index % 2)), range(100)))
    assert session.read("w").tolist() == [-150, -150]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"missing input: needs 'x' \(float32\[rows, 2\]\), got nothing"),
        ({"x": np.ones((2, 3))}, r"'x' needs float32\[rows, 2\], got shape \[2, 3\]"),
        ({"x": [["a", "b"]]}, "'x' needs an array of numbers"),
        ({"x": [[1e300, 0]]}, "does not fit"),
        ({**rows(1), "y": 0}, "no input named 'y'"),
    ],
)
def test_bad_input_changes_no_weight(session, inputs, message):
    with pytest.raises(PopartError, match=message):
        session.run(training(sgd(1)), inputs)
    assert session.read("w").tolist() == [0, 0]


def test_a_write_is_all_or_nothing_and_a_read_is_a_copy(session):
    with pytest.raises(PopartError, match="no weight named 'v'"):
        session.write({"w": [1, 1], "v": [1, 1]})
    session.read("w")[...] = 5
    assert session.read("w").tolist() == [0, 0]


def test_a_weight_cannot_have_a_reserved_name():
    builder = popart.Builder()
    builder.aiOnnx.neg([builder.addInitializedInputTensor(np.zeros(1, np.float32), "Accl___w")])
    with pytest.raises(PopartError, match="holds 'Accl___', which is reserved"):
        Session(builder.getModelProto())
