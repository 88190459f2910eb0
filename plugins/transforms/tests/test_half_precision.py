import ml_dtypes
import numpy as np
import pytest

import popart

FACTOR = "lossScaleUpdateFactor"


@pytest.fixture
def descent(start):
    """The gradient of the weight is `x * scale`."""

    def make(weight, chosen, optimizer, scale=1.0, **keywords):
        builder = popart.Builder()
        x = builder.addInputTensor(popart.TensorInfo(weight), "x")
        y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(weight, "w")])
        y = builder.aiGraphcore.scale([builder.aiOnnx.cast([y], "FLOAT")], scale)
        loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
        return start(builder, [], chosen, loss, optimizer, **keywords)

    return make


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("value", [1, -1, 1.5, 2 - 2**-7, 0])
def test_stochastic_rounding_picks_a_neighbour_without_bias(descent, options, dtype, value):
    value = value or ml_dtypes.finfo(np.float16).smallest_subnormal * 8
    weight = np.full(20_000, value, dtype)
    below = np.nextafter(weight[:1], np.array([-9], dtype)).astype(float).item()
    optimizer = popart.ConstSGD((float(value) - below) / 4)
    for is_stochastic, share in (False, 0), (True, 0.25):
        run = descent(weight, options(enableStochasticRounding=is_stochastic), optimizer)
        run(x=np.ones_like(weight))
        after = run.read()["w"].astype(float)
        assert set(after) <= {float(value), below}
        assert (after == below).mean() == pytest.approx(share, abs=0.015)


def test_stochastic_rounding_follows_the_seed(network, options, data):
    def train(seed, mode=popart.RecomputationType.NoRecompute):
        chosen = options(2, 2, enableStochasticRounding=True, autoRecomputation=mode)
        run = network(2, dtype=np.float16).train(chosen, device="reference")
        run.session.setRandomSeed(seed)
        run(x=data(8))
        return run.read()["tied"].tobytes()

    assert train(1) == train(1, popart.RecomputationType.RecomputeAll) != train(2)


def test_a_static_scale_saves_a_gradient_from_underflow(descent):
    weight = np.zeros(3, np.float16)
    for scale, expected in (1, 0), (2**15, -(2.0**-7)):
        run = descent(weight, None, popart.ConstSGD(2.0**20, loss_scaling=scale), scale=2.0**-27)
        run(x=np.ones_like(weight))
        assert run.read()["w"].tolist() == [expected] * 3


def automatic(options, *counts, **settings):
    settings = popart.AutomaticLossScalingSettings(enabled=True, **settings)
    return options(*counts, automaticLossScalingSettings=settings)


@pytest.mark.parametrize("counts", [(), (2, 2)])
@pytest.mark.parametrize("period", [1, 2])
def test_the_scale_climbs_to_the_edge_and_changes_no_update(descent, options, counts, period):
    weight, parts = np.zeros(3, np.float16), int(np.prod(counts))
    run = descent(
        weight, automatic(options, *counts, updatePeriod=period), popart.ConstSGD(2.0**-12), 512
    )
    factors = []
    for _ in range(8 * period):
        run(x=np.ones(3 * parts))
        factors.append(run.read(FACTOR)[FACTOR].item())
    assert factors[period - 1 :: period] == [2, 4, 8, 16, 8, 16, 8, 16]  # 512 * 16 is the edge.
    assert run.read()["w"].tolist() == [-period * parts] * 3


def test_an_update_that_overflows_is_skipped(descent, options):
    run = descent(np.ones(3, np.float16), automatic(options), popart.Adam({}), 2.0**17)
    for factor in 0.5, 0.25:
        run(x=np.ones(3))
        state = run.read("w", "Accl1___w", "Step___w", FACTOR)
        assert [x.max() for x in state.values()] == [1, 0, 0, factor]
    run(x=np.ones(3))
    np.testing.assert_allclose(run.read()["w"], 0.9, 1e-3)


def test_half_precision_through_a_pipeline(network, options, data, assert_close):
    chosen = automatic(options, 5, 2)
    chosen.virtualGraphMode, chosen.enablePipelining = popart.VirtualGraphMode.Manual, True
    chosen.autoRecomputation = popart.RecomputationType.Pipeline
    half = network(2, (0, 1, 2), dtype=np.float16).train(chosen, popart.ConstSGD(0.01))
    single = network(20).train(None, popart.ConstSGD(0.1))
    for x in data(3, 20):
        half(x=x), single(x=x)
    assert_close(half.read(), single.read(), 0, 2e-3)


def test_anchored_gradients_carry_the_factor(network, options, data):
    model = network(2, dtype=np.float16)
    seed = popart.reservedGradientPrefix() + model.loss
    run = model.train(automatic(options), popart.ConstSGD(0.1, loss_scaling=4), [seed])
    assert [run(x=data(2))[seed] for _ in range(3)] == [4, 8, 16]


def test_bad_settings_are_refused(network, options):
    for settings in {"binEdgeLocation": 2.0}, {"updatePeriod": 0}, {"toTrackTensors": ["x"]}:
        with pytest.raises(popart.popart_exception, match=next(iter(settings))):
            network(2, dtype=np.float16).train(automatic(options, **settings))


@pytest.mark.parametrize("resets", [False, True])
def test_a_saved_session_resumes_with_the_same_bits(
    network, start, options, data, tmp_path, resets
):
    chosen, path = automatic(options, 2, 2, updatePeriod=2), tmp_path / "saved.onnx"
    chosen.enableStochasticRounding = True
    model, batches = network(2, dropout=True, dtype=np.float16), data(6, 8)
    settings = {"loss": model.loss, "optimizer": popart.Adam({}), "device": "reference"}
    unbroken = start(model.builder, [], chosen, **settings)
    for x in batches[:3]:
        unbroken(x=x)
    unbroken.session.modelToHost(path)
    resumed = start(model.builder if resets else popart.Builder(path), [], chosen, **settings)
    if resets:
        resumed.session.resetHostWeights(path)
        resumed.session.weightsFromHost()
    for x in batches[3:]:
        unbroken(x=x), resumed(x=x)
    np.testing.assert_equal(resumed.read("tied", FACTOR), unbroken.read("tied", FACTOR))
