import itertools
import json

import numpy as np
import pytest
import torch

import popart
from popart.plugin import PopartWarning

IMAGE = np.array([1, 2, 3, 4], np.float32).reshape(1, 1, 2, 2)
# Each path from a 1x1 kernel to the loss 0.1 mean|y| adds 0.1 mean(IMAGE) to its gradient.
KERNEL, TRAINED_KERNEL = 0.25, 0.25 - 0.5 * 0.1 * 2.5


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize(
    ("variant", "prefixes"),
    [("Combined", ["Accl", "AcclToUpdate", "AcclFinalOut"]), ("Separate", ["Accl1"])],
)
def test_weights_with_one_gradient_keep_separate_state(builder, start, variant, prefixes, nesterov):
    data, *values = np.random.default_rng(0).normal(size=(4, 4, 4)).astype(np.float32)
    total, names = builder.addInputTensor("FLOAT", [4, 4], "x"), ["p", "q", "r"]
    for name, value in zip(names, values, strict=True):
        total = builder.aiOnnx.add([total, builder.addInitializedInputTensor(value, name)])
    optimizer = popart.SGD(
        {"defaultMomentum": (0.9, True), "nesterov": (nesterov, False)},
        accumulatorAndMomentum=popart.SGDAccumulatorAndMomentum[variant],
    )
    runner = start(builder, loss=builder.aiGraphcore.l1loss([total], 1.0), optimizer=optimizer)
    nodes = json.loads(runner.session._serializeIr(popart.IrSerializationFormat.JSON))["maingraph"]
    tensors = {each["name"] for node in nodes for each in node["inputs"] + node["outputs"]}
    for prefix, name in itertools.product(prefixes, names):
        assert getattr(popart, f"reserved{prefix}Prefix")() + name in tensors

    weights = [torch.tensor(value, requires_grad=True) for value in values]
    peer = torch.optim.SGD(weights, lr=0.1, momentum=0.9, nesterov=nesterov)
    for _ in range(10):
        runner.run(x=data)
        peer.zero_grad()
        sum(weights, torch.tensor(data)).abs().mean().backward()
        peer.step()
    for name, weight in zip(names, weights, strict=True):
        np.testing.assert_allclose(runner.weight(name), weight.detach(), atol=1e-6)


@pytest.fixture
def train_past_a_block(builder, start):
    """Trains one step on conv(x, open) + DontTrain(conv(x, blocked))."""
    x = builder.addInputTensor(popart.TensorInfo(IMAGE), "x")

    def train(open_kernel, blocked_kernel):
        paths = {
            kernel: builder.aiOnnx.conv([x, kernel]) for kernel in (open_kernel, blocked_kernel)
        }
        blocked = builder.customOp("DontTrain", 1, "com.acme", [paths[blocked_kernel]], {})
        y = builder.aiOnnx.add([*blocked, paths[open_kernel]])
        runner = start(builder, [y], loss=builder.aiGraphcore.l1loss([y], 0.1))
        np.testing.assert_allclose(runner.run(x=IMAGE)[y], 2 * KERNEL * IMAGE)
        updates = runner.session.ir.ops_of_type("SGD0VarUpdate")
        return runner, [node.inputs[0].name for node in updates]

    return train


def kernel(builder, name, count=1):
    return builder.addInitializedInputTensor(np.full((count, 1, 1, 1), KERNEL, np.float32), name)


def test_a_weight_behind_a_block_is_not_trained(builder, train_past_a_block):
    with pytest.warns(PopartWarning, match="'behind' is not trained: DontTrain"):
        runner, updated = train_past_a_block(kernel(builder, "open"), kernel(builder, "behind"))
    assert updated == ["open"]
    assert runner.weight("open").item() == pytest.approx(TRAINED_KERNEL)
    assert runner.weight("behind").item() == KERNEL


def test_a_weight_trains_through_its_open_path_alone(builder, train_past_a_block):
    shared = kernel(builder, "shared")
    runner, updated = train_past_a_block(shared, shared)
    assert updated == [shared]
    assert runner.weight(shared).item() == pytest.approx(TRAINED_KERNEL)


