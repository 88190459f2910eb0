from collections import Counter

import numpy as np
import pytest

import popart

Mode = popart.VirtualGraphMode
PIPELINE = {"virtualGraphMode": Mode.Manual, "enablePipelining": True}


@pytest.mark.parametrize("pipelined", [False, True])
def test_only_copies_read_from_another_ipu(network, options, pipelined):
    chosen = options(5, virtualGraphMode=Mode.Manual, enablePipelining=pipelined)
    ir = network(2, (0, 1, 2)).train(chosen, popart.Adam({}), device={"numIPUs": 3}).ir
    assert ir.ops_of_type("IpuCopy")
    for node in ir.nodes:
        for source in filter(None, (value.producer for value in node.operands)):
            arrives = source.annotations.get("__destIpu", source.placement.virtual_graph)
            assert arrives == node.placement.virtual_graph, node


@pytest.mark.parametrize(("ratios", "expected"), [([], [2, 2, 2, 2]), ([0.75, 0.25], [6, 2])])
def test_automatic_virtual_graphs_are_balanced(network, options, ratios, expected):
    chosen = options(1, 2, virtualGraphMode=Mode.Auto, virtualGraphSplitRatios=ratios)
    ir = network(2, (None,) * 8).train(chosen, device={"numIPUs": 8}).ir
    counts = Counter(node.placement.virtual_graph for node in ir.ops_of_type("MatMul"))
    assert sorted(counts) == list(range(len(expected)))
    assert np.abs(np.subtract([counts[ipu] for ipu in sorted(counts)], expected)).max() <= 1


def test_a_costly_op_gets_an_ipu_to_itself(start, options):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [64, 64], "x")
    x = builder.aiOnnx.matmul([x, x])
    for _ in range(9):
        x = builder.aiOnnx.sin([x])
    ir = start(builder, [x], options(virtualGraphMode=Mode.Auto), device={"numIPUs": 2}).ir
    assert {node.placement.virtual_graph for node in ir.ops_of_type("Sin")} == {1}


def test_backward_stages_mirror_the_forward_ones_and_stash_what_they_need(network, options):
    model = network(2, (0, 1, 2))
    ir = model.train(options(5, **PIPELINE)).ir
    places = [node.placement for node in ir.ops_of_type("TanhGrad")]
    assert [(x.virtual_graph, x.pipeline_stage) for x in places] == [(2, 2), (1, 3), (0, 4)]
    depths = [ir.tensors[f"Stashed___{name}"].shape[0] for name in ("x", *model.hidden[:2])]
    assert depths == [4, 4, 2]
    recomputing = options(5, autoRecomputation=popart.RecomputationType.Pipeline, **PIPELINE)
    stashed = network(2, (0, 0, 0, 1)).train(recomputing).ir.ops_of_type("Stash")
    assert len(stashed) < len(
        network(2, (0, 0, 0, 1)).train(options(5, **PIPELINE)).ir.ops_of_type("Stash")
    )


@pytest.mark.parametrize("kind", ["All", "Final", "Sum"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_pipelined_inference(network, start, options, data, assert_close, kind, replicas):
    model, x = network(2, ((0, 0), (1, 1), (0, 2))), data(4, replicas, 2)
    anchors = dict.fromkeys([*model.hidden, model.y, "x"], popart.AnchorReturnType(kind))
    piped, plain = (
        start(model.builder, anchors, options(1, replicas, **each), batches=4)
        for each in (PIPELINE, {})
    )
    assert_close(piped(x=x), plain(x=x))
    assert piped.ir.ops_of_type("Restore")


@pytest.mark.parametrize(
    ("places", "micro_batches", "changes", "message"),
    [
        (
            ((0, 0), (1, 0), (1, 1)),
            5,
            {},
            "stage 0 must be on one virtual graph, but .* on 0 and .* on 1",
        ),
        ((0, 1, 2), 4, {}, "5 stages needs at least 5 micro-batches, but accumulationFactor is 4"),
        ((0, 1, 1), 1, {}, "at least 3 micro-batches, but batchesPerStep is 1"),
        ((0, 1, 4), 9, {"enablePipelining": False}, "need 5 IPUs, but the device has 4"),
        ((0, 1, 1), 9, {"enableReplicatedGraphs": True, "replicatedGraphCount": 3}, "need 6 IPUs"),
        ((0, 2, 2), 9, {}, "stage 1 has no op"),
        ((0, 0, 0), 9, {}, "at least 2 virtual graphs, got 1"),
        ((0, None, 1), 9, {}, "needs a virtual graph of 0 or more, but MatMul node"),
        (((0, 0), 1, (1, 1)), 9, {}, "needs a pipeline stage"),
        ((1, 0, 1), 9, {}, "is in pipeline stage 0, but needs .* from 1"),
        (
            (0, 1, 1),
            9,
            {"virtualGraphMode": Mode.Off},
            "needs a virtualGraphMode of Manual or Auto",
        ),
    ],
)
def test_what_could_not_run_is_refused(network, options, places, micro_batches, changes, message):
    chosen = options(micro_batches, **PIPELINE)
    vars(chosen).update(changes)
    with pytest.raises(popart.popart_exception, match=message):
        network(2, places).train(chosen, device={"numIPUs": 4})


@pytest.mark.parametrize("given", [{"numIPUs": 0}, {"numIPUs": 1.5}, {"numIpu": 2}])
def test_an_ipu_device_checks_its_options(given):
    with pytest.raises(popart.popart_exception, match="numI"):
        popart.DeviceManager().createIpuModelDevice(given)
