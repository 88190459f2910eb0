import numpy as np
import pytest

import popart

Group, Kind = popart.CommGroup, popart.CommGroupType
ORACLES = {
    "Add": np.sum,
    "Mean": np.mean,
    "Mul": np.prod,
    "Min": np.min,
    "Max": np.max,
    "SquareAdd": lambda x, axis: np.sum(x**2, axis),
}


@pytest.mark.parametrize(
    ("group", "members"),
    [
        (Group(Kind.All, 4), [[0, 1, 2, 3]] * 4),
        (Group(Kind.Consecutive, 2), [[0, 1], [0, 1], [2, 3], [2, 3]]),
        (Group(Kind.Orthogonal, 2), [[0, 2], [1, 3], [0, 2], [1, 3]]),
        (Group(Kind.Ungrouped, 0), [[0], [1], [2], [3]]),
    ],
)
def test_collectives(start, options, group, members):
    builder, x = popart.Builder(), np.random.default_rng(0).standard_normal((4, 5), np.float32)
    ops, given = builder.aiGraphcore, [builder.addInputTensor("FLOAT", [5], "x")]
    reduced = {
        how: ops.replicatedallreduce(given, popart.CollectiveOperator[how], group)
        for how in ORACLES
    }
    scattered = ops.replicatedreducescatter(given, commGroup=group)
    gathered = ops.replicatedallgather([scattered], group)
    counted = ops.replicatedallreduce(
        [builder.aiOnnx.constant(np.ones(1, np.int32))], commGroup=group
    )
    results = start(builder, [*reduced.values(), gathered, counted], options(1, 4))(x=x)
    for how, oracle in ORACLES.items():
        np.testing.assert_allclose(results[reduced[how]], oracle(x[members], 1), 1e-5, 1e-6)
    np.testing.assert_allclose(results[gathered][:, :5], x[members].sum(1), 1e-5, 1e-6)
    assert not results[gathered][:, 5:].any()
    assert results[counted].tolist() == [[len(each)] for each in members]


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (Group(Kind.Consecutive, 3), "divides 4 replicas, got 3"),
        (Group(Kind.All, 2), "built for 2"),
    ],
)
def test_a_group_must_fit_the_replicas(start, options, group, message):
    builder = popart.Builder()
    y = builder.aiGraphcore.replicatedallgather([builder.addInputTensor("FLOAT", [5])], group)
    with pytest.raises(popart.popart_exception, match=message):
        start(builder, [y], options(1, 4))


def test_a_constant_gradient_counts_once_for_each_replica(start, options):
    builder = popart.Builder()
    loss = builder.aiOnnx.reducesum(
        [builder.addInitializedInputTensor(np.zeros(2, np.float32), "w")]
    )
    run = start(builder, [loss], options(1, 3), loss, popart.ConstSGD(1))
    run()
    assert run.read()["w"].tolist() == [-3, -3]


def test_running_statistics_follow_each_micro_batch_and_are_averaged(start, options, data):
    builder, x = popart.Builder(), data(3, 2, 8)
    inputs = [builder.addInputTensor("FLOAT", [8, 4], "x")]
    for name in "scale", "bias", "mean", "variance":
        inputs.append(builder.addInitializedInputTensor(np.ones(4, np.float32), name))
    y = builder.aiOnnx.batchnormalization(inputs, 5, momentum=0.5)[0]
    run = start(builder, [y], options(3, 2), builder.aiGraphcore.l1loss([y], 1.0))
    run(x=x)
    expected = np.ones(4)
    for micro_batch in x:
        expected = (expected + micro_batch.mean((0, 1))) / 2
    np.testing.assert_allclose(run.read("mean")["mean"], expected, 1e-5, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_each_replica_updates_its_shard_of_the_state(network, options, data, assert_close, dtype):
    location = popart.TensorLocation(replicatedTensorSharding=popart.ReplicatedTensorSharding.On)
    settings = popart.TensorLocationSettings(location, 2, 16)
    sharded, whole = (
        network(2, dtype=dtype).train(options(1, 3, **each), popart.Adam({}))
        for each in ({"optimizerStateTensorLocationSettings": settings}, {})
    )
    shapes = {node.outputs[0].shape for node in sharded.ir.ops_of_type("AdamVarUpdate")}
    assert shapes == {(6,), (4,)}  # A third of each matrix, and the biases, which are too small.
    for op_type in "ReplicatedReduceScatter", "ReplicatedAllGather":
        assert len(sharded.ir.ops_of_type(op_type)) == 2
    for x in data(3, 6):
        sharded(x=x), whole(x=x)
    names = "tied", "Accl1___tied", "Accl2___w1"
    assert_close(sharded.read(*names), whole.read(*names))


def test_distributed_options_must_match_the_launch(network, options):
    chosen = options(enableDistributedReplicatedGraphs=True, globalReplicationFactor=2)
    with pytest.raises(popart.popart_exception, match=r"must be 1 on rank 0 of 1.*mpiexec"):
        network(2).train(chosen)
