"""Every differentiable op against finite differences of its own result in float64."""

from dataclasses import replace
from itertools import product

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

from popart.plugin import Anchor, Plan, Session, TensorType, registry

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


def recurrent(op_type, gates, lengths=None, directions=1, **attributes):
    w, r = real(directions, 3 * gates, 2) / 2, real(directions, 3 * gates, 3) / 2
    inputs = real(3, 2, 2), w, r, real(directions, 6 * gates) / 2, lengths, real(directions, 2, 3)
    return case(op_type, *inputs, outputs=2, hidden_size=3, **attributes)


def update(op_type, *state, **attributes):
    inputs = 0.25, 3, real(3), real(3), *state
    domain = "ai.onnx.preview.training"
    return case(op_type, *inputs, outputs=1 + len(state), domain=domain, **attributes)


def resize(scales=None, sizes=None, roi=None, **attributes):
    scales, roi = (None if x is None else np.float32(x) for x in (scales, roi))
    return case("Resize", real(2, 4, 5), roi, scales, sizes, **attributes)


def batch_norm(*shape, **options):
    inputs = real(3, 2, 4), real(*shape), real(*shape), real(*shape), positive(*shape)
    return case("BatchNormalization", *inputs, **options)


ANYWHERE = """Abs Neg Sign Floor Ceil Round Exp Expm1 Sin Cos Atan Sinh Cosh Asinh Erf Sigmoid Tanh
    Relu LeakyRelu ThresholdedRelu Elu Selu Celu HardSigmoid HardSwish Swish Softplus Softsign Mish
    Shrink Gelu Identity Flatten Transpose Trilu Softmax LogSoftmax Hardmax GlobalMaxPool
    GlobalAveragePool GlobalLpPool"""
REDUCTIONS = "Sum Prod Max Min L1 L2 SumSquare Mean LogSumExp"
LABELS = np.array([[0, 2], [1, 1], [2, 0], [1, 2]])
BOXES = np.array([[0.3, 0.6, 3.4, 2.9], [-1.7, 1.2, 1.4, 5.3]])
PLACES = [[1, 0, 1], [1, -1, 2]]
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1], "dilations": [1, 2]}

