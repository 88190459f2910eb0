"""Narrow types, quantised products, and the gradients that cross them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

import popart

generator = np.random.default_rng(0)


def integers(dtype, *shape):
    return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


@pytest.mark.parametrize("depth", [258, 259, 4001])
def test_an_integer_product_is_exact_beyond_float32(one_node, device, depth):
    a, b = np.full((2, depth), 255, np.uint8), np.full((depth, 3), 127, np.int8)
    a[1], b[:, 1] = integers(np.uint8, depth), integers(np.int8, depth)
    zeros = np.uint8([0, 9]), np.int8([-128, 3, -128])
    (y,) = one_node("MatMulInteger", [a, b, *zeros], fed=[0, 1]).run(device)
    exact = (a.astype(int) - zeros[0][:, None]) @ (b.astype(int) - zeros[1])
    np.testing.assert_array_equal(y, np.int32(exact), strict=True)


def test_an_integer_convolution_is_exact_beyond_float32(one_node, device):
    x, w = np.full((1, 41, 4, 4), 255, np.uint8), np.full((2, 41, 3, 3), 255, np.uint8)
    w[1] = integers(np.uint8, 41, 3, 3)
    inputs = [x, w, np.uint8(2), np.uint8([0, 7])]
    (y,) = one_node("ConvInteger", inputs, {"pads": [1] * 4}, fed=[0]).run(device)
    centred = x - 2.0, w - np.reshape([0.0, 7], (2, 1, 1, 1))
    exact = functional.conv2d(*map(torch.tensor, centred), padding=1)
    np.testing.assert_array_equal(y, exact)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, ml_dtypes.int4, ml_dtypes.uint2])
def test_quantising_rounds_to_even_and_saturates(one_node, device, dtype):
    x = np.float32([-np.inf, -1e30, -1, 1, 3, 1e30, np.inf])
    low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    node = one_node("QuantizeLinear", [x, np.float32(2), np.array(1, dtype)], opset=25, fed=[0])
    (y,) = node.run(device)
    assert (y.dtype, y.tolist()) == (dtype, [low, low, 1, 1, 3, high, high])


def test_the_last_block_may_be_short(one_node, device):
    inputs = [np.int8([[1, 2, 3, 4, 5]]), np.float32([[1, 10, 100]]), np.int8([[0, 1, 2]])]
    (y,) = one_node("DequantizeLinear", inputs, {"block_size": 2}).run(device)
    assert y.tolist() == [[1, 2, 20, 30, 300]]


@pytest.mark.parametrize(
    ("round_mode", "expected"),
    [("up", [1, 2, 2, 2**-126]), ("down", [1, 1, 1, 2**-127]), ("nearest", [1, 1, 2, 2**-127])],
)
def test_casting_to_a_power_of_two(one_node, device, round_mode, expected):
    x = np.float32([1, 1.25, 1.5, 1.25 * 2**-127, 0, np.inf, np.nan])
    attributes = {"to": TensorProto.FLOAT8E8M0, "round_mode": round_mode}
    (y,) = one_node("Cast", [x], attributes, opset=24).run(device)
    np.testing.assert_array_equal(y.astype(float), [*expected, 2**-127, 2.0**127, np.nan])


def test_a_bit_cast_keeps_the_payload_of_a_nan(one_node, device):
    bits = np.uint32([0x7FC12345, 0x80000000, 1])
    (y,) = one_node("BitCast", [bits], {"to": TensorProto.FLOAT}, opset=26, fed=[0]).run(device)
    np.testing.assert_array_equal(y.view(np.uint32), bits)


BLOCKS = """q1_0:128:18 q2_0:64:18 q4_0:32:18 q4_1:32:20 q5_0:32:22 q5_1:32:24 q8_0:32:34 q8_1:32:36
    q2_k:256:84 q3_k:256:110 q4_k:256:144 q5_k:256:176 q6_k:256:210 q8_k:256:292 iq4_nl:32:18
    iq4_xs:256:136 tq1_0:256:54 tq2_0:256:66 mxfp4:32:17 nvfp4:64:36"""


@pytest.mark.parametrize("block", BLOCKS.split())
def test_packed_formats(one_node, device, block):
    name, elements, size = block.split(":")
    attributes = {"format": f"gguf:{name}", "shape": [100, 2 * int(elements)]}
    data = integers(np.uint8, 200 * int(size))
    node = one_node("DequantizePacked", [data], attributes, opset=29, fed=[0])
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(node.model).run(None, node.feeds)
    np.testing.assert_allclose(node.run(device)[0], expected, rtol=1e-6, strict=True)


X = np.float32(generator.normal(size=(1, 3, 3, 3)))
W = integers(np.int8, 3, 3, 3, 3)
CONSTANTS = {
    "w": W,
    **{name: np.float32(x) for name, x in {"xs": 0.01, "ws": 0.02, "ys": 0.03}.items()},
    "xz": np.uint8(110),
    "wz": np.int8(3),
    "yz": np.uint8(140),
}
QUANTISE = "q = QuantizeLinear(x, xs, xz)"
DYNAMIC = "q, s, z = DynamicQuantizeLinear(x)"
RESCALE = "f = Cast<to=1>(i)  both = Mul(s, ws)  y = Mul(f, both)"
REQUANTISED = "(q, xs, xz, w, ws, wz, ys, yz)  y = DequantizeLinear(i, ys, yz)"


def fake(x, name):
    scale, zero = float(CONSTANTS[f"{name}s"]), int(CONSTANTS[f"{name}z"])
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, 0, 255)


@pytest.mark.parametrize(
    ("body", "peer"),
    [
        (
            f"""{QUANTISE}  t = Transpose(q)  a = DequantizeLinear(t, xs, xz)
            b = DequantizeLinear(w, ws, wz)  y = Mul(a, b)""",
            lambda x, w: fake(x, "x").permute(3, 2, 1, 0) * w,
        ),
        (f"{DYNAMIC}  i = MatMulInteger(q, w, z, wz)  {RESCALE}", torch.matmul),
        (f"{DYNAMIC}  i = ConvInteger(q, w, z, wz)  {RESCALE}", functional.conv2d),
        (f"{QUANTISE}  i = QLinearMatMul{REQUANTISED}", lambda x, w: fake(fake(x, "x") @ w, "y")),
        (
            f"{QUANTISE}  i = QLinearConv{REQUANTISED}",
            lambda x, w: fake(functional.conv2d(fake(x, "x"), w), "y"),
        ),
    ],
    ids=["QDQ", "MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"],
)
def test_gradients_pass_straight_through(device, body, peer):
    graph = onnx.parser.parse_graph(f"g (float[1,3,3,3] x) => (float[A,B,C,D] y) {{ {body} }}")
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in CONSTANTS.items())
    model = popart.Model(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), device
    )
    x = torch.tensor(X, requires_grad=True)
    peer(x, torch.tensor((np.float32(W) - 3) * 0.02)).sum().backward()
    assert x.grad.any()
    np.testing.assert_allclose(model.gradients({"x": X})["x"], x.grad, rtol=1e-4, atol=1e-5)
