import numpy as np
import pytest

import popart
from popart.array import Array, host_call
from popart.plugin import (
    Anchor,
    Plan,
    PopartError,
    PopartWarning,
    Session,
    TensorType,
    op,
    registry,
)

W = np.array([-1.0, 0.0, 4.0], np.float32)


def compile_gradient(build, anchors=("Gradient___w",), optimizer=None):
    """Differentiates the sum of `build(builder, w)`."""
    builder = popart.Builder(opsets={"ai.onnx": 11})
    y = build(builder, builder.addInitializedInputTensor(W, "w"))
    loss = builder.aiOnnx.reducesum([y])
    plan = Plan(dict.fromkeys(anchors, Anchor()), loss=loss, optimizer=optimizer)
    return Session(builder.getModelProto()), plan


def gradient(build):
    session, plan = compile_gradient(build)
    return session.run(plan, {})["Gradient___w"].tolist()


def dont_train(builder, x):
    return builder.customOp("DontTrain", 1, "com.acme", [x], {})[0]


def test_uses_add_up():
    assert gradient(lambda b, w: b.aiOnnx.add([b.aiOnnx.mul([w, w]), w])) == (2 * W + 1).tolist()


@pytest.mark.parametrize(
    "constant",
    [
        lambda b, w: b.aiGraphcore.detach([w]),
        lambda b, w: b.aiOnnx.round([w]),
        lambda b, w: b.aiOnnx.cast([b.aiOnnx.equal([w, w])], "FLOAT"),
    ],
)
def test_a_zero_gradient_blocks_nothing(constant):
    assert gradient(constant) == [0, 0, 0]

    def through_a_split(b, w):
        first, others = b.aiOnnx.split([w], 2, 0, [1, 2])
        return b.aiOnnx.concat([first, constant(b, others)], 0)

    assert gradient(through_a_split) == [1, 0, 0]


def test_an_unused_output_contributes_zero():
    assert gradient(lambda b, w: b.aiOnnx.split([w], 3)[1]) == [0, 1, 0]


def test_an_op_with_no_gradient_blocks_only_its_path():
    assert gradient(lambda b, w: b.aiOnnx.mul([dont_train(b, w), w])) == W.tolist()
    with pytest.raises(PopartError, match=r"'w' .* has no gradient, because DontTrain"):
        gradient(dont_train)
    session, plan = compile_gradient(dont_train, (), popart.ConstSGD(1, weight_decay=0.5))
    with pytest.warns(PopartWarning, match="'w' is not trained"):
        session.run(plan, {})
    np.testing.assert_array_equal(session.read("w"), W)


@pytest.mark.parametrize(
    ("name", "slope"), [("sqrt", 0.25), ("log", 0.25), ("reciprocal", -1 / 16)]
)
def test_the_branch_not_taken_cannot_poison_the_gradient(name, slope):
    def guarded(b, w):
        positive = b.aiOnnx.greater([w, b.aiOnnx.constant(np.float32(0))])
        return b.aiOnnx.where([positive, getattr(b.aiOnnx, name)([w]), w])

    assert gradient(guarded) == [1, 1, slope]


def test_an_opaque_op_must_give_a_gradient():
    @op("Cube", domain="test.autodiff")
    def cube(x: Array) -> Array:
        return host_call(lambda data: [data**3], [x], [x.type])[0]

    def build(b, w):
        return b.customOp("Cube", 1, "test.autodiff", [w], {})[0]

    with registry.registered(cube):
        with pytest.raises(PopartError, match="the gradient of Cube"):
            gradient(build)
        cube.gradient(lambda dy, x: 3 * x**2 * dy)
        assert gradient(build) == (3 * W**2).tolist()


@pytest.mark.parametrize(
    ("method", "reads"),
    [("add", set()), ("mul", {"x"}), ("matmul", {"x"}), ("exp", {"y"}), ("log", {"w"})],
)
def test_a_gradient_node_reads_only_what_it_needs(method, reads):
    named = {"w": "w", "x": "x"}

    def build(b, w):
        x = b.addInputTensor(popart.TensorInfo(W), "x")
        y = getattr(b.aiOnnx, method)([w] if method in ("exp", "log") else [w, x])
        named[y] = "y"
        return b.aiOnnx.mul([y, x])

    session, plan = compile_gradient(build)
    plan = Plan(plan.anchors, loss=plan.loss, patterns=())
    node = session.specialise(plan, {"x": TensorType.of(W)}).graph.tensor("Gradient___w").producer
    assert node.op_type.lower() == f"{method}grad"
    assert {named[x.name] for x in node.operands if not x.name.startswith("Gradient___")} == reads


def test_a_rewrite_does_not_change_an_anchored_gradient():
    def build(b, w):
        negated = b.aiOnnx.neg([w])
        return b.aiOnnx.add([b.aiOnnx.identity([negated]), negated])

    session, plan = compile_gradient(build, ["Gradient___Identity:0", "Gradient___Neg:0"])
    assert [each.tolist() for each in session.run(plan, {}).values()] == [[1] * 3, [2] * 3]
