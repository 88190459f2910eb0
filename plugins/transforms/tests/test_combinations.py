"""However the work is arranged, the weights are those of plain training on the same batch."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import popart

Mode, Recomputation = popart.VirtualGraphMode, popart.RecomputationType
DECAY = {"defaultLearningRate": (0.05, False), "defaultWeightDecay": (0.1, True)}
MOMENTUM = DECAY | {"defaultMomentum": (0.9, True), "lossScaling": (4, True)}
CLIP = [popart.ClipNormSettings.clipAllWeights(0.3)]
OPTIMIZERS = {
    "SGD0": lambda: popart.SGD(DECAY, CLIP),
    "SGD1": lambda: popart.SGD(MOMENTUM),
    "SGD2": lambda: popart.SGD(MOMENTUM, [], popart.SGDAccumulatorAndMomentum.Separate),
    "Adam": lambda: popart.Adam(DECAY | {"defaultEps": (1e-3, True)}, clip_norm_settings=CLIP),
    "Lamb": lambda: popart.Adam(DECAY | {"defaultEps": (1e-3, True)}, popart.AdamMode.Lamb),
    "RMSProp": lambda: popart.Adaptive(MOMENTUM | {"defaultEps": (0.1, True)}),
}
# For each layer, a virtual graph or that and a stage.
LAYOUTS = {
    "none": (None,) * 3,
    "auto": (None,) * 3,
    "two": (0, 0, 1),
    "three": (0, 1, 2),
    "round trip": ((0, 0), (1, 1), (0, 2)),
    "shared": ((1, 0), (1, 1), (0, 2)),
}
SHARDED = popart.TensorLocationSettings(
    popart.TensorLocation(replicatedTensorSharding=popart.ReplicatedTensorSharding.On), 2, 2
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    micro_batches=st.sampled_from([1, 2, 5, 6]),
    replicas=st.integers(1, 3),
    batches=st.integers(1, 2),
    layout=st.sampled_from(list(LAYOUTS)),
    pipelined=st.booleans(),
    recomputation=st.sampled_from(Recomputation),
    marks=st.sets(st.integers(0, 2)),
    strategy=st.sampled_from(popart.MeanReductionStrategy),
    sharded=st.booleans(),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    device=st.sampled_from(["reference", "reference", "cpu"]),
)
@example(
    *(5, 3, 2, "round trip", True, Recomputation.Pipeline, set()),
    *(popart.MeanReductionStrategy.Running, True, "Lamb", "cpu"),
)
def test_any_arrangement_gives_the_weights_of_plain_training(
    network,
    options,
    data,
    assert_close,
    micro_batches,
    replicas,
    batches,
    layout,
    pipelined,
    recomputation,
    marks,
    strategy,
    sharded,
    optimizer,
    device,
):
    pipelined &= layout != "none"
    if pipelined and micro_batches < 5:
        micro_batches, batches = (1, 5) if micro_batches == 1 else (7, batches)
    chosen = options(
        micro_batches,
        replicas,
        virtualGraphMode={"none": Mode.Off, "auto": Mode.Auto}.get(layout, Mode.Manual),
        virtualGraphSplitRatios=[1, 1, 1],
        enablePipelining=pipelined,
        autoRecomputation=recomputation,
        accumulationAndReplicationReductionType=popart.ReductionType.Mean,
        meanAccumulationAndReplicationReductionStrategy=strategy,
    )
    if sharded:
        chosen.optimizerStateTensorLocationSettings = SHARDED
    rows = 2 * micro_batches * replicas
    whole, parts = network(rows), network(2, LAYOUTS[layout], marks=marks)
    make, anchors = OPTIMIZERS[optimizer], [whole.y]
    plain = whole.train(None, make(), anchors, batches=batches, device="reference")
    arranged = parts.train(chosen, make(), anchors, batches=batches, device=device)
    for x in data(2, batches, rows):
        actual, expected = (run(x=x)[whole.y].ravel() for run in (arranged, plain))
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)
    assert_close(arranged.read(), plain.read(), 1e-4, 1e-5)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("mode", [Recomputation.Standard, Recomputation.Pipeline])
def test_recomputation_changes_no_bit_with_dropout(network, options, data, device, pipelined, mode):
    weights, model = [], network(16, (0, 0, 0, 1, 1, 1), dropout=True)
    for each in Recomputation.NoRecompute, mode:
        chosen = (
            options(3, 2, enablePipelining=True, virtualGraphMode=Mode.Manual)
            if pipelined
            else options()
        )
        chosen.autoRecomputation = each
        run = model.train(chosen, OPTIMIZERS["SGD1"](), device=device)
        for x in data(3, 96 if pipelined else 16):
            run(x=x)
        weights.append(run.read())
    assert any(node.outputs[0].name.endswith("__re") for node in run.ir.ops_of_type("Dropout"))
    np.testing.assert_equal(*weights)


def test_random_numbers_follow_the_micro_batch_however_it_is_run(network, options, data):
    model, x = network(2, (0, 1, 1), dropout=True), np.tile(data(2), (6, 1))
    frozen = popart.SGD({"defaultLearningRate": (0, False)})
    piped = options(3, 2, enablePipelining=True, virtualGraphMode=Mode.Manual)
    results = []
    for chosen, batches in (options(), 6), (options(6), 1), (options(1, 2), 3), (piped, 1):
        run = model.train(chosen, frozen, [model.y], batches=batches, device="reference")
        results.append(np.reshape([run(x=x)[model.y] for _ in range(2)], (12, -1)))
    assert len(np.unique(results[0], axis=0)) == 12
    np.testing.assert_equal(results[1:], results[:1] * 3)
