"""Callbacks, conversions, diagnostics and the smaller parts of a session."""

import numpy as np
import onnx
import pytest

import popart


def test_callbacks_see_each_micro_batch_in_order(scaling):
    batches, results, done = iter([scaling.x, 2 * scaling.x]), np.zeros((2, 2, 3), "f"), []
    places = iter(results)
    callbacks = lambda *_: next(batches), done.append, lambda _: next(places), done.append
    scaling.infer(batches=2).session.run(popart.PyStepIOCallback(*callbacks))
    np.testing.assert_array_equal(results, [scaling.x * scaling.w * n for n in (1, 2)])
    assert done == ["x", "x", scaling.y, scaling.y]


def test_a_broadcast_input_reaches_every_replica(builder, start):
    settings = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    y = builder.aiOnnx.neg([builder.addInputTensor("FLOAT", [3], settings, "x")])
    options = popart.SessionOptions(enableReplicatedGraphs=True, replicatedGraphCount=2)
    x = np.arange(6, dtype="f").reshape(2, 3)
    found = start(builder, [y], batches=2, userOptions=options).run(x=x)[y]
    np.testing.assert_array_equal(found, np.stack([-x, -x], 1))


def test_weights_that_differ_between_replicas_are_refused(builder):
    settings = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Ungrouped))
    with pytest.raises(popart.popart_exception, match="share one value"):
        builder.addInitializedInputTensor(np.ones((2, 3), "f"), settings)


def test_an_anchored_weight_is_read_after_its_update(scaling, start):
    runner = start(scaling.builder, ["w"], loss=scaling.loss)
    np.testing.assert_array_equal(runner.run(x=scaling.x)["w"], scaling.w - scaling.x.sum(0) / 2)


def test_a_constant_has_a_gradient_although_its_readers_fold(builder, start):
    c = builder.aiOnnx.constant(np.float32([1, 2]))
    loss = builder.aiOnnx.reducesum([builder.aiOnnx.mul([c, c])])
    assert start(builder, ["Gradient___" + c], loss=loss).run()["Gradient___" + c].tolist() == [
        2,
        4,
    ]


def test_the_random_state_can_be_put_back(builder, start):
    y = builder.aiOnnx.randomuniform([4])
    runner = start(builder, [y])
    state, first = runner.session.getRNGState(), runner.run()[y]
    assert (runner.run()[y] != first).any()
    runner.session.setRNGState(state)
    np.testing.assert_array_equal(runner.run()[y], first)


def test_saved_floats_are_where_popart_programs_look(scaling):
    (saved,) = onnx.load_from_string(scaling.builder.getModelProto()).graph.initializer
    assert (list(saved.float_data), saved.raw_data) == ([1, 2, 3], b"")


def test_external_initializers(scaling, tmp_path):
    scaling.builder.saveInitializersExternally(["w"], tmp_path / "weights.bin")
    scaling.builder.saveModelProto(tmp_path / "model.onnx")
    assert (tmp_path / "weights.bin").read_bytes() == scaling.w.tobytes()
    (saved,) = onnx.load(tmp_path / "model.onnx").graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(saved), scaling.w)
    (tmp_path / "inner").mkdir()
    with pytest.raises(popart.popart_exception, match="external data must be"):
        scaling.builder.saveModelProto(tmp_path / "inner" / "model.onnx")


def test_a_model_in_halves_with_constants(scaling, start):
    transformer = popart.GraphTransformer(scaling.builder.getModelProto())
    transformer.convertFloatsToHalfs()
    transformer.convertInitializersToConstants(["w"])
    assert popart.Builder(transformer.getModelProto()).getInputTensorIds() == ["x"]
    found = start(transformer.getModelProto(), [scaling.y]).run(x=scaling.x)[scaling.y]
    np.testing.assert_array_equal(found, np.float16(scaling.x * scaling.w), strict=True)


def test_a_conversion_that_would_lose_a_value_changes_nothing(builder):
    builder.addInitializedInputTensor(np.int64([1, 2**40]), "large")
    transformer = popart.GraphTransformer(builder.getModelProto())
    before = transformer.getModelProto()
    with pytest.raises(popart.popart_exception, match="'large' holds 1099511627776"):
        transformer.convertINT64ToINT32()
    assert transformer.getModelProto() == before
    transformer.convertINT64ToINT32(clip=True)
    (saved,) = onnx.load_from_string(transformer.getModelProto()).graph.initializer
    assert list(saved.int32_data) == [1, 2**31 - 1]


def test_floating_point_checks_name_the_node(builder, start):
    y = builder.aiOnnx.log([builder.addInputTensor("FLOAT", [2], "x")], "culprit")
    runner = start(builder, [y], userOptions=popart.SessionOptions(enableFloatingPointChecks=True))
    runner.run(x=np.float32([1, 2]))
    with pytest.raises(popart.popart_exception, match="culprit"):
        runner.run(x=np.float32([1, 0]))


