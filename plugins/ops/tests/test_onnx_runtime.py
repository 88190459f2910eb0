"""Old opsets, and combinations of attributes that ONNX's own cases lack, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

quickly = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def real(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_agrees(node, device="reference"):
    for ours, theirs in zip(node.run(device), node.run_in_onnx_runtime(), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


X = real(2, 3, 4)
STATISTICS = [real(3), real(3) + 1, real(3) - 1, abs(real(3))]
CASES = [
    *((name, [X], {}, opset) for name in ("Softmax", "LogSoftmax") for opset in (7, 11, 13)),
    ("Hardmax", [X], {"axis": -2}, 11),
    ("Clip", [X], {"min": -0.5, "max": 0.25}, 7),
    ("Clip", [X], {"max": 0.25}, 10),
    ("Clip", [X, np.float32(0), None], {}, 11),
    ("Pad", [X], {"pads": [0, 1, -1, 1, 0, 2], "value": 1.5}, 7),
    ("Pad", [X], {"pads": [0, 1, -1, 1, 0, 2], "mode": "reflect"}, 10),
    ("Pad", [X, [0, 1, -1, 1, 0, 2]], {"mode": "edge"}, 11),
    ("Slice", [X], {"starts": [1, -3], "ends": [9, -1], "axes": [2, 1]}, 9),
    ("Slice", [X, [-9], [-(2**63)], [2], [-1]], {}, 10),
    ("Slice", [np.arange(10.0), [8], [1], [0], [-3]], {}, 13),
    ("Split", [X], {"axis": 2, "split": [1, 3]}, 7, 2),
    ("Split", [X], {"axis": -1}, 11, 2),
    ("Squeeze", [X[:1, :, :1]], {"axes": [2]}, 7),
    ("Squeeze", [X[:1, :, :1]], {}, 11),
    ("Unsqueeze", [X], {"axes": [4, 0]}, 7),
    *((f"Reduce{name}", [X], {"axes": [0, 2]}, 7) for name in ("Sum", "Mean", "Min", "L2")),
    ("ReduceSum", [X, np.int64([])], {}, 13),
    ("ReduceMean", [np.int32([[1, 2], [-3, -4]])], {"axes": [1]}, 13),
    ("Gemm", [real(3, 2), real(4, 3), real(4)], {"transA": 1, "transB": 1, "beta": 0.5}, 7),
    ("PRelu", [X, real(3, 1)], {}, 7),
    ("Dropout", [X], {"ratio": 0.5}, 7),
    ("Dropout", [X], {"ratio": 0.5}, 10),
    ("BatchNormalization", [X, *STATISTICS], {}, 9),
    ("BatchNormalization", [X, X[0], X[1], -X[0], abs(X[1])], {"spatial": 0}, 7),
    ("BatchNormalization", [X, *STATISTICS], {"training_mode": 1, "momentum": 0.7}, 15, 3),
    ("Div", [np.int64([9, -9, 5, -5]), np.int64([4, 4, -2, -2])], {}, 13),
    ("Pow", [np.int64([3, -2, 0, -1, 0]), np.int64([5, 3, 0, 65, 64])], {}, 13),
    ("GatherElements", [X, [[[1, -1], [0, 3]]]], {"axis": 2}, 11),
    ("MaxPool", [np.zeros((1, 2, 3), np.int8)], {"kernel_shape": [2], "pads": [1, 1]}, 12, 2),
]


@pytest.mark.parametrize("arguments", CASES, ids=lambda each: f"{each[0]}-{each[3]}")
def test_case(one_node, device, arguments):
    assert_agrees(one_node(*arguments), device)


@st.composite
def windows(draw):
    """An input's extents, and the attributes of a window that fits in them."""
    rank = draw(st.integers(1, 3))

    def numbers(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel, window = numbers(1, 3), {"strides": numbers(1, 3)}
    if auto_pad := draw(st.sampled_from(["", "", "VALID", "SAME_UPPER", "SAME_LOWER"])):
        # ONNX Runtime refuses dilations here, and shifts a window that is less than a stride.
        window = {"auto_pad": auto_pad, "strides": list(map(min, window["strides"], kernel))}
    else:
        window["pads"] = [draw(st.integers(0, size - 1)) for size in kernel * 2]
        window["dilations"] = numbers(1, 2)
    return numbers(5, 8), {"kernel_shape": kernel, **window}


@quickly
@given(windows(), st.integers(1, 2))
def test_convolution(one_node, placed, group):
    extents, window = placed
    inputs = [real(2, 2 * group, *extents), real(3 * group, 2, *window["kernel_shape"])]
    assert_agrees(one_node("Conv", [*inputs, real(3 * group)], {"group": group, **window}))


@quickly
@given(windows(), st.integers(1, 2), st.integers(0, 2))
def test_transposed_convolution(one_node, placed, group, extra):
    extents, window = placed
    inputs = [real(2, 2 * group, *extents), real(2 * group, 3, *window["kernel_shape"])]
    window |= {"group": group, "output_padding": [extra % each for each in window["strides"]]}
    assert_agrees(one_node("ConvTranspose", [*inputs, real(3 * group)], window))


@quickly
@given(windows(), st.sampled_from(["MaxPool", "AveragePool"]), st.integers(0, 1), st.integers(0, 1))
def test_pooling(one_node, placed, op_type, ceil_mode, option):
    extents, window = placed
    # With VALID, ONNX's formula gives the same size in both modes, but ONNX Runtime does not.
    assume(not (ceil_mode and window.get("auto_pad") == "VALID"))
    window["storage_order" if op_type == "MaxPool" else "count_include_pad"] = option
    outputs = 2 if op_type == "MaxPool" else 1
    window["ceil_mode"] = ceil_mode
    assert_agrees(one_node(op_type, [real(2, 2, *extents)], window, outputs=outputs))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    "option", ["plain", "lengths", "peepholes", "clip", "input_forget", "activations"]
)
def test_lstm(one_node, device, direction, option):
    count = 2 if direction == "bidirectional" else 1
    inputs = [real(5, 3, 2), real(count, 16, 2), real(count, 16, 4) / 2, real(count, 32)]
    inputs += [np.int32([5, 1, 3]) if option == "lengths" else None]
    inputs += [real(count, 3, 4), 1 - real(count, 3, 4)]
    inputs += [real(count, 12)] if option == "peepholes" else []
    attributes = {
        "clip": {"clip": 0.6},
        "input_forget": {"input_forget": 1},
        "activations": {
            "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"] * count,
            "activation_alpha": [0.3, 0.1, 0.8] * count,
            "activation_beta": [0.4, 1.2] * count,
        },
    }.get(option, {})
    attributes |= {"hidden_size": 4, "direction": direction}
    assert_agrees(one_node("LSTM", inputs, attributes, opset=7, outputs=3), device)
