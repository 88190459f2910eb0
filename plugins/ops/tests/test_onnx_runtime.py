"""Old opsets, and combinations of attributes that ONNX's own cases lack, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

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


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {}),
        ("RNN", {"clip": 0.6}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.6}),
    ],
)
def test_simpler_recurrences(one_node, device, direction, op_type, attributes):
    count, width = 2 if direction == "bidirectional" else 1, 12 if op_type == "GRU" else 4
    inputs = [real(5, 3, 2), real(count, width, 2), real(count, width, 4) / 2]
    inputs += [real(count, 2 * width), np.int32([5, 1, 3]), real(count, 3, 4)]
    attributes = {"hidden_size": 4, "direction": direction, **attributes}
    assert_agrees(one_node(op_type, inputs, attributes, opset=7, outputs=2), device)


@quickly
@given(
    st.tuples(st.integers(2, 9), st.integers(2, 9)),
    st.tuples(*[st.sampled_from([0.5, 0.7, 0.75, 1.5, 2, 3])] * 2),
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    st.booleans(),
)
def test_resize(one_node, extents, scales, mode, transformation, rounding, by_size):
    sizes = [int(n * scale) for n, scale in zip(extents, scales, strict=True)]
    # ONNX Runtime copies an image whose size does not change, whatever the scales.
    assume(sizes != list(extents))
    wanted = [None, [1, 2, *sizes]] if by_size else [np.float32([1, 1, *scales])]
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    inputs = [real(1, 2, *extents), None, *wanted]
    assert_agrees(one_node("Resize", inputs, attributes | {"nearest_mode": rounding}, fed=[0]))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op_type", "opset", "scales"), [("Upsample", 9, [1.5, 3]), ("Resize", 10, [0.6, 2.5])]
)
def test_early_resizing(one_node, device, op_type, opset, scales, mode):
    inputs = [real(1, 2, 5, 4), np.float32([1, 1, *scales])]
    assert_agrees(one_node(op_type, inputs, {"mode": mode}, opset, fed=[0]), device)


BOXES = np.float32(
    [[1, 2, 15, 9], [-6, -5, 4, 3], [12, 9, 30, 25], [3, 3, 3.5, 3.2], [40, 1, 45, 4]]
)


@pytest.mark.parametrize(
    ("opset", "mode", "ratio"), [(10, "avg", 0), (16, "avg", 0), (16, "avg", 2), (10, "max", 0)]
)
def test_roi_align(one_node, device, opset, mode, ratio):
    attributes = {"mode": mode, "sampling_ratio": ratio, "spatial_scale": 0.5}
    attributes |= {"output_height": 2, "output_width": 3}
    inputs = [real(2, 3, 7, 9), BOXES, [1, 0, 1, 0, 0]]
    assert_agrees(one_node("RoiAlign", inputs, attributes, opset), device)


def test_max_roi_pool(one_node, device):
    inputs = [real(2, 3, 7, 9), np.float32(np.c_[[1, 0, 1, 0, 0], BOXES])]
    attributes = {"pooled_shape": [2, 3], "spatial_scale": 0.5}
    assert_agrees(one_node("MaxRoiPool", inputs, attributes), device)


@pytest.mark.parametrize("aggregate", range(4))
@pytest.mark.parametrize("transform", range(5))
def test_tree_ensemble(one_node, device, aggregate, transform):
    attributes = {
        "aggregate_function": aggregate,
        "post_transform": transform,
        "n_targets": 2,
        "tree_roots": [0, 2, 3],
        "nodes_featureids": [0, 1, 1, 0],
        "nodes_modes": numpy_helper.from_array(np.uint8([0, 3, 2, 1])),
        "nodes_splits": numpy_helper.from_array(np.float32([0, 1, 1, -1])),
        "nodes_missing_value_tracks_true": [1, 0, 0, 1],
        "nodes_truenodeids": [1, 0, 3, 5],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 4, 6],
        "nodes_falseleafs": [1, 1, 1, 1],
        "leaf_targetids": [0, 0, 0, 0, 1, 1, 1],
        "leaf_weights": numpy_helper.from_array(np.float32([0.1, 0.2, 0.3, 0.4, 0.05, 0.15, 0.35])),
    }
    x = np.float32([[0, 1], [-2, 3], [1, 0], [np.nan, np.nan], [-1, 1]])
    node = one_node("TreeEnsemble", [x], attributes, domain="ai.onnx.ml")
    # ONNX numbers softmax 1 and the logistic function 2. ONNX Runtime has them the other way.
    attributes["post_transform"] = {1: 2, 2: 1}.get(transform, transform)
    (expected,) = one_node(
        "TreeEnsemble", [x], attributes, domain="ai.onnx.ml"
    ).run_in_onnx_runtime()
    # ONNX Runtime's probit is an approximation with three digits.
    tolerance = 3e-3 if transform == 4 else 1e-5
    np.testing.assert_allclose(node.run(device)[0], expected, tolerance, 1e-6)