def test_one_blocked_output_silences_a_split(builder, train_past_a_block):
    halves = builder.aiOnnx.split([kernel(builder, "both", 2)], 2, 0, [1, 1])
    with pytest.warns(PopartWarning, match="'both' is not trained"):
        runner, updated = train_past_a_block(*halves)
    assert updated == []
    assert runner.weight("both").ravel().tolist() == [KERNEL, KERNEL]


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axes", [None, [], [0], [-1], [1, -3], [2, 1], [0, -1, -2]])
def test_reduce_min_and_its_gradient(builder, start, axes, keepdims):
    data = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    y = builder.aiOnnx.reducemin([builder.addInitializedInputTensor(data, "w")], axes, keepdims)
    total = builder.aiOnnx.unsqueeze([builder.aiOnnx.reducesum([y], keepdims=False)], [0])
    of_total, of_w = (popart.reservedGradientPrefix() + name for name in (total, "w"))
    runner = start(builder, [y, of_total, of_w], loss=builder.aiGraphcore.identityloss([total]))
    results = runner.run()
    w = torch.tensor(data, requires_grad=True)
    expected = w if axes == [] else w.amin(axes or (0, 1, 2), keepdims)
    expected.sum().backward()
    np.testing.assert_array_equal(results[y], expected.detach().numpy(), strict=True)
    np.testing.assert_array_equal(results[of_total], np.ones(1, np.float32), strict=True)
    np.testing.assert_array_equal(results[of_w], w.grad.numpy(), strict=True)
    np.testing.assert_allclose(runner.weight("w"), data - 0.5 * w.grad.numpy())


def test_a_step_updates_after_each_batch(scaling):
    runner = scaling.train(batches=3)
    results = runner.run(x=np.stack([scaling.x] * 3))[scaling.y]
    weights = [scaling.w - 0.5 * count * scaling.x.sum(0) for count in range(4)]
    np.testing.assert_array_equal(results, [scaling.x * w for w in weights[:3]])
    np.testing.assert_array_equal(runner.weight("w"), weights[3])


def test_an_anchored_gradient_carries_the_loss_scale(scaling, start):
    def optimizer(rate, scale):
        return popart.SGD({"defaultLearningRate": (rate, False), "lossScaling": (scale, False)})

    runner = start(scaling.builder, ["Gradient___w"], loss=scaling.loss, optimizer=optimizer(1, 2))
    runner.session.updateOptimizerFromHost(optimizer(0.25, 8))
    np.testing.assert_array_equal(runner.run(x=scaling.x)["Gradient___w"], 8 * scaling.x.sum(0))
    np.testing.assert_array_equal(runner.weight("w"), scaling.w - 0.25 * scaling.x.sum(0))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": np.ones((2, 3))}, "missing input: needs an array for 'labels'"),
        (
            {"x": np.ones((3, 2)), "labels": [0, 1]},
            r"'x' needs float32\[2, 3\], got shape \[3, 2\]",
        ),
        ({"x": np.ones((2, 3)), "label": [0, 1]}, "did you mean 'labels'"),
        ({"x": np.ones((2, 3)), "labels": [0, 3]}, "Nll.*3"),
        ({"x": np.ones((2, 3)), "labels": [0, 2**32]}, "4294967296, which does not fit"),
    ],
)
def test_bad_input_leaves_weights_and_state_alone(scaling, start, inputs, message):
    builder = scaling.builder
    labels = builder.addInputTensor("INT32", [2], "labels")
    loss = builder.aiGraphcore.nllloss([builder.aiOnnx.softmax([scaling.y]), labels])
    runner = start(builder, loss=loss, optimizer=popart.Adam({}))
    with pytest.raises(popart.popart_exception, match=message):
        runner.run(**inputs)
    np.testing.assert_array_equal(runner.weight("w"), scaling.w)
    assert runner.weight("Step___w") == 0
