"""Every differentiable op against finite differences of its own result in float64."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from popart.plugin import Anchor, Plan, Session, registry

generator = np.random.default_rng(0)


def real(*shape, low=-2.0, high=2.0):
    """Distinct values, which are exact in float32 and keep clear of ties and corners."""
    size = int(np.prod(shape))
    steps = (generator.permutation(size) + generator.uniform(0.2, 0.8, size)) / size
    return (low + (high - low) * steps).reshape(shape).astype(np.float32).astype(np.float64)


def positive(*shape):
    return real(*shape, low=0.3, high=2.0)


def case(op_type, *inputs, opset=29, outputs=1, domain="", **attributes):
    arguments = op_type, [None if x is None else np.asarray(x) for x in inputs], attributes
    return pytest.param((*arguments, opset, outputs, domain), id=f"{op_type}-{opset}")


def graphcore(op_type, *inputs, **attributes):
    return case(op_type, *inputs, domain="ai.graphcore", **attributes)


def lstm(*extra, directions=1, layout=0, **attributes):
    states = (2, directions, 3) if layout else (directions, 2, 3)
    x = real(2, 4, 2) if layout else real(4, 2, 2)
    w, r, b = real(directions, 12, 2) / 2, real(directions, 12, 3) / 2, real(directions, 24) / 2
    lengths, peepholes = extra or (None, None)
    inputs = x, w, r, b, lengths, real(*states), real(*states), peepholes
    return case("LSTM", *inputs, outputs=3, hidden_size=3, layout=layout, **attributes)


def batch_norm(*shape, **options):
    inputs = real(3, 2, 4), real(*shape), real(*shape), real(*shape), positive(*shape)
    return case("BatchNormalization", *inputs, **options)


ANYWHERE = """Abs Neg Sign Floor Ceil Round Exp Expm1 Sin Cos Atan Sinh Cosh Asinh Erf Sigmoid Tanh
    Relu LeakyRelu ThresholdedRelu Elu Selu Celu HardSigmoid HardSwish Swish Softplus Softsign Mish
    Shrink Gelu Identity Flatten Transpose Trilu Softmax LogSoftmax Hardmax GlobalMaxPool
    GlobalAveragePool GlobalLpPool"""
REDUCTIONS = "Sum Prod Max Min L1 L2 SumSquare Mean LogSumExp"
LABELS = np.array([[0, 2], [1, 1], [2, 0], [1, 2]])
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1], "dilations": [1, 2]}

CASES = [
    *(case(name, real(2, 3, 4)) for name in ANYWHERE.split()),
    *(case(name, positive(5)) for name in ("Sqrt", "Log", "Log1p", "Reciprocal")),
    *(case(name, real(5) / 2.5) for name in ("Tan", "Asin", "Acos", "Atanh")),
    *(case(name, real(2, 3, 2), opset=11) for name in ("Softmax", "LogSoftmax", "Hardmax")),
    *(case(f"Reduce{name}", real(2, 3, 2), [0, -1], keepdims=0) for name in REDUCTIONS.split()),
    *(
        case(name, positive(2, 1, 3), positive(4, 1))
        for name in ["Add", "Sub", "Mul", "Div", "Pow"]
    ),
    *(
        case(name, positive(2, 3, 2), positive(3), opset=6, broadcast=1, axis=1)
        for name in ["Add", "Sub", "Mul", "Div", "Pow"]
    ),
    *(case(name, real(2, 3), real(3), real(2, 1)) for name in ("Sum", "Mean", "Min", "Max")),
    *(case("Mod", real(6) * 3, real(6), fmod=fmod) for fmod in (0, 1)),
    case("Acosh", positive(5) + 1),
    case("ReduceLogSum", positive(2, 3), [1]),
    case("Pow", real(5), 3),
    case("Gelu", real(7), approximate="tanh"),
    case("Clip", real(9), -0.7, 0.9),
    case("Clip", real(9), None, 0.9),
    case("Clip", real(9), 0.9, -0.7),
    case("Clip", real(9), opset=6, min=-0.5),
    case("PRelu", real(2, 3), real(3)),
    case("PRelu", real(2, 3, 2), real(3), opset=6),
    case("Where", [True, False, True], real(2, 3), real(3)),
    case("Cast", real(3), to=TensorProto.DOUBLE),
    case("CastLike", real(3), real(2)),
    case("Reshape", real(2, 3), [3, -1]),
    case("Squeeze", real(2, 1), [1]),
    case("Unsqueeze", real(2), [0, -1]),
    case("Concat", real(2, 3), real(2, 1), axis=-1),
    case("Split", real(5, 2), [2, 3], outputs=2),
    case("Slice", real(6, 3), [5, 1], [0, 9], [0, 1], [-2, 1]),
    case("Pad", real(3, 4), [1, -1, 2, 1], 0.5),
    *(case("Pad", real(3, 4), [1, -1, 2, 2], mode=mode) for mode in ("reflect", "edge", "wrap")),
    case("Expand", real(3, 1), [2, 1, 4]),
    case("Tile", real(2, 3), [2, 3]),
    case("Gather", real(2, 4), [[1, 1], [-1, 0]], axis=1),
    case("GatherElements", real(3, 4), [[1, 1], [-1, 1]]),
    case("MatMul", real(2, 1, 3, 4), real(3, 4, 2)),
    case("MatMul", real(4), real(2, 4, 3)),
    case("Gemm", real(4, 2), real(3, 4), real(3), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Gemm", real(2, 3, 4), real(4, 2)),
    case("Conv", real(2, 4, 5, 4), real(6, 2, 3, 2), real(6), group=2, **WINDOW),
    case("Conv", real(1, 3, 6), real(3, 1, 2), group=3, auto_pad="SAME_LOWER"),
    case("ConvTranspose", real(2, 4, 3, 2), real(4, 1, 3, 2), real(2), group=2, **WINDOW),
    case("ConvTranspose", real(1, 2, 3), real(2, 2, 2), strides=[2], output_shape=[9]),
    case("MaxPool", real(2, 2, 6, 4), ceil_mode=1, **WINDOW),
    case("AveragePool", real(2, 2, 6, 4), ceil_mode=1, **WINDOW),
    case("LpPool", real(2, 2, 6, 4), p=3, **WINDOW),
    batch_norm(2),
    batch_norm(2, training_mode=1, outputs=3),
    batch_norm(2, opset=9, outputs=5),
    batch_norm(2, 4, opset=7, outputs=5, spatial=0),
    case("LayerNormalization", real(2, 3, 4), real(3, 4), real(4), axis=1),
    case("LayerNormalization", real(2, 4), real(4), outputs=3, stash_type=TensorProto.DOUBLE),
    case("LayerNormalization", real(2, 4), real(2, 1), real(4)),
    case("RMSNormalization", real(2, 3, 4), real(4)),
    case("InstanceNormalization", real(2, 3, 4), real(3), real(3)),
    case("GroupNormalization", real(2, 4, 3), real(4), real(4), num_groups=2),
    case("GroupNormalization", real(2, 4, 3), real(2), real(2), num_groups=2, opset=18),
    case("Dropout", real(20), None, True),
    case("Dropout", real(4), opset=7),
    *(
        case(name, real(4, 3, 2), LABELS, positive(3), reduction=reduction, ignore_index=2)
        for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for reduction in ("none", "sum", "mean")
    ),
    case("SoftmaxCrossEntropyLoss", real(4, 3), LABELS[:, 0], outputs=2),
    lstm(),
    lstm(directions=2, direction="bidirectional", layout=1),
    lstm(np.int32([4, 2]), real(1, 9), direction="reverse", clip=1.5),
    lstm(input_forget=1, activations=["HardSigmoid", "Softsign", "Elu"]),
    case("LSTM", real(3, 2, 2), real(1, 8, 2), real(1, 8, 2), hidden_size=2),
    *(
        graphcore(name, real(6))
        for name in ["Nop", "Gelu", "GeluErf", "Swish", "Expm1", "IdentityLoss"]
    ),
    graphcore("Log1p", positive(4)),
    graphcore("Scale", real(4), scale=-1.5),
    graphcore("L1", real(2, 3), **{"lambda": 0.25}),
    graphcore("Nll", positive(4, 2, 3), LABELS, ignoreIndex=1),
    graphcore("Nll", real(4, 2, 3), LABELS, inputIsLogProbability=1, reduction="None"),
]

# These make no float from a float, apart from Detach, whose gradient is not its derivative.
WITHOUT_DERIVATIVE = """Equal Less Greater LessOrEqual GreaterOrEqual And Or Xor Not BitwiseAnd
    BitwiseOr BitwiseXor BitwiseNot BitShift IsNaN IsInf ArgMax ArgMin Shape Size ConstantOfShape
    Range Detach"""


def test_every_differentiable_op_has_a_case():
    checked = set()
    for each in CASES:
        op_type, _, _, opset, _, domain = each.values[0]
        checked.add(registry.op(domain or "ai.onnx", op_type, opset))
    ops = [op for domain in ("ai.onnx", "ai.graphcore") for op in registry.ops(domain).values()]
    unchecked = {op.op_type for op in ops if op.differentiable and op not in checked}
    assert unchecked == set(WITHOUT_DERIVATIVE.split())


def in_type(inputs, dtype):
    return [x if x is None or x.dtype.kind in "iub" else x.astype(dtype) for x in inputs]


def finite_differences(node, weights, step=1e-6):
    session, plan = Session(node.model, "reference"), Plan(dict.fromkeys(node.results, Anchor()))

    def objective(name, index, change):
        moved = node.feeds[name].copy()
        moved[index] += change
        session.set_random_seed(0)
        results = session.run(plan, node.feeds | {name: moved}).values()
        return sum((y * weight).sum() for y, weight in zip(results, weights, strict=True))

    def slope(name, index):
        return (objective(name, index, step) - objective(name, index, -step)) / (2 * step)

    return [
        np.reshape([slope(name, index) for index in np.ndindex(x.shape)], x.shape)
        for name, x in node.feeds.items()
    ]


@pytest.mark.parametrize("arguments", CASES)
def test_gradient(one_node, arguments):
    op_type, inputs, *details = arguments
    double = one_node(op_type, inputs, *details)
    single = one_node(op_type, in_type(inputs, np.float32), *details)
    weights = [np.cos(np.arange(y.size) + 0.5).reshape(y.shape) for y in double.run()]
    expected = finite_differences(double, weights)
    for node, device, tolerance in ((double, "reference", 1e-6), (single, "cpu", 1e-4)):
        for found, wanted in zip(node.gradients(weights, device), expected, strict=True):
            assert found.shape == wanted.shape
            np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize(("dtype", "unit"), [(np.float16, 2**-10), (ml_dtypes.bfloat16, 2**-7)])
@pytest.mark.parametrize("arguments", CASES)
def test_half_precision_is_right_to_its_last_place(one_node, arguments, dtype, unit):
    op_type, inputs, *details = arguments
    half = one_node(op_type, in_type(inputs, dtype), *details)
    double = one_node(op_type, in_type(half.inputs, float), *details)
    found, wanted = ([*node.run(), *node.gradients()] for node in (half, double))
    for ours, exact in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours.astype(float), exact, rtol=unit, atol=1e-5)