SLICED = {"axes": [0, 1], "sizes": [2, 2]}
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
    recurrent("RNN", 1, directions=2, direction="bidirectional"),
    recurrent("RNN", 1, np.int32([3, 1]), activations=["Softsign"], clip=1.2),
    recurrent("GRU", 3, np.int32([2, 3]), direction="reverse"),
    recurrent("GRU", 3, linear_before_reset=1),
    *(resize([1, 2, 0.7], mode=mode) for mode in ("nearest", "linear", "cubic")),
    resize(sizes=[2, 2, 3], mode="cubic", antialias=1, exclude_outside=1),
    resize(
        sizes=[2, 3, 4],
        roi=[0, 0.2, -0.3, 1, 0.7, 1.1],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
    ),
    case("Resize", real(3, 4), np.float32([2, 0.6]), opset=10, mode="linear"),
    case("Upsample", real(3, 2), np.float32([1, 2.5]), opset=9),
    case("Upsample", real(1, 1, 3, 2), opset=6, height_scale=2.0, width_scale=1.5, mode="bilinear"),
    *(
        case("GridSample", real(2, 2, 3, 4), real(2, 2, 2, 2) * 0.7, mode=mode, padding_mode=edge)
        for mode, edge in [("linear", "zeros"), ("cubic", "reflection"), ("nearest", "border")]
    ),
    case("GridSample", real(1, 2, 3, 3), real(1, 1, 3, 2), opset=16, padding_mode="border"),
    case("AffineGrid", real(2, 2, 3), [2, 1, 3, 2]),
    case("RoiAlign", real(2, 2, 4, 4), BOXES, [1, 0], output_height=2),
    case("RoiAlign", real(2, 2, 4, 4), BOXES, [1, 1], opset=10, mode="max", sampling_ratio=2),
    case("MaxRoiPool", real(2, 2, 4, 4), np.c_[[1.25, 0.25], BOXES], pooled_shape=[2, 2]),
    case(
        "DeformConv",
        *(real(1, 2, 3, 3), real(2, 1, 2, 2), real(1, 8, 2, 2), real(2), real(1, 4, 2, 2)),
        group=2,
    ),
    case("Col2Im", real(1, 8, 6), [3, 3], [2, 2], pads=[1, 0, 0, 0]),
    case("MaxUnpool", real(1, 2, 2), [[[1, 2], [4, 7]]], kernel_shape=[2], strides=[2]),
    *(case(name, real(1, 4, 2, 2), blocksize=2) for name in ("DepthToSpace", "SpaceToDepth")),
    case("CenterCropPad", real(5, 2), [2, 5]),
    case("ReverseSequence", real(3, 2, 2), [3, 2]),
    case("GatherND", real(2, 3, 2), [[[1], [1]], [[0], [-1]]], batch_dims=1),
    *(
        case("ScatterElements", real(3, 3), PLACES, real(2, 3), reduction=reduction)
        for reduction in ("add", "mul", "max", "min", "mean")
    ),
    case("ScatterElements", real(3, 3), [[2], [0]], real(2, 1), axis=1),
    case("Scatter", real(3, 2), [[2, 0]], real(1, 2), opset=9),
    case("ScatterND", real(3, 2, 2), [[2, 0], [0, -1]], real(2, 2)),
    case("TensorScatter", real(2, 3, 2), real(2, 2, 2), [2, 0], mode="circular"),
    *(case("OneHot", [1, -1, 7], 3, real(2), opset=opset) for opset in (9, 11)),
    case("TopK", real(2, 5), [3]),
    case("TopK", real(40), [35], largest=0),
    *(case(name, real(2, 4), 1, exclusive=1, reverse=1) for name in ("CumSum", "CumProd")),
    case("ArrayFeatureExtractor", real(2, 3), [2, 2, 0], domain="ai.onnx.ml"),
    update("Adagrad", positive(3), norm_coefficient=0.1, decay_factor=0.5),
    update("Adam", real(3), positive(3), norm_coefficient=0.1, norm_coefficient_post=0.2),
    update("Momentum", real(3), alpha=0.9, beta=0.5, mode="nesterov", norm_coefficient=0.1),
    case("Det", real(2, 3, 3)),
    case("Einsum", real(2, 3, 3), real(3, 2), real(2), equation="bii,ij,j->jb"),
    case("LRN", real(2, 5, 2), size=4, alpha=0.5),
    case("MeanVarianceNormalization", real(2, 2, 2, 2)),
    *(case("LpNormalization", real(2, 3), p=p) for p in (1, 2)),
    case(
        "Attention",
        real(1, 3, 4),
        real(1, 3, 2),
        real(1, 3, 3),
        q_num_heads=2,
        kv_num_heads=1,
        is_causal=1,
    ),
    case(
        "Attention",
        *(real(1, 2, 2, 2), real(1, 2, 2, 2), real(1, 2, 2, 2), real(2, 3)),
        *(real(1, 2, 1, 2), real(1, 2, 1, 2)),
        outputs=4,
        softcap=2.0,
    ),
    case(
        "RotaryEmbedding",
        real(1, 2, 2, 6),
        real(3, 2),
        real(3, 2),
        [[2, 0]],
        rotary_embedding_dim=4,
    ),
    case("DFT", real(2, 5, 1), onesided=1),
    case("DFT", real(1, 4, 2), 7, opset=17, inverse=1, onesided=1),
    case("STFT", real(1, 9, 1), 2, real(4)),
    case("DequantizeLinear", np.int8([[3, -7], [100, 0]]), positive(2), np.int8([1, -2])),
    case("CausalConvWithState", real(1, 2, 4), real(2, 1, 3), real(2), real(1, 2, 2), outputs=2),
    *(case(name, real(2, 3), real(2, 3)) for name in ("GeGLU", "SwiGLU")),
    case("GroupedMatMul", real(3, 2), real(2, 2, 3), [[0], [1], [0]], real(2, 3)),
    case("LogCumSumExp", real(2, 4), axis=1),
    *(
        graphcore(name, real(6))
        for name in ["Nop", "Gelu", "GeluErf", "Swish", "Expm1", "IdentityLoss"]
    ),
    graphcore("Log1p", positive(4)),
    graphcore("Scale", real(4), scale=-1.5),
    graphcore("L1", real(2, 3), **{"lambda": 0.25}),
    graphcore("Nll", positive(4, 2, 3), LABELS, ignoreIndex=1),
    graphcore("Nll", real(4, 2, 3), LABELS, inputIsLogProbability=1, reduction="None"),
    *(graphcore(name, real(6)) for name in ["TensorRemap", "Round", "NearbyInt"]),
    *(graphcore(name, real(2, 3), positive(3)) for name in ["Atan2", "Fmod", "Remainder"]),
    graphcore("IncrementMod", real(5), increment=0.5, modulus=3.0),
    graphcore("ScaledAdd", real(2, 3), real(2, 3), real(1), real(1)),
    graphcore("NormalizeImage", real(1, 2, 2, 3), real(3), real(3), scale=0.5),
    graphcore("Reshape", real(2, 3), shape=[3, -1]),
    graphcore("DepthToSpace", real(1, 4, 1, 2), blocksize=2, mode="CRD"),
    graphcore("Reverse", real(2, 3), dimensions=[1]),
    graphcore("Slice", real(2, 4), starts=[1], ends=[3], axes=[1]),
    graphcore("Subsample", real(3, 4), strides=[2, 3]),
    *(graphcore(f"Dynamic{x}", real(3, 4), [1, 2], **SLICED) for x in ["Slice", "Zero"]),
    *(
        graphcore(f"Dynamic{x}", real(3, 4), [1, 2], real(2, 2), **SLICED)
        for x in ["Update", "Add"]
    ),
    graphcore("SequenceSlice", real(5, 2), real(4, 2), [2, 1], [0, 4], [2, 0]),
    graphcore("Sort", real(2, 4), descending=1),
    graphcore("ReduceMedian", real(2, 3, 2), axes=[0, 1]),
    graphcore("GroupedGather", real(2, 3, 2), [[0, 0], [2, 1]], axis=1, group_size=2),
    *(
        graphcore("ScatterReduce", real(4, 2), [0, 2, 0, 2], axis=0, axis_size=3, reduction=how)
        for how in ["sum", "max", "min", "mul", "none"]
    ),
    graphcore("GroupedScatterReduce", real(2, 2), [[0, 0], [2, 1]], axis_size=3, group_size=2),
    graphcore("BatchNormalization", real(4, 2), *real(3, 2), positive(2), outputs=3),
    graphcore("GroupNormalization", real(2, 4, 3), *real(2, 4), num_groups=2, outputs=3),
    graphcore("ShapedDropout", real(4, 3), True, shape=[4, 1]),
    graphcore("LSTM", real(3, 2, 2), real(4, 5, 3) / 2, real(4, 3), real(2, 2, 3), outputs=2),
    graphcore("MultiConv", real(1, 2, 3), real(2, 2, 2), real(2), inDilations=[2], outPads=[1, 0]),
    graphcore("SplineBasis", positive(3, 2) / 2.1, [5, 4], [1, 0], degree=3),
    graphcore("SplineWeighting", real(2, 2), real(3, 2, 2), real(2, 2), [[0, 1], [2, 2]]),
    graphcore("Ctc", real(4, 2, 3), [[1, 1], [2, 0]], [4, 3], [2, 1]),
    graphcore("CopyVarUpdate", real(3), real(3)),
]

