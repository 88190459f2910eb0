"""Values and gradients where formulas overflow, cancel or tie, against PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

SIZES = [1e-20, 1e-4, 0.5, 1, 3, 20, 80]
WIDE = np.float32([0, *SIZES, *np.negative(SIZES)])
HUGE = np.float32([*WIDE, 200, -200, 1e10, -1e10, 1e30, -1e30])
UNIT = np.float32([0, 1e-20, -1e-4, 0.5, 0.9999, -0.9999, 1, -1])

UNARY = [
    ("Relu", torch.relu, HUGE),
    ("LeakyRelu", functional.leaky_relu, HUGE),
    ("Elu", functional.elu, HUGE),
    ("Selu", functional.selu, HUGE),
    ("Celu", functional.celu, HUGE),
    ("Sigmoid", torch.sigmoid, HUGE),
    ("Tanh", torch.tanh, HUGE),
    ("Softplus", lambda x: -functional.logsigmoid(-x), HUGE),
    ("Softsign", functional.softsign, HUGE),
    ("Swish", functional.silu, HUGE),
    ("Mish", functional.mish, HUGE),
    ("Gelu", functional.gelu, HUGE),
    ("Erf", torch.erf, HUGE),
    ("Abs", torch.abs, HUGE),
    ("Atan", torch.atan, HUGE),
    ("Asinh", torch.asinh, HUGE),
    ("Acosh", torch.acosh, abs(HUGE) + 1),
    ("Sqrt", torch.sqrt, abs(HUGE)),
    ("Log", torch.log, abs(HUGE)),
    ("Sinh", torch.sinh, WIDE),
    ("Cosh", torch.cosh, WIDE),
    ("Asin", torch.asin, UNIT),
    ("Acos", torch.acos, UNIT),
    ("Atanh", torch.atanh, UNIT),
]


@pytest.fixture
def agrees(one_node, device):
    def compare(op_type, function, inputs, rtol=1e-5, atol=1e-6, **attributes):
        node = one_node(op_type, inputs, attributes, opset=24)
        tensors = [torch.tensor(x.astype(float), requires_grad=True) for x in node.feeds.values()]
        y = function(*tensors)
        weights = (np.arange(y.numel()).reshape(y.shape) % 4 + 1) / 4
        expected = [y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(weights))]
        found = [*node.run(device), *node.gradients([weights], device)]
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, inputs[0].dtype)
            np.testing.assert_allclose(ours.astype(float), theirs, rtol, atol)

    return compare


@pytest.mark.parametrize(("op_type", "function", "x"), UNARY, ids=[each[0] for each in UNARY])
def test_unary(agrees, op_type, function, x):
    agrees(op_type, function, [x])


@pytest.mark.parametrize("op_type", ["Sinh", "Asinh", "Atanh", "Asin", "Tan", "Elu"])
def test_tiny_inputs_keep_their_digits(one_node, device, op_type):
    x = np.float32([-1e-20, -1e-8, 1e-8])
    np.testing.assert_allclose(one_node(op_type, [x]).run(device)[0], x, rtol=1e-6)


def test_approximate_gelu(agrees):
    agrees("Gelu", lambda x: functional.gelu(x, approximate="tanh"), [HUGE], approximate="tanh")


LOGITS = np.float32([[1e4, 1e4, 0], [-1e4, 0, 30], [-np.inf, 1, 2], [5, 5, 5]])


def test_softmax_family(agrees):
    agrees("Softmax", lambda x: x.softmax(-1), [LOGITS])
    agrees("LogSoftmax", lambda x: x.log_softmax(-1), [LOGITS])
    agrees("ReduceLogSumExp", lambda x: x.logsumexp(1, True), [LOGITS, [1]])
    labels = torch.tensor([2, 0, 1, -100])
    agrees(
        "SoftmaxCrossEntropyLoss",
        lambda x: functional.cross_entropy(x, labels),
        [LOGITS, labels.numpy()],
        ignore_index=-100,
    )


def test_ties_and_zeros(agrees):
    x = np.float32([[1, 1, 3, 3], [0, 0, 0, 0], [0, 2, 2, -1]])
    agrees("ReduceMax", lambda x: x.amax(1, True), [x, [1]])
    agrees("ReduceMin", lambda x: x.amin(1, True), [x, [1]])
    agrees("ReduceProd", lambda x: x.prod(1, True), [x, [1]])
    agrees("ReduceL2", lambda x: x.norm(dim=1, keepdim=True), [x, [1]])
    agrees("Max", torch.maximum, [x, x[0]])
    agrees("Pow", torch.pow, [abs(x), np.float32([0, 1, 2, 3])])
    agrees("Clip", lambda x: functional.hardtanh(x, 0, 2), [x], min=0.0, max=2.0)


@pytest.mark.parametrize(("size", "stride", "pad"), [(2, 2, 0), (3, 2, 1), (3, 1, 1)])
def test_max_pool_sends_the_gradient_to_the_first_maximum(agrees, size, stride, pad):
    x = np.random.default_rng(0).integers(-2, 1, (2, 3, 7, 6)).astype(np.float32)
    window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    agrees("MaxPool", lambda x: functional.max_pool2d(x, size, stride, pad), [x], **window)


def test_normalising_far_from_zero(agrees):
    # The mean of the squares less the squared mean would have no correct digit here.
    x = np.float32(4096 + np.random.default_rng(0).integers(-8, 8, (4, 8)) / 4)
    scale, bias = np.float32(np.arange(8) - 3), np.ones(8, np.float32)
    agrees(
        "LayerNormalization",
        lambda x, scale, bias: functional.layer_norm(x, [8], scale, bias),
        [x, scale, bias],
        atol=1e-5,
    )


@pytest.mark.parametrize(("dtype", "unit"), [(np.float16, 2**-10), (ml_dtypes.bfloat16, 2**-7)])
def test_half_precision_rounds_once(agrees, dtype, unit):
    x = np.random.default_rng(0).normal(size=(3, 40)).astype(dtype)
    close = {"rtol": unit, "atol": 1e-6}
    agrees("Softmax", lambda x: x.softmax(-1), [x], **close)
    agrees("Gelu", functional.gelu, [x], **close)
    agrees("MatMul", torch.matmul, [x, x.T], **close)
    # Neither the count nor the sum fits in float16.
    agrees("ReduceMean", lambda x: x.mean(0, True), [np.full(70_001, 3, dtype)], **close)


def test_an_epsilon_too_small_for_float16_still_counts(one_node, device):
    inputs = [np.ones((2, 4), np.float16), np.ones(4, np.float16)]
    (y,) = one_node("LayerNormalization", inputs, {"epsilon": 1e-12}).run(device)
    np.testing.assert_array_equal(y, 0)
