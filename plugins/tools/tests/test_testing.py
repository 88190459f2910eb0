"""`popart.testing` passes our own plugins, and fails faulty ones."""

import numpy as np
import pytest

from popart.array import Array, host_call, tanh
from popart.plugin import op, pattern, registry
from popart.testing import check_op, check_pattern, usable_devices

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("op_type", "inputs", "expected", "attributes"),
    [
        ("Softmax", [X], softmax, {"axis": 0}),
        ("MatMul", [X, X.T], np.matmul, {}),
        ("Gather", [X, np.array([2, 0, 2])], np.take, {"axis": 1}),
        ("Clip", [X, None, np.float32(0.5)], np.clip, {}),
    ],
)
def test_built_in_ops_pass(popart_device, op_type, inputs, expected, attributes):
    tested = registry.op("ai.onnx", op_type, 17)
    check_op(tested, inputs, expected, attributes, device=popart_device)


def test_every_device_is_usable():
    assert set(usable_devices()) >= {"cpu", "reference", "xla"}


def test_wrong_values_and_wrong_gradients_fail():
    @op("Tanh", domain="test.checks")
    def opaque(x: Array) -> Array:
        return host_call(np.tanh, [x], [x.type])[0]

    @opaque.gradient
    def wrong(dy: Array, x: Array) -> Array:
        return dy * (1 - tanh(x))

    check_op(opaque, [X], np.tanh, gradient=False)
    with pytest.raises(AssertionError, match="output0 of Tanh"):
        check_op(opaque, [X], np.sin, gradient=False)
    with pytest.raises(AssertionError, match="the gradient for input0 of Tanh"):
        check_op(opaque, [X], np.tanh)


def test_patterns_must_fire_and_keep_results(parse):
    def model(inner):
        return parse(f"(float[3, 4] x) => (float[3, 4] y) {{ t = {inner}(x) y = Tanh(t) }}")

    graph = check_pattern(registry.patterns()["PostNRepl"], model("Identity"), {"x": X})
    assert [node.op_type for node in graph.nodes] == ["Tanh"]
    dropping = pattern("Drop", root=["Neg", "Round"])(lambda node, rewrite: node.inputs[0])
    with pytest.raises(AssertionError, match="rewrote nothing"):
        check_pattern(dropping, model("Abs"), {"x": X})
    with pytest.raises(AssertionError, match="'y' after Drop"):
        check_pattern(dropping, model("Neg"), {"x": X})
    with pytest.raises(AssertionError, match="'Gradient___x' after Drop"):
        check_pattern(dropping, model("Round"), {"x": X.round()})
