"""Decided behaviour, refusals, and the ops that no other runtime has."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch.nn import functional

import popart
from popart.plugin import Anchor, Plan, Session, TensorType
from popart.primitives import LOOP


def ones(*shape):
    return np.ones(shape, np.float32)


X = np.float32([[-1.5, 0.25, 2], [0.5, -3, 1]])


def test_opset_6_lines_the_second_operand_up_at_an_axis(one_node):
    node = one_node("Sub", [X, np.float32([10, 20])], {"broadcast": 1, "axis": 0}, opset=6)
    np.testing.assert_array_equal(node.run()[0], X - [[10], [20]])


def test_opset_6_has_a_slope_for_each_channel(one_node):
    (y,) = one_node("PRelu", [-ones(1, 2, 2), np.float32([2, 3])], opset=6).run()
    np.testing.assert_array_equal(y, [[[-2, -2], [-3, -3]]])


def test_integer_powers_are_exact(one_node, device):
    node = one_node("Pow", [np.int64([3, 2, -1]), np.int64([39, -1, -3])], fed=[0, 1])
    assert node.run(device)[0].tolist() == [3**39, 0, -1]


def test_ceil_mode(one_node, device):
    window = {"kernel_shape": [7], "strides": [3], "pads": [3, 3], "count_include_pad": 1}
    x = np.float32([[range(1, 10)]])
    (y,) = one_node("AveragePool", [x], {"ceil_mode": 1, **window}).run(device)
    np.testing.assert_allclose(y.ravel(), [10 / 7, 4, 39 / 7, 4], rtol=1e-6)
    for op_type in ("AveragePool", "MaxPool"):
        window = {"kernel_shape": [1], "strides": [2], "ceil_mode": 1}
        assert one_node(op_type, [x[..., :4]], window).run(device)[0].tolist() == [[[1, 3]]]


@pytest.mark.parametrize(
    ("opset", "outputs", "attributes"), [(15, 3, {"training_mode": 1}), (9, 3, {})]
)
def test_batch_statistics_are_kept_and_then_used(one_node, device, opset, outputs, attributes):
    inputs = [np.float32([[1], [5]]), ones(1), 0 * ones(1), 0 * ones(1), ones(1)]
    node = one_node("BatchNormalization", inputs, attributes, opset, outputs, fed=[0])
    session = Session(node.model, device)
    y = session.run(Plan({"y0": Anchor()}), node.feeds)["y0"]
    np.testing.assert_allclose(y, [[-1], [1]], rtol=1e-5)
    y = session.run(Plan({"y0": Anchor()}, inference_mode=True), node.feeds)["y0"]
    np.testing.assert_allclose(y, (inputs[0] - 0.3) / np.sqrt(1.3 + 1e-5), rtol=1e-5)
    np.testing.assert_allclose([session.read("x3"), session.read("x4")], [[0.3], [1.3]], rtol=1e-6)


def test_dropout_draws_a_fresh_mask_that_its_gradient_shares(one_node, device):
    node = one_node("Dropout", [ones(200, 100), np.float32(0.25), True], outputs=2, fed=[0])
    session, plan = Session(node.model, device), Plan({"y0": Anchor(), "y1": Anchor()})
    (y, mask), (_, later) = (session.run(plan, node.feeds).values() for _ in range(2))
    np.testing.assert_allclose(y, mask / 0.75, rtol=1e-6)
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    assert (mask & later).mean() == pytest.approx(0.75**2, abs=0.015)
    np.testing.assert_array_equal(node.gradients(device=device)[0], y)
    np.testing.assert_array_equal(node.run("reference")[1], mask)


@pytest.mark.parametrize(("ratio", "training"), [(0, True), (0.5, False)])
def test_idle_dropout_computes_nothing(one_node, ratio, training):
    node = one_node("Dropout", [X, np.float32(ratio), training], fed=[0])
    graph = Session(node.model, "reference").import_graph({"x0": TensorType.of(X)})
    assert graph.nodes[0].program.equations == ()


def test_dropout_can_be_switched_at_run_time(one_node, device):
    for training, values in ((False, {1}), (True, {0, 2})):
        node = one_node("Dropout", [ones(64), None, training], fed=[0, 2])
        assert set(node.run(device)[0]) == values


@pytest.mark.parametrize("opset", [7, 10])
def test_old_dropout_drops_only_while_it_is_trained(one_node, opset):
    node = one_node("Dropout", [ones(64)], opset=opset, fed=[])

    def extend(graph):
        graph.apply("Loss", lambda y: y.sum(), [graph.tensor("y0")], outputs=["loss"])

    session, anchors = Session(node.model, "reference"), {"y0": Anchor()}
    assert set(session.run(Plan(anchors), {})["y0"]) == {1}
    training = Plan(anchors, extend=extend, loss="loss", optimizer=popart.ConstSGD(0.25))
    y = session.run(training, {})["y0"]
    assert set(y) == {0, 2}
    np.testing.assert_array_equal(session.read("x0"), 1 - 0.25 * y)


@pytest.mark.parametrize("fed", [[0], [0, 1, 2]], ids=["frozen", "trained"])
@pytest.mark.parametrize("size", [2, 16])
def test_an_lstm_gradient_takes_one_loop_each_way(one_node, fed, size):
    inputs = [ones(5, 2, 3), ones(1, 4 * size, 3), ones(1, 4 * size, size)]
    node = one_node("LSTM", inputs, fed=fed)
    backward = node.gradient_plan([2])
    plan = Plan({"loss": Anchor(), **backward.anchors}, extend=backward.extend, loss="loss")
    types = {name: TensorType.of(x) for name, x in node.feeds.items()}
    session = Session(node.model, "reference", constant_weights=True)
    program = session.specialise(plan, types).step.program
    loops = [each for each in program.equations if each.primitive is LOOP]
    assert [each.parameters["reverse"] for each in loops] == [False, True]


def graphcore(one_node, op_type, *inputs, fed=None, **attributes):
    return one_node(op_type, list(inputs), attributes, domain="ai.graphcore", fed=fed)


@pytest.mark.parametrize(
    ("op_type", "attributes", "function"),
    [
        ("L1", {"lambda": 0.5}, lambda x: 0.5 * x.abs().mean()),
        ("L1", {"lambda": 0.5, "reduction": "Sum"}, lambda x: 0.5 * x.abs().sum()),
        ("L1", {"lambda": 0.5, "reduction": "None"}, lambda x: 0.5 * x.abs()),
        ("IdentityLoss", {}, torch.mean),
        ("IdentityLoss", {"reduction": "Sum"}, torch.sum),
        ("Scale", {"scale": -2.0}, lambda x: -2 * x),
        ("Nop", {}, torch.clone),
        ("Detach", {}, torch.clone),
        ("Gelu", {}, lambda x: functional.gelu(x, approximate="tanh")),
        ("GeluErf", {}, functional.gelu),
        ("Swish", {}, functional.silu),
        ("Expm1", {}, torch.expm1),
        ("Log1p", {}, torch.log1p),
    ],
)
def test_graphcore_op(one_node, device, op_type, attributes, function):
    (y,) = graphcore(one_node, op_type, X, **attributes).run(device)
    torch.testing.assert_close(torch.tensor(y), function(torch.tensor(X)), equal_nan=True)


@pytest.mark.parametrize("reduction", ["Sum", "Mean", "None"])
@pytest.mark.parametrize("logarithms", [0, 1])
def test_nll_has_its_classes_last(one_node, device, reduction, logarithms):
    scores = torch.tensor(np.stack([X, -X])).log_softmax(-1)
    labels = np.int32([[0, 2], [1, 0]])
    given = (scores if logarithms else scores.exp()).numpy()
    options = {"reduction": reduction, "ignoreIndex": 1, "inputIsLogProbability": logarithms}
    (y,) = graphcore(one_node, "Nll", given, labels, fed=[0, 1], **options).run(device)
    expected = functional.nll_loss(
        scores.mT, torch.tensor(labels).long(), ignore_index=1, reduction=reduction.lower()
    )
    torch.testing.assert_close(torch.tensor(y), expected)


def test_nll_stays_finite(one_node, device):
    impossible = graphcore(one_node, "Nll", np.float32([[0, 1]]), np.uint32([0]))
    np.testing.assert_allclose(impossible.run(device)[0], -np.log(1e-7), rtol=1e-6)
    np.testing.assert_allclose(impossible.gradients(device=device)[0], [[-1e10, 0]], rtol=1e-6)
    assert graphcore(one_node, "Nll", abs(X), [7, 7], ignoreIndex=7).run(device)[0] == 0


def test_detach_gives_zero_and_dont_train_gives_nothing(one_node):
    np.testing.assert_array_equal(graphcore(one_node, "Detach", X).gradients()[0], 0 * X)
    node = one_node("DontTrain", [X], domain="com.acme")
    np.testing.assert_array_equal(node.run()[0], X)
    with pytest.raises(popart.popart_exception, match=r"no gradient, because DontTrain"):
        node.gradients()


@pytest.mark.parametrize(
    ("op_type", "domain", "bad", "message"),
    [
        ("Nll", "ai.graphcore", 3, r"labels in \[0, 3\), got 3"),
        ("SoftmaxCrossEntropyLoss", "", -1, r"labels in \[0, 3\), got -1"),
        ("NegativeLogLikelihoodLoss", "", 2**32, r"labels in \[0, 3\), got 4294967296"),
        ("Gather", "", -3, r"indices in \[-2, 2\), got -3"),
    ],
)
def test_a_bad_index_stops_the_run(one_node, device, op_type, domain, bad, message):
    node = one_node(op_type, [abs(X), np.int64([0, bad])], domain=domain, fed=[0, 1])
    with pytest.raises(popart.popart_exception, match=f"{op_type} node.*{message}"):
        node.run(device)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Add", [X, ones(2)], {}, "do not broadcast"),
        ("Add", [X, np.float64(1)], {}, "one element type"),
        ("Div", [[1], [0]], {}, "other than zero"),
        ("Cast", [X], {"to": TensorProto.COMPLEX64}, "got complex64"),
        ("Cast", [np.array(["1", "one"], object)], {"to": TensorProto.FLOAT}, "got 'one'"),
        ("Cast", [np.array(["300"], object)], {"to": TensorProto.INT8}, "of int8, got '300'"),
        ("Cast", [X], {"to": 99}, "element types, got 99"),
        ("Reshape", [X, [4, -1]], {}, "cannot reshape"),
        ("Reshape", [X, [2, 3, 0]], {}, "copies an axis"),
        ("Slice", [X, [0], [1], [0], [0]], {}, "step other than 0"),
        ("Pad", [X, [1, 1]], {}, "two pads for each"),
        ("Pad", [X, [0, 0, 1, 1]], {"mode": "mirror"}, "got 'mirror'"),
        ("Split", [X, [1, 1]], {}, "a size for each of 1"),
        ("Tile", [X, [2]], {}, "repeat count for each axis"),
        ("Range", [0, 4, 0], {}, "finite range"),
        ("Softmax", [X], {"axis": 2}, r"axes in \[-2, 2\)"),
        ("Gelu", [X], {"approximate": "fast"}, "got 'fast'"),
        ("Gemm", [X, X], {}, "cannot multiply"),
        ("Gemm", [X[:1], X.T, ones(2, 2)], {}, "C that broadcasts"),
        ("Conv", [ones(1, 2, 4), ones(1, 3, 2)], {}, "cannot convolve"),
        ("Conv", [ones(1, 1, 4), ones(2, 1, 2), ones(1)], {}, r"bias of shape \[2\]"),
        ("Conv", [ones(1, 1, 4), ones(1, 1, 2)], {"strides": [0]}, "strides of 1 numbers"),
        ("MaxPool", [ones(1, 1, 2)], {"kernel_shape": [3]}, "does not fit"),
        ("GroupNormalization", [X, ones(3), ones(3)], {"num_groups": 2}, "divide 3 channels"),
        ("SoftmaxCrossEntropyLoss", [X, [[0], [1]]], {}, r"labels of shape \[2\]"),
        ("Einsum", [X, X], {"equation": "ij,jk->ik"}, "one size for the axis 'j', got 3 and 2"),
        ("Einsum", [X], {"equation": "ij->k"}, "letters from the operands"),
        ("Einsum", [X], {"equation": "i.j"}, "an equation of 1 operand"),
        ("Einsum", [X], {"equation": "ijk"}, "a letter for each axis"),
        ("Resize", [X], {}, "either a scale or a size"),
        ("Resize", [X, None, None, [2, -1]], {}, "positive scales or sizes"),
        ("TopK", [X, [4]], {}, r"k in \[0, 3\]"),
        ("Det", [X], {}, "square matrices"),
        ("GatherND", [X, [[0, 3]]], {}, r"indices in \[-3, 3\), got 3"),
        ("GatherND", [X, [[0, 0, 0]]], {}, "tuples of indices"),
        ("ScatterND", [X, [[0]], ones(2)], {}, r"updates of shape \[1, 3\]"),
        ("DepthToSpace", [ones(1, 3, 1, 1)], {"blocksize": 2}, "channels that 4 divides"),
        ("GridSample", [ones(1, 1, 2, 2), ones(1, 1, 1, 3)], {}, "a coordinate for each axis"),
        ("RoiAlign", [ones(1, 1, 2, 2), ones(1, 4), [1]], {}, r"batch indices in \[0, 1\), got 1"),
        ("RoiAlign", [ones(1, 1, 2, 2), np.float32([[0, 0, 1e9, 1]]), [0]], {}, "span at most"),
        ("DFT", [ones(1, 4, 2)], {"onesided": 1}, "a real input"),
        ("QuantizeLinear", [X, ones(2)], {}, r"a scale of shape \[3\]"),
        ("LSTM", [ones(2, 1, 3), ones(1, 8, 2), ones(1, 8, 2)], {}, r"W of shape \[1, 8, 3\]"),
        ("LSTM", [ones(2, 1, 2), ones(1, 8, 2), ones(1, 8, 2), None, np.int32([3])], {}, "got 3"),
    ],
)
def test_refusal(one_node, op_type, inputs, attributes, message):
    with pytest.raises(popart.popart_exception, match=f"{op_type} node.*{message}"):
        one_node(op_type, inputs, attributes).run()


@pytest.mark.parametrize(
    ("numbers", "texts"),
    [
        (np.float32([0.1, -3, np.inf, np.nan]), ["0.1", "-3", "INF", "NaN"]),
        (np.int64([2**63 - 1, -7]), ["9223372036854775807", "-7"]),
    ],
)
def test_casting_to_text_and_back(one_node, device, numbers, texts):
    (written,) = one_node("Cast", [numbers], {"to": TensorProto.STRING}, fed=[0]).run(device)
    assert written.tolist() == texts
    code = helper.np_dtype_to_tensor_dtype(numbers.dtype)
    (read,) = one_node("Cast", [written], {"to": code}).run(device)
    np.testing.assert_array_equal(read, numbers, strict=True)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "shape"),
    [
        ("RoiAlign", [ones(1, 2, 3, 3), ones(0, 4), np.int64([])], {}, (0, 2, 1, 1)),
        ("MaxRoiPool", [ones(1, 2, 3, 3), ones(0, 5)], {"pooled_shape": [2, 2]}, (0, 2, 2, 2)),
        ("GridSample", [ones(0, 2, 3, 3), ones(0, 1, 4, 2)], {}, (0, 2, 1, 4)),
        ("Resize", [ones(0, 2), None, None, [0, 5]], {"mode": "linear"}, (0, 5)),
        ("TopK", [ones(0, 3), [2]], {}, (0, 2)),
        ("CumSum", [ones(2, 0), 1], {"exclusive": 1}, (2, 0)),
        ("GatherND", [ones(2, 3), np.zeros((0, 1), int)], {}, (0, 3)),
        ("ScatterND", [ones(0, 3), np.zeros((0, 1), int), ones(0, 3)], {}, (0, 3)),
        ("GRU", [ones(2, 0, 1), ones(1, 3, 1), ones(1, 3, 1)], {}, (2, 1, 0, 1)),
        ("DFT", [ones(0, 4, 1)], {}, (0, 4, 2)),
    ],
)
def test_empty_tensors(one_node, device, op_type, inputs, attributes, shape):
    node = one_node(op_type, inputs, attributes)
    assert node.run(device)[0].shape == shape
    assert not any(dx.any() for dx in node.gradients(device=device))