# These make no float from a float, apart from Detach, whose gradient is not its derivative.
WITHOUT_DERIVATIVE = """Equal Less Greater LessOrEqual GreaterOrEqual And Or Xor Not BitwiseAnd
    BitwiseOr BitwiseXor BitwiseNot BitShift IsNaN IsInf ArgMax ArgMin Shape Size ConstantOfShape
    Range Detach EyeLike BitCast RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    Bernoulli Multinomial HannWindow HammingWindow BlackmanWindow MelWeightMatrix TfIdfVectorizer
    DequantizePacked Binarizer LabelEncoder TreeEnsemble RegexFullMatch StringConcat
    Abort Bucketize BitwiseXnor Init"""
# Their gradient is not their derivative either, and test_quantisation.py checks it.
STRAIGHT_THROUGH = """QuantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul ConvInteger
    MatMulInteger"""
# These are replaced by other nodes on import, and the gradients are those nodes'.
BUILD_NODES = """If Loop Scan SequenceMap Gradient Compress Unique NonZero NonMaxSuppression
    ImageDecoder StringNormalizer StringSplit Optional OptionalGetElement OptionalHasElement
    SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SplitToSequence ConcatFromSequence Call PackedDataBlock PrintTensor"""


def test_every_differentiable_op_has_a_case():
    checked = set()
    for each in CASES:
        op_type, _, _, opset, _, domain = each.values[0]
        checked.add(registry.find_op(domain or "ai.onnx", op_type, opset))
    ops = [op for domain in registry.advertised("ops") for op in registry.ops(domain).values()]
    ours = [op for op in ops if op.function.__module__.startswith("popart_ops")]
    unchecked = {op.op_type for op in ours if op.differentiable and op not in checked}
    assert unchecked == set(f"{WITHOUT_DERIVATIVE} {STRAIGHT_THROUGH} {BUILD_NODES}".split())


