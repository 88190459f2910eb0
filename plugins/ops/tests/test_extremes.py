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
    def compare(op_type, function, inputs, rtol=1e-5, atol=1e-6, opset=24, **attributes):
        node = one_node(op_type, inputs, attributes, opset)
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


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def test_ties_and_zeros_along_an_axis(agrees):
    x = np.float32([[1, 1, 3, 3], [0, 0, 0, 0], [2, 0, 2, -1]])
    agrees("CumProd", lambda x: x.cumprod(1), [x, 1], opset=26)
    agrees("LogCumSumExp", lambda x: x.logcumsumexp(1), [x * 1e3], opset=29, axis=1)
    agrees("TopK", lambda x: x.sort(descending=True, stable=True)[0][:, :3], [x, [3]])
    agrees("LpNormalization", functional.normalize, [x[::2]])
    agrees("LRN", lambda x: functional.local_response_norm(x, 3), [x[None] * 1e3], size=3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin"), ("mean", "mean")],
)
def test_scattering_ties_and_zeros(agrees, ours, theirs):
    x, updates, places = np.float32([2, 0, 1, 5]), np.float32([2, 2, 3, 0, 1]), [0, 0, 1, 2, 2]

    def peer(x, updates):
        return x.scatter_reduce(0, torch.tensor(places), updates, theirs)

    agrees("ScatterElements", peer, [x, places, updates], opset=29, reduction=ours)
    agrees("ScatterND", peer, [x, np.c_[places], updates], opset=29, reduction=ours)


def test_a_constant_input_has_a_finite_normalisation(one_node, device):
    for op_type in ("LpNormalization", "MeanVarianceNormalization"):
        node = one_node(op_type, [np.zeros((2, 2, 2, 2), np.float32)])
        assert not node.run(device)[0].any()
        assert np.isfinite(node.gradients(device=device)[0]).all()


def test_attention_with_huge_scores_and_a_query_that_sees_nothing(agrees):
    mask = np.array([[True, False, True], [False] * 3, [False, True, False]])

    def peer(*operands):
        return functional.scaled_dot_product_attention(*operands, torch.tensor(mask))

    agrees(
        "Attention", peer, [normal(1, 2, 3, 4) * 1e4, -normal(1, 2, 3, 4), normal(1, 2, 3, 2), mask]
    )


def test_linear_attention(agrees):
    def peer(queries, keys, values, decays, rates):
        state, outputs = torch.zeros(2, 2, dtype=float), []
        for q, k, v, decay, rate in zip(
            *(x[0] for x in (queries, keys, values, decays, rates)), strict=True
        ):
            state = state * decay.exp()[:, None]
            state = state + rate * torch.outer(k, v - k @ state)
            outputs.append(q @ state / 2**0.5)
        return torch.stack(outputs)[None]

    *operands, decays = normal(4, 1, 3, 2)
    inputs = [*operands, None, -abs(decays) * np.float32([1, 100]), abs(normal(1, 3, 1))]
    agrees("LinearAttention", peer, inputs, opset=29, q_num_heads=1, kv_num_heads=1)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_sampling_far_outside_the_image(agrees, mode, padding, align_corners):
    def peer(x, grid):
        return functional.grid_sample(x, grid, mode, padding, align_corners)

    grid = normal(2, 3, 4, 2) * np.float32([0.5, 1.5, 9])[:, None, None]
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": int(align_corners)}
    agrees("GridSample", peer, [normal(2, 2, 3, 5), grid], 1e-4, 1e-4, 16, **attributes)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("size", [(1, 1), (3, 17)])
def test_resizing_to_very_different_sizes(agrees, mode, size):
    inputs = [normal(1, 2, 11, 2), None, None, [1, 2, *size]]
    agrees("Resize", lambda x: functional.interpolate(x, size, mode=f"bi{mode}"), inputs, mode=mode)


def test_resizing_keeps_an_infinity_from_outputs_that_do_not_read_it(one_node, device):
    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    (y,) = one_node("Resize", [np.float32([1, 3, np.inf]), None, None, [5]], attributes).run(device)
    assert y.tolist() == [1, 2, 3, np.inf, np.inf]


def test_a_region_sends_its_gradient_to_the_first_maximum(agrees, one_node, device):
    x = np.float32([[[[1, 1, 0, 2], [1, 0, 2, 2]]]])
    node = [x, np.float32([[0, 0, 0, 3, 1]])]

    def peer(x, rois):
        return functional.max_pool2d(x, 2) + 0 * rois.sum()

    agrees("MaxRoiPool", peer, node, pooled_shape=[1, 2])
    # One sample on the centre of each pixel.
    aligned = {"mode": "max", "output_width": 2, "sampling_ratio": 2}
    node = one_node("RoiAlign", [x, np.float32([[0, 0, 4, 2]]), [0]], aligned, fed=[0])
    assert node.gradients(device=device)[0].tolist() == [[[[1, 0, 0, 1], [0, 0, 0, 0]]]]
