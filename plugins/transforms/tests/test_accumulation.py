import json

import numpy as np
import pytest

import popart

MEAN = {"accumulationAndReplicationReductionType": popart.ReductionType.Mean}
RUNNING = MEAN | {
    "meanAccumulationAndReplicationReductionStrategy": popart.MeanReductionStrategy.Running
}


@pytest.mark.parametrize(
    ("places", "count", "suffixes"),
    [
        ([(None, None)] * 2, 2, [""]),
        ([(0, None), (1, None)], 2, ["_VGraph0", "_VGraph1"]),
        ([(0, 0), (1, 1), (0, 2)], 5, ["_VGraph0_PStage2", "_VGraph0_PStage4", "_VGraph1_PStage3"]),
    ],
)
def test_a_running_mean_has_one_counter_for_each_place(start, options, places, count, suffixes):
    builder = popart.Builder()
    made = [builder.addInputTensor("FLOAT", [2, 2], "x")]
    for _ in places:
        weight = builder.addInitializedInputTensor(np.zeros((2, 2), np.float32))
        made.append(builder.aiOnnxOpset9.matmul([made[-1], weight]))
    made.append(builder.aiGraphcoreOpset1.l1loss(made[-1:], 0.1))
    for name, (ipu, stage) in zip(made[1:], [*places, places[-1]], strict=True):
        if ipu is not None:
            builder.virtualGraph(name, ipu)
        if stage is not None:
            builder.pipelineStage(name, stage)
    chosen = options(count, enablePipelining=stage is not None, **RUNNING)
    if ipu is not None:
        chosen.virtualGraphMode = popart.VirtualGraphMode.Manual
    ipus = {"numIPUs": 1 if ipu is None else 2}
    ir = start(builder, [made[-2]], chosen, made[-1], popart.Adam({}), device=ipus).ir
    expected = [popart.reservedCounterPrefix() + suffix for suffix in suffixes]
    counted = [node.inputs[0].name for node in ir.ops_of_type("Accumulate")]
    assert sorted(name for name in counted if "Counter___" in name) == expected
    assert ir.tensors.keys() >= set(expected)


def test_gradients_are_summed_by_default(network, options, data, assert_close):
    split = network(2).train(options(3, 2), popart.ConstSGD(0.1))
    whole = network(12).train(None, popart.ConstSGD(0.6))
    split(x=data(12)), whole(x=data(12))
    assert_close(split.read(), whole.read())
    assert not any("Counter___" in name for name in split.ir.tensors)
    contexts = {
        node["type"]: node["attributes"]["__execution_context"]
        for node in json.loads(split.session._serializeIr())["maingraph"]
    }
    assert (contexts["Accumulate"], contexts["SGD0VarUpdate"]) == (
        "Normal",
        "AccumulateOuterFragment",
    )


@pytest.mark.parametrize("shape", [(4, 3, 2), (4, 3, 1), (4, 1, 2), (2, 3, 2)])
def test_anchors_have_an_axis_for_batches_micro_batches_and_replicas(network, options, data, shape):
    model, x = network(2), data(*shape, 2)
    kinds = {"All": (), "EveryN": (2,), "Final": (), "Sum": ()}
    names = ["x", "UpdatedVar___tied"]
    for kind, period in kinds.items():
        anchors = dict.fromkeys(names, popart.AnchorReturnType(kind, *period))
        run = model.train(options(*shape[1:]), None, anchors, batches=shape[0])
        results = run(x=x)
        second = x.reshape(-1, *x.shape[2:])[1::2].reshape(-1, *x.shape[1:])
        expected = {"All": x, "EveryN": second, "Final": x[-1, -1], "Sum": x.sum((0, 1))}[kind]
        np.testing.assert_allclose(results["x"], expected.squeeze(), 1e-5, 1e-6)
        if kind != "Sum":
            np.testing.assert_array_equal(
                results[names[1]].reshape(-1, 4, 4)[-1], run.read()["tied"]
            )


def test_the_accumulator_has_the_type_that_is_asked_for(network, options):
    model = network(2, dtype=np.float16)
    for keywords, dtype in ({}, np.float32), ({"accum_type": popart.DataType.FLOAT16}, np.float16):
        run = model.train(options(2), popart.Adam({}, **keywords))
        assert run.ir.tensors["Accum___tied"].dtype == dtype
        assert "Accum___tied" not in run.session.streams.to_host_weights


def test_memory_does_not_grow_with_the_factor(network, options):
    sizes, model = set(), network(64)
    for count in 2, 64:
        run = model.train(options(count), anchors={model.y: popart.AnchorReturnType("Sum")})
        run.session.prepareDevice()
        sizes.add(run.session._session.device.temporary_bytes)
    assert max(sizes) - min(sizes) <= 4 * 64  # Only the micro-batches' numbers.


def test_synthetic_data_is_accumulated_too(network, options, assert_close):
    mode = {"syntheticDataMode": popart.SyntheticDataMode.RandomNormal}
    runs = [network(2).train(each) for each in (options(3, 2, **MEAN, **mode), options(**mode))]
    for run in runs:
        run()
    assert_close(*(run.read() for run in runs))


@pytest.mark.parametrize("count", [0, -1, 1.5])
def test_a_factor_must_be_whole(network, count):
    chosen = popart.SessionOptions(enableGradientAccumulation=True, accumulationFactor=count)
    with pytest.raises(popart.popart_exception, match="accumulationFactor must be a whole number"):
        network(2).train(chosen)
