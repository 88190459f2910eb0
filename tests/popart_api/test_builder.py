import numpy as np
import onnx
import onnxruntime
import pytest

import popart
from popart.plugin import Placement

Error = popart.popart_exception
DATA = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 4)).astype(np.float32)


def checked(builder):
    model = onnx.load_from_string(builder.getModelProto())
    onnx.checker.check_model(model, full_check=True)
    return model


def in_onnx_runtime(builder, **inputs):
    checked(builder)
    return onnxruntime.InferenceSession(builder.getModelProto()).run(None, inputs)


def test_names_and_scopes(builder):
    first, second = (builder.addInputTensor(popart.TensorInfo(DATA)) for _ in range(2))
    weight = builder.addInitializedInputTensor(DATA)
    assert (first, second, weight) == ("input", "input/1", "init_input")
    assert builder.addInputTensor("FLOAT", [1], "input/2") == "input/2"
    assert builder.addInputTensor("FLOAT", [1]) == "input/3"
    assert [builder.aiOnnx.add([first, second]) for _ in range(2)] == ["Add:0", "Add:0/1"]
    with builder.nameScope("outer"), builder.nameScope("inner"):
        assert builder.aiOnnx.split([first], 2) == ["outer/inner/Split:0", "outer/inner/Split:1"]
        assert builder.getNameScope("x") == "outer/inner/x"
    assert builder.getNameScope() == ""
    assert builder.getTrainableTensorIds() == [weight]


@pytest.mark.parametrize("opset", range(6, onnx.defs.onnx_opset_version() + 1))
def test_every_opset_builds_a_valid_model(opset, start):
    builder = popart.Builder()
    view = getattr(builder, f"aiOnnxOpset{opset}")
    x = builder.addInputTensor(popart.TensorInfo(DATA), "x")
    halves = view.split([builder.reshape_const(view, [x], [6, -1])], 2, 1)
    y = builder.aiOnnx.cast([view.sub(halves)], "DOUBLE")
    builder.addOutputTensor(y)
    assert (builder.getTensorShape(y), builder.getTensorDtypeString(y)) == ([6, 2], "float64")
    assert checked(builder).opset_import[0].version == opset
    rows = DATA.reshape(6, 4)
    np.testing.assert_array_equal(start(builder, [y]).run(x=DATA)[y], rows[:, :2] - rows[:, 2:])


def test_positional_arguments_are_in_popart_order(builder, start):
    image = np.random.default_rng(0).normal(size=(1, 2, 6, 6)).astype(np.float32)
    x = builder.addInputTensor(popart.TensorInfo(image), "x")
    w = builder.addInitializedInputTensor(image[:, :, :3, :3])
    y = builder.aiOnnx.conv([x, w], [1, 1], 1, [], [1, 1, 1, 1], [2, 1], "first")
    [y] = builder.aiOnnx.maxpool([y], 1, [2, 2], auto_pad="SAME_UPPER")
    builder.addOutputTensor(y)
    assert builder.getTensorShape(y) == [1, 1, 3, 6]
    assert checked(builder).graph.node[0].name == "first"
    [expected] = in_onnx_runtime(builder, x=image)
    np.testing.assert_allclose(start(builder, [y]).run(x=image)[y], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "function"),
    [
        *[
            (f"reduce{name}", np.array)
            for name in ("min", "max", "sum", "mean", "prod", "logsumexp")
        ],
        ("reducel1", np.abs),
        ("reducel2", np.abs),
        ("reducesumsquare", np.square),
        ("reducelogsum", np.log),
    ],
)
def test_empty_axes_reduce_nothing_in_any_tool(builder, start, method, function):
    data = DATA if function is np.log else DATA - 1
    x = builder.addInputTensor(popart.TensorInfo(data), "x")
    y = getattr(builder.aiOnnx, method)([x], axes=range(0), keepdims=False)
    builder.addOutputTensor(y)
    for result in (*in_onnx_runtime(builder, x=data), start(builder, [y]).run(x=data)[y]):
        np.testing.assert_allclose(result, function(data), rtol=1e-5, strict=True)


def test_graphcore_arguments(builder, start):
    x = builder.addInputTensor("FLOAT", [2, 2], "x")
    labels = builder.addInputTensor("INT32", [2], "labels")
    nll = builder.aiGraphcore.nllloss(
        [x, labels], popart.ReductionType.NoReduction, ignoreIndex=1, inputIsLogProbability=True
    )
    l1 = builder.aiGraphcoreOpset1.l1loss([x], **{"lambda": 2}, debugContext="penalty")
    assert builder.getStringNodeAttribute("reduction", {nll}) == "None"
    assert builder.getFloatNodeAttribute("lambda", {l1}) == 2
    results = start(builder, [nll, l1]).run(x=[[-1, -2], [-3, -4]], labels=[0, 1])
    assert (results[nll].tolist(), results[l1]) == ([1, 0], 5)


def test_shape_arithmetic_is_followed(builder):
    x = builder.addInputTensor("FLOAT", [2, 3, 4])
    order = builder.aiOnnx.constant(np.array([2, 0, 1]))
    shape = builder.aiOnnx.gather([builder.aiOnnx.shape([x]), order])
    assert builder.getTensorShape(builder.aiOnnx.reshape([x, shape])) == [4, 2, 3]


