import numpy as np
import onnx
import onnxruntime
import pytest

import popart
from popart.plugin import PopartWarning

Error = popart.popart_exception
NEW = np.array([7, 8, 9], np.float32)


def momentum(decay=0.1):
    return popart.SGD({"defaultMomentum": (0.9, True), "defaultWeightDecay": (decay, False)})


def test_the_host_and_the_device_each_have_a_copy(scaling):
    runner = scaling.train()
    runner.run(x=scaling.x)
    with pytest.warns(PopartWarning, match="call weightsToHost"):
        np.testing.assert_array_equal(runner.on_host("w"), scaling.w)
    runner.session.writeWeights(popart.PyWeightsIO({"w": NEW}))
    np.testing.assert_array_equal(runner.on_host("w"), NEW)
    trained = scaling.w - 0.5 * scaling.x.sum(0)
    np.testing.assert_array_equal(runner.run(x=scaling.x)[scaling.y], scaling.x * trained)
    runner.session.weightsFromHost()
    np.testing.assert_array_equal(runner.run(x=scaling.x)[scaling.y], scaling.x * NEW)


def test_weights_from_host_goes_back_under_the_present_optimizer(scaling):
    restarted, fresh = scaling.train(momentum(0.1)), scaling.train(momentum(0.4))
    restarted.run(x=scaling.x)
    restarted.session.updateOptimizerFromHost(momentum(0.4))
    restarted.session.weightsFromHost()
    for runner in (restarted, fresh, restarted, fresh):
        runner.run(x=scaling.x)
    np.testing.assert_allclose(restarted.weight("w"), fresh.weight("w"), rtol=1e-6)


def test_decay_acts_on_the_written_weight(scaling):
    runner = scaling.train(momentum(0.5))
    runner.session.writeWeights(popart.PyWeightsIO({"w": NEW}))
    runner.session.weightsFromHost()
    runner.run(x=0 * scaling.x)
    np.testing.assert_allclose(runner.weight("w"), NEW * (1 - 0.1 * 0.5), rtol=1e-6)


@pytest.mark.parametrize("make", [momentum, lambda: popart.Adam({})])
def test_a_saved_model_resumes_exactly(scaling, tmp_path, make):
    path = str(tmp_path / "model.onnx")
    first, reset = scaling.train(make()), scaling.train(make())
    first.run(x=scaling.x)
    first.session.modelToHost(path)
    reset.run(x=-scaling.x)
    reset.session.resetHostWeights(path)
    with pytest.raises(Error, match="call weightsFromHost"):
        reset.run(x=scaling.x)
    reset.session.weightsFromHost()
    loaded = scaling.train(make(), path)
    for runner in (first, reset, loaded):
        runner.run(x=1 - scaling.x)
    for runner in (reset, loaded):
        np.testing.assert_array_equal(runner.weight("w"), first.weight("w"))


@pytest.mark.parametrize("with_state", [True, False])
def test_other_tools_get_the_trained_weights(builder, start, tmp_path, with_state):
    x = builder.addInputTensor("FLOAT", [3], "x")
    y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(NEW, "w")])
    builder.addOutputTensor(y)
    options = popart.SessionOptions(disableOptimizerStateTensorStreams=not with_state)
    loss = builder.aiOnnx.reducesum([y])
    runner = start(builder, loss=loss, optimizer=momentum(0), userOptions=options)
    runner.run(x=NEW)
    runner.session.modelToHost(path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert len(onnx.load(path).graph.initializer) == 1 + with_state
    [result] = onnxruntime.InferenceSession(path).run(None, {"x": NEW})
    np.testing.assert_allclose(result, 0.9 * NEW**2, rtol=1e-6)
    np.testing.assert_array_equal(start(path, [y]).run(x=NEW)[y], result)


def test_unsent_weights_are_not_silently_left_out_of_a_file(scaling, tmp_path):
    session = scaling.train().session
    session.writeWeights(popart.PyWeightsIO({"w": NEW}))
    with pytest.raises(Error, match="'w' are not on the device yet"):
        session.modelToHost(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_bad_write_takes_nothing(scaling):
    runner = scaling.train()
    with pytest.raises(Error, match="no weight named 'v'"):
        runner.session.writeWeights(popart.PyWeightsIO({"w": NEW, "v": NEW}))
    np.testing.assert_array_equal(runner.on_host("w"), scaling.w)


def test_inference_weights_are_constant_unless_asked(scaling):
    other = popart.Builder()
    other.addInitializedInputTensor(NEW, "w")
    other.addInitializedInputTensor(NEW, "extra")
    with pytest.raises(Error, match="constantWeights"):
        scaling.infer().session.resetHostWeights(other.getModelProto(), True)
    runner = scaling.infer(userOptions=popart.SessionOptions(constantWeights=False))
    with pytest.raises(Error, match="no weight named 'extra'"):
        runner.session.resetHostWeights(other.getModelProto())
    runner.session.resetHostWeights(other.getModelProto(), True)
    runner.session.weightsFromHost()
    np.testing.assert_array_equal(runner.run(x=scaling.x)[scaling.y], scaling.x * NEW)


def test_a_seed_repeats_random_numbers(builder, start):
    [y] = builder.aiOnnx.dropout([builder.addInitializedInputTensor(np.ones(99, np.float32))], 1)
    runner = start(builder, [y], loss=builder.aiGraphcore.l1loss([y], 1.0))
    masks = []
    for seed in (2**40 + 5, 5, 2**40 + 5):
        runner.session.setRandomSeed(seed)
        masks.append((runner.run()[y] == 0).tolist())
        assert runner.session.getRandomSeed() == seed
    assert masks[0] == masks[2] != masks[1]