def test_drawings(scaling, tmp_path):
    scaling.train(userOptions=popart.SessionOptions(dotChecks={"Fwd0", "Final"}, logDir=tmp_path))
    drawn = {path.stem: path.read_text() for path in tmp_path.iterdir()}
    assert {name: "MulGrad" in text for name, text in drawn.items()} == {"Fwd0": 0, "Final": 1}


@pytest.mark.parametrize("mode", ["input_channels", "reducing_dim", "output_channels"])
def test_a_serialised_product_has_the_same_value_and_gradient(builder, start, mode):
    x, w = np.arange(8, dtype="f").reshape(2, 4), np.arange(24, dtype="f").reshape(4, 6)
    y = builder.aiOnnx.matmul(
        [builder.addInitializedInputTensor(a, n) for n, a in zip("xw", (x, w), strict=True)]
    )
    builder.setSerializeMatMul({y}, mode, 2)
    runner = start(builder, [y, "Gradient___w"], loss=builder.aiOnnx.reducesum([y]))
    assert len(runner.session.ir.ops_of_type("MatMul")) == 2
    found = runner.run()
    np.testing.assert_array_equal(found[y], x @ w)
    np.testing.assert_array_equal(found["Gradient___w"], x.T @ np.ones((2, 6)))


def test_simplifying_patterns_keep_the_result(builder, start):
    ops, x = builder.aiOnnx, builder.addInputTensor("FLOAT", [1, 4], "x")
    total = ops.sum(ops.split([ops.transpose([builder.aiGraphcore.scale([x], -1)])], 2))
    y = ops.cast([ops.expand([total, ops.constant(np.int64([2, 3]))])], "INT32")
    runner = start(builder, [y])
    kinds = [node.op_type for node in runner.session.ir.nodes]
    assert kinds == ["Neg", "Reshape", "Slice", "Slice", "Add", "Cast", "Expand"]
    assert runner.run(x=np.float32([[1, 2, 3, 4]]))[y].tolist() == [[-4] * 3, [-6] * 3]


def test_logging_follows_the_level(builder, capfd):
    x = builder.addInputTensor("FLOAT", [1])
    for level, op in (("DEBUG", builder.aiOnnx.abs), ("WARN", builder.aiOnnx.neg)):
        popart.getLogger().setLevel(level)
        op([x])
    logged = capfd.readouterr().err
    assert ("Abs" in logged, "Neg" in logged) == (True, False)


@pytest.mark.parametrize("method", ["randomnormallike", "randomuniformlike"])
def test_a_random_op_draws_the_same_without_its_input(builder, start, method):
    y = getattr(builder.aiOnnx, method)([builder.addInputTensor("FLOAT", [3], "x")])
    plain = start(builder, [y], patterns=popart.Patterns([])).run(x=np.zeros(3, "f"))
    np.testing.assert_array_equal(start(builder, [y]).run()[y], plain[y])


def test_dropout_of_a_constant_drops_in_training(builder, start):
    (y,) = builder.aiOnnx.dropout([builder.aiOnnx.constant(np.ones(8, "f"))], 1)
    z = builder.aiOnnx.mul([y, builder.addInitializedInputTensor(np.ones(8, "f"))])
    found = start(builder, [z], loss=builder.aiOnnx.reducesum([z])).run()[z]
    assert set(found) == {0, 2}


def test_saving_brings_the_hosts_copy_up_to_date(scaling, tmp_path):
    runner = scaling.train()
    runner.run(x=scaling.x)
    runner.session.modelToHost(tmp_path / "model.onnx")
    runner.session.weightsFromHost()
    np.testing.assert_array_equal(runner.weight("w"), scaling.w - scaling.x.sum(0) / 2)


def test_a_loss_scale_too_large_for_float16_comes_down(builder, start):
    loss = builder.aiGraphcore.l1loss([builder.addInitializedInputTensor(np.ones(2, "e"))], 1e-3)
    options, optimizer = popart.SessionOptions(), popart.SGD({"lossScaling": (2**17, False)})
    options.automaticLossScalingSettings.enabled = True
    names = ["finalLossScale", "Gradient___" + loss]
    found = start(
        builder, names, loss=loss, optimizer=optimizer, batches=3, userOptions=options
    ).run()
    assert found[names[0]].tolist() == [2**17, 2**16, 2**15]
    assert found[names[1]].tolist() == [np.inf, np.inf, 2**15]


def test_every_n_counts_micro_batches(scaling, start):
    options = popart.SessionOptions(enableGradientAccumulation=True, accumulationFactor=2)
    anchors = {"x": popart.AnchorReturnType("EveryN", 2)}
    runner = start(scaling.builder, anchors, loss=scaling.loss, batches=2, userOptions=options)
    x = np.arange(24, dtype="f").reshape(2, 2, 2, 3)
    np.testing.assert_array_equal(runner.run(x=x)["x"], x[:, 1])
