import numpy as np
import pytest

import popart

Recomputation = popart.RecomputationType


def recomputed(ir):
    return {
        value.name.removesuffix("__re")
        for node in ir.nodes
        for value in node.outputs
        if value.name.endswith("__re")
    }


def test_only_marked_ops_are_recomputed(network):
    model = network(2, (None,) * 4, marks={1})
    assert recomputed(model.train().ir) & set(model.hidden) == {model.hidden[1]}
    assert not recomputed(network(2).train().ir)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(Recomputation.NormOnly, {0, 1}), (Recomputation.RecomputeAll, {0, 1, 3})],
)
def test_modes_and_checkpoints(start, options, data, assert_close, mode, expected):
    builder = popart.Builder()
    ops, x = builder.aiOnnx, builder.addInputTensor("FLOAT", [2, 3, 4], "x")
    weights = [builder.addInitializedInputTensor(np.full(3, n, np.float32)) for n in (1, 0.5)]
    made = [ops.instancenormalization([x, *weights])]
    made += [ops.relu(made)]
    made += builder.checkpointOutput([ops.sin(made[-1:])])
    made += [ops.cos(made[-1:])]
    loss = builder.aiGraphcore.l1loss([ops.sin(made[-1:])], 1.0)
    run, plain = (
        start(builder, [], each, loss) for each in (options(autoRecomputation=mode), None)
    )
    assert {index for index, name in enumerate(made) if name in recomputed(run.ir)} == expected
    run(x=data(2, 3)), plain(x=data(2, 3))
    assert_close(run.read(), plain.read())


def test_a_recomputed_op_is_not_checked_again(start, options):
    builder = popart.Builder()
    table = builder.addInitializedInputTensor(np.ones((3, 2), np.float32))
    rows = builder.aiOnnx.gather([table, builder.addInputTensor("INT32", [2], "x")])
    loss = builder.aiGraphcore.l1loss([rows], 1.0)
    run = start(builder, [], options(autoRecomputation=Recomputation.RecomputeAll), loss)
    checks = [
        sum(not x.outputs for x in node.program.equations) for node in run.ir.ops_of_type("Gather")
    ]
    assert checks == [1, 0]
    with pytest.raises(popart.popart_exception, match="got 3"):
        run(x=[0, 3])


def test_automatic_recomputation_halves_the_memory_of_a_deep_network(network, options):
    sizes = []
    for mode in Recomputation.NoRecompute, Recomputation.Standard:
        session = network(4096, (None,) * 48).train(options(autoRecomputation=mode)).session
        session.prepareDevice()
        sizes.append(session._session.device.temporary_bytes)
    assert sizes[1] < sizes[0] / 2