def test_every_op_that_falls_back_on_its_function_has_a_case():
    schemas = {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    defined = {op_type for op_type, _ in registry.ops("ai.onnx")}
    unchecked = schemas - defined - {each.values[0][0] for each in CASES}
    # LinearAttention computes in float32, so test_extremes.py checks it against PyTorch.
    assert unchecked == {"Constant", "Pack", "Unpack", "LinearAttention"}


def is_varied(x):
    """Cases give compile-time arguments in float32."""
    return x is not None and x.dtype.kind not in "iub" and x.dtype != np.float32


def nodes_in(one_node, arguments, *dtypes):
    """The case in each type, with values that the one before it can hold."""
    op_type, inputs, *details = arguments
    fed = [i for i, x in enumerate(inputs) if is_varied(x)]
    for dtype in dtypes:
        inputs = [x.astype(dtype) if i in fed else x for i, x in enumerate(inputs)]
        yield one_node(op_type, inputs, *details, fed=fed)


def slopes(node, weights, step=1e-6):
    """For each input, the finite differences to the left and to the right."""
    session, plan = Session(node.model, "reference"), Plan(dict.fromkeys(node.results, Anchor()))

    def results(changes):
        session.set_random_seed(0)
        return session.run(plan, node.feeds | changes).values()

    def slope(name, index, change):
        moved = node.feeds[name].copy()
        moved[index] += change
        terms = zip(results({name: moved}), middle, weights, strict=True)
        return sum(((new - old) * weight).sum() for new, old, weight in terms) / change

    middle = results({})
    return [
        np.reshape(
            [slope(name, i, h) for h in (-step, step) for i in np.ndindex(x.shape)], (2, *x.shape)
        )
        for name, x in node.feeds.items()
    ]


def weights_for(node):
    return [np.cos(np.arange(y.size) + 0.5).reshape(y.shape) for y in node.run()]


@pytest.mark.parametrize("arguments", CASES)
def test_gradient(one_node, arguments):
    double, single = nodes_in(one_node, arguments, float, np.float32)
    weights = weights_for(double)
    expected = [sides.mean(0) for sides in slopes(double, weights)]
    for node, device, tolerance in ((double, "reference", 1e-6), (single, "cpu", 1e-4)):
        for found, wanted in zip(node.gradients(weights, device), expected, strict=True):
            assert found.shape == wanted.shape
            np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance / 10)


CORNERS = {"ties": np.rint, "zeros": np.zeros_like, "large": lambda x: 30 * x}


def at_corners():
    for each, corner in product(CASES, CORNERS):
        # These give a tie to its first element, which no slope shows. test_extremes.py has them.
        op_type, _, attributes, *_ = each.values[0]
        picks = op_type in ("MaxPool", "MaxRoiPool", "TopK") or attributes.get("mode") == "max"
        picks |= op_type in ("Sort", "ReduceMedian")
        if corner == "large" or not picks:
            yield pytest.param(*each.values, corner, id=f"{each.id}-{corner}")


@pytest.mark.parametrize(("arguments", "corner"), list(at_corners()))
def test_at_a_corner_the_gradient_lies_between_the_slopes(one_node, arguments, corner):
    op_type, inputs, *details = arguments
    boxes = 1 if "Roi" in op_type else None
    inputs = [
        np.asarray(CORNERS[corner](x)) if is_varied(x) and i != boxes else x
        for i, x in enumerate(inputs)
    ]
    (node,) = nodes_in(one_node, (op_type, inputs, *details), float)
    weights = weights_for(node)
    with np.errstate(all="ignore"):
        near, far = slopes(node, weights), slopes(node, weights, 4e-6)
        for found, sides, wider in zip(node.gradients(weights), near, far, strict=True):
            # At a jump or a pole, or outside the domain, the slopes do not settle.
            settled = np.isclose(sides, wider, 1e-3, 1e-4).all(0) & np.isfinite(sides).all(0)
            allowed = np.clip(found, sides.min(0), sides.max(0))
            assert np.isfinite(found[settled]).all()
            np.testing.assert_allclose(found[settled], allowed[settled], 1e-3, 1e-4)


@pytest.mark.parametrize(("dtype", "unit"), [(np.float16, 2**-10), (ml_dtypes.bfloat16, 2**-7)])
@pytest.mark.parametrize("arguments", CASES)
def test_half_precision_is_right_to_its_last_place(one_node, arguments, dtype, unit):
    half, double = nodes_in(one_node, arguments, dtype, float)
    found, wanted = ([*node.run(), *node.gradients()] for node in (half, double))
    for ours, exact in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours.astype(float), exact, rtol=unit, atol=1e-5)


def primitives_in(program):
    for equation in program.equations:
        yield equation.primitive.name
        if "body" in equation.parameters:
            yield from primitives_in(equation.parameters["body"])


@pytest.mark.parametrize("arguments", CASES)
def test_no_float_op_calls_the_host(one_node, arguments):
    (node,) = nodes_in(one_node, arguments, np.float32)
    plan = node.gradient_plan([1])
    plan = replace(plan, anchors={**plan.anchors, **dict.fromkeys(node.results, Anchor())})
    types = {name: TensorType.of(x) for name, x in node.feeds.items()}
    program = Session(node.model, "reference").specialise(plan, types).step.program
    assert "host_call" not in primitives_in(program)
