import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import popart
from popart_devices.ipu.chips import CHIPS
from popart_devices.ipu.planner.partition import Product, partition
from popart_devices.ipu.validation.__main__ import score
from popart_devices.ipu.validation.scoring import read_rows

BOW = CHIPS["bow"]


def test_recomputation_trades_memory_for_cycles(start):
    plain = start(16, 8192, train=True).profile()
    saving = start(16, 8192, train=True, autoRecomputation=popart.RecomputationType.Standard)
    assert saving.profile().tile_memory.max() < plain.tile_memory.max()
    assert saving.profile().cycles > plain.cycles


def test_deeper_accumulation_shrinks_the_bubble(pipeline):
    synthetic = {"syntheticDataMode": popart.SyntheticDataMode.Zeros, "batch": 4096}
    short, deep, deepest = (pipeline(n, **synthetic).profile().bubble for n in (7, 32, 1024))
    assert short > deep > deepest > 0


def test_synthetic_data_removes_the_host_streams(start):
    streamed = start().profile()
    synthetic = start(syntheticDataMode=popart.SyntheticDataMode.Zeros).profile()
    assert (streamed.unmeasured, synthetic.unmeasured) == (["host I/O"], [])
    assert synthetic.cycles < streamed.cycles


def test_io_tiles_overlap_the_streams(start):
    assert start(16, numIOTiles=32).getCycleCount() < start(16).getCycleCount()


def test_a_step_takes_as_long_as_its_batches(start):
    assert start(batches=10).getCycleCount() == pytest.approx(10 * start().getCycleCount(), abs=10)


def test_the_ops_of_one_ipu_add_up_to_the_step(start):
    session = start(train=True, enableGradientAccumulation=True, accumulationFactor=3)
    assert session.getCycleCount("inner_ipu_0") == pytest.approx(session.getCycleCount(), abs=1)
    with pytest.raises(popart.popart_exception, match="inner_ipu_1"):
        session.getCycleCount("inner_ipu_1")


def test_weights_and_optimizer_state_are_always_live(start):
    def always(width, **options):
        return start(1, width=width, **options).profile().always_live.sum()

    weights = 4 * (2048**2 - 1024**2)
    assert always(2048) - always(1024) == pytest.approx(weights, rel=0.02)
    assert always(2048, train=True) - always(1024, train=True) == pytest.approx(3 * weights, 0.02)


@pytest.mark.parametrize(
    ("location", "unmeasured"),
    [
        (popart.TensorLocation(popart.TensorStorage.OffChip), "streaming memory"),
        (
            popart.TensorLocation(popart.TensorStorage.OnChip, popart.ReplicatedTensorSharding.On),
            "collectives",
        ),
    ],
)
def test_optimizer_state_can_leave_the_tiles(start, location, unmeasured):
    common = {"width": 1024, "train": True, "enableReplicatedGraphs": True}
    common["replicatedGraphCount"] = 4
    moved = popart.TensorLocationSettings(location)
    profile = start(**common, optimizerStateTensorLocationSettings=moved).profile()
    saved = start(**common).profile().always_live.sum() - profile.always_live.sum()
    assert saved > 0.6 * 4 * 2 * 4 * 1024**2
    assert unmeasured in profile.unmeasured


def test_half_partials_are_faster_and_a_low_proportion_is_smaller(start):
    def profile(**choices):
        return start(1, 8192, 2048, dtype=np.float16, matmulOptions=choices).profile()

    assert profile(partialsType="half").cycles < profile().cycles
    tight = profile(availableMemoryProportion="0.1")
    assert tight.tile_memory.max() < profile().tile_memory.max()
    assert tight.cycles > profile().cycles


@pytest.mark.parametrize("key", ["partialsType", "availableMemoryProportion"])
def test_bad_choices_are_refused(start, key):
    with pytest.raises(popart.popart_exception, match=f"MatMul.*{key}.*'much'"):
        start(matmulOptions={key: "much"}).profile()


def test_the_largest_batch_fits_and_the_next_does_not(start):
    device = popart.DeviceManager().createIpuModelDevice({"chip": "bow", "tilesPerIPU": 4})
    batch = start(device=device).profile().largest_batch()
    assert start(batch=batch, device=device).profile().fits
    assert not start(batch=batch + 1, device=device).profile().fits


def test_a_recurrent_layer_costs_in_proportion_to_its_length():
    def cycles(length):
        builder = popart.Builder()
        x = builder.addInputTensor("FLOAT", [length, 4, 8])
        weights = [builder.addInitializedInputTensor(np.ones((1, 32, 8), "f")) for _ in range(2)]
        [y] = builder.aiOnnx.lstm([x, *weights], 1, hidden_size=8)
        device = popart.DeviceManager().createIpuModelDevice({"chip": "bow"})
        flow = popart.DataFlow(1, [y])
        profile = popart.InferenceSession(builder.getModelProto(), flow, device).profile()
        return next(each.cycles for each in profile.ops if each.name == "LSTM")

    assert cycles(200) == pytest.approx(2 * cycles(100), rel=0.1)


sizes = st.integers(1, 5000)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 40), sizes, sizes, sizes, st.sampled_from([2, 4]), st.floats(0.1, 1))
def test_a_partition_is_possible_and_never_beats_the_peak(groups, m, k, n, width, proportion):
    plan = partition(Product(groups, m, k, n, width, width), BOW, proportion)
    peak = BOW.half_flops if width == 2 else BOW.float_flops
    assert plan.tiles <= BOW.tiles
    assert plan.multiply * plan.rounds * plan.tiles * peak >= 2 * groups * m * k * n
    if groups == 1:
        assert plan.temporary_bytes <= proportion * BOW.tile_bytes


def test_kernels_matmuls_and_resnet_match_the_hardware():
    rows = [x for x in read_rows() if x.id.startswith(("amp-", "mm-", "rn50-fp32-syn"))]
    assert len(rows) == 58
    assert score({row: row.predict() / row.measured for row in rows})
    assert not score({row: 1.2 * row.predict() / row.measured for row in rows[:8]})