def test_open_shapes_and_unknown_ops_do_not_stop_building(builder):
    x = builder.addInputTensor("FLOAT", ["batch", 3])
    y = builder.aiOnnx.matmul([x, builder.addInitializedInputTensor(DATA[0])])
    assert builder.getTensorShape(y) == [-1, 4]
    builder.addOutputTensor(y)
    assert checked(builder).graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    z = builder.aiOnnx.relu(builder.customOp("Mystery", 1, "org.example", [y], {"sizes": [1, 2]}))
    with pytest.raises(Error, match="type of 'Relu:0' is unknown"):
        builder.getTensorShape(z)


def test_a_loaded_model_goes_on(scaling, start, tmp_path):
    scaling.builder.saveModelProto(tmp_path / "model.onnx")
    builder = popart.Builder(str(tmp_path / "model.onnx"))
    assert builder.isInitializer("w")
    assert builder.getOutputTensorIds() == [scaling.y]
    square = builder.aiOnnx.mul([scaling.y, scaling.y])
    assert (square, builder.getTensorShape(square)) == ("Mul:0/1", [2, 3])
    result = start(builder, [square]).run(x=scaling.x)[square]
    np.testing.assert_array_equal(result, (scaling.x * scaling.w) ** 2)


def test_an_initializer_is_copied(builder):
    data = DATA.copy()
    builder.addInitializedInputTensor(data.T)
    data[...] = 0
    stored = onnx.load_from_string(builder.getModelProto()).graph.initializer[0]
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(stored), DATA.T)


def test_placement_reaches_the_ir(builder, start):
    x = builder.addInputTensor("FLOAT", [2])
    with builder.virtualGraph(1), builder.pipelineStage(2):
        with builder.virtualGraph(3):
            a = builder.aiOnnx.exp([x])
        assert (builder.getVirtualGraph(), builder.hasExecutionPhase()) == (1, False)
        b = builder.aiOnnx.neg([a])
    c = builder.aiOnnx.abs([b])
    builder.executionPhase(c, 4)
    builder.virtualGraph({c})
    builder.addOutputTensor(c)
    assert (builder.hasVirtualGraph(), builder.getVirtualGraph(a)) == (False, 3)
    checked(builder)
    placements = [node.placement for node in start(builder, [c]).session.ir.nodes]
    assert placements == [Placement(3, 2), Placement(1, 2), Placement(0, None, 4)]


def test_attributes_can_change_a_shape(builder):
    y = builder.aiOnnx.transpose([builder.addInputTensor(popart.TensorInfo(DATA))])
    z = builder.aiOnnx.neg([y])
    builder.addNodeAttribute("perm", [1, 0, 2], {y})
    assert builder.getInt64VectorNodeAttribute("perm", {y}) == [1, 0, 2]
    assert builder.getTensorShape(z) == [3, 2, 4]
    with pytest.raises(Error, match="already has 'perm'"):
        builder.addNodeAttribute("perm", [0, 1, 2], {y})
    with pytest.raises(Error, match="is INTS, not FLOAT"):
        builder.getFloatNodeAttribute("perm", {y})
    builder.removeNodeAttribute("perm", {y})
    assert (builder.getAllNodeAttributeNames({y}), builder.getTensorShape(z)) == ([], [4, 3, 2])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.aiOnnx.matmul(["x", "x"]), "MatMul node that makes 'MatMul:0'"),
        (lambda b: b.aiOnnx.add(["x", "xx"]), "no tensor named 'xx'"),
        (lambda b: b.aiOnnx.add(["x"]), r"needs 2 input\(s\), got 1"),
        (lambda b: b.aiOnnx.relu("x"), "needs a list of inputs"),
        (lambda b: b.aiOnnx.concat(["x"]), "needs 'axis'"),
        (lambda b: b.aiOnnx.softmax(["x"], axes=1), "did you mean 'axis'"),
        (lambda b: b.aiOnnx.softmax(["x"], axis=0.5), "attribute 'axis'"),
        (lambda b: b.aiOnnx.sofmax, "did you mean 'softmax'"),
        (lambda b: b.aiOnnxOpset11, "uses opset 10"),
        (lambda b: b.aiGraphcore.l1loss(["x"]), "needs 'lambda'"),
        (lambda b: b.virtualGraph("x", 0), "needs outputs of one node"),
        (lambda b: b.addInputTensor("FLAOT", [1]), "did you mean 'FLOAT'"),
        (lambda b: b.setSerializeMatMul("x", "input_channel"), "did you mean 'input_channels'"),
        (lambda b: b.addUntypedInputTensor(), "only a subgraph"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, message):
    builder = popart.Builder(opsets={"ai.onnx": 10, "ai.graphcore": 1})
    builder.addInputTensor("FLOAT", [2, 3], "x")
    before = builder.getModelProto()
    with pytest.raises(Error, match=message):
        mistake(builder)
    assert builder.getModelProto() == before
