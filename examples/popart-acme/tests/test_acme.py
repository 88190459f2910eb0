import numpy as np
import onnx

import popart
from popart.plugin import Anchor, Plan, Session
from popart.testing import DeviceSuite, check_op, check_pattern
from popart_acme.ops import cbrt, snake
from popart_acme.passes import square_by_product

X = np.float32([-2, -0.5, 1, 3])


def parse(nodes, weights=""):
    header = '<ir_version: 8, opset_import: ["" : 17, "org.acme" : 1]>'
    return onnx.parser.parse_model(f"{header} g (float[4] x) => (float[4] y) {weights} {{{nodes}}}")


def test_ops(popart_device):
    def expected(x, frequency):
        return x + np.sin(frequency * x) ** 2 / frequency

    check_op(snake, [X], expected, {"frequency": 2.0}, device=popart_device)
    check_op(cbrt, [X], np.cbrt, device=popart_device)


def test_a_model_finds_the_op():
    results = popart.Model(parse("y = org.acme.Cbrt(x)")).run({"x": X**3})
    np.testing.assert_allclose(results["y"], X, rtol=1e-6)


def test_pattern():
    model = parse("two = Constant<value_float = 2.0>() y = Pow(x, two)")
    graph = check_pattern(square_by_product, model, {"x": X})
    assert [node.op_type for node in graph.nodes] == ["Mul"]


def test_transform_and_optimizer():
    model = parse("y = Add(x, w)", "<float[4] w = {0, 0, 0, 0}>")
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "w.centred"
    trainer = popart.Trainer(model, "mse", "signsgd", 0.5)
    # Every gradient is positive, so only centring can give their signs a difference.
    trainer.step({"x": X + 9, "labels": 0 * X})
    assert trainer.weights["w.centred"].tolist() == [0.5, 0.5, -0.5, -0.5]


def test_the_device_finds_a_nan():
    session = Session(parse("t = Sqrt(x) y = Neg(t)"), "watchful")
    session.run(Plan({"y": Anchor()}), {"x": X})
    assert "Sqrt" in session.device.first_nan


class TestWatchful(DeviceSuite):
    device = "watchful"
