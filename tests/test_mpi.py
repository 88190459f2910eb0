"""Two real ranks on this machine."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import popart

BIN = Path(sys.executable).parent
GRAPH = """<ir_version: 8, opset_import: ["" : 17]>
    net (float[N, 4] x) => (float[N, 3] y) { a = MatMul(x, v) b = Tanh(a) y = MatMul(b, w) }"""
PRELUDE = """
import os, sys, numpy as np, popart
rank, data = popart.ranks().index, dict(np.load("data.npz"))
"""


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["0.onnx", "1.onnx"]):
        random, model = np.random.default_rng(seed), onnx.parser.parse_model(GRAPH)
        for weight, shape in ("v", (4, 8)), ("w", (8, 3)):
            array = random.standard_normal(shape, np.float32)
            model.graph.initializer.append(numpy_helper.from_array(array, weight))
        onnx.save(model, name)
    x = random.standard_normal((35, 4), np.float32)
    arrays = {"x": x, "labels": x[:, :3].argmax(1)}
    np.savez("data.npz", **arrays)
    return arrays


def launch(*command):
    # Forked, so that the launcher looks up no host.
    line = [BIN / "mpiexec", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2", *command]
    return subprocess.run(
        line, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL
    )


def run(script):
    return launch(sys.executable, "-c", PRELUDE + script)


def assert_weights(path, expected):
    saved = {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}
    for name, array in expected.items():
        np.testing.assert_allclose(saved[name], array, 1e-5, 1e-6)


def test_two_ranks_give_the_weights_of_one_process_on_the_doubled_batch(data):
    arguments = (
        "train 0.onnx data.npz -o tuned.onnx --epochs 2 --batch-size 8 --optimizer sgd --lr 0.2"
    )
    result = launch(BIN / "popart", *arguments.split())
    assert result.returncode == 0, result.stderr
    alone = popart.Trainer("0.onnx", optimizer="sgd", learning_rate=0.2)
    history = alone.fit(data, 2, 16)
    assert_weights("tuned.onnx", alone.weights)
    assert result.stdout.count(f"epoch 2/2  loss {history[1]['loss']:.4g}") == 1


def test_ranks_start_alike_and_may_bring_their_own_data(data):
    result = run("""
options = popart.SessionOptions(enableGradientAccumulation=True, accumulationFactor=2)
trainer = popart.Trainer(f"{rank}.onnx", optimizer="sgd", learning_rate=0.2, options=options)
spans = [[(0, 8), (13, 20)], [(8, 13)]][rank]
trainer.fit([{name: x[start:end] for name, x in data.items()} for start, end in spans])
np.savez(f"{rank}.npz", **trainer.weights)
trainer.save(f"tuned{rank}.onnx")
""")
    assert result.returncode == 0, result.stderr
    alone = popart.Trainer("0.onnx", optimizer="sgd", learning_rate=0.2)
    for rows in slice(13), slice(13, 20):
        alone.step({name: x[rows] for name, x in data.items()})
    assert_weights("tuned0.onnx", alone.weights)
    np.testing.assert_equal(dict(np.load("0.npz")), dict(np.load("1.npz")))
    assert not Path("tuned1.onnx").exists()


def test_popart_s_distributed_options(data):
    result = run("""
builder = popart.Builder(f"{rank}.onnx")
loss = builder.aiGraphcore.l1loss(["y"], 1.0)
group = popart.CommGroup(popart.CommGroupType.Orthogonal, 2)
total = builder.aiGraphcore.replicatedallreduce(["x"], commGroup=group)
options = popart.SessionOptions(
    enableReplicatedGraphs=True, replicatedGraphCount=2, enableDistributedReplicatedGraphs=True,
    globalReplicationFactor=4, globalReplicaOffset=2 * rank,
    accumulationAndReplicationReductionType=popart.ReductionType.Mean,
)
shapes = popart.InputShapeInfo()
shapes.add("x", popart.TensorInfo("FLOAT", [4, 4]))
session = popart.TrainingSession(
    builder.getModelProto(), popart.DataFlow(1, [total]), loss, popart.ConstSGD(0.2),
    popart.DeviceManager().createCpuDevice(), shapes, userOptions=options,
)
session.weightsFromHost()
x, anchors = data["x"][:16].reshape(2, 2, 4, 4), session.initAnchorArrays()
session.run(popart.PyStepIO({"x": x[rank]}, anchors))
np.testing.assert_array_equal(anchors[total], x.sum(0))
session.modelToHost("tuned.onnx")
""")
    assert result.returncode == 0, result.stderr
    alone = popart.Trainer("0.onnx", "l1", "sgd", 0.2)
    alone.step({"x": data["x"][:16], "labels": np.zeros((16, 3))})
    assert_weights("tuned.onnx", alone.weights)


@pytest.mark.parametrize(
    ("victim", "death"), [(0, "os.kill(os.getpid(), 9)"), (1, "1 / 0"), (1, "sys.exit(0)")]
)
def test_a_rank_that_dies_ends_the_job_and_leaves_a_whole_checkpoint(data, victim, death):
    result = run(f"""
def rate(step):
    if (rank, step) == ({victim}, 5):
        {death}
    return 0.2
trainer = popart.Trainer("0.onnx", optimizer="sgd", learning_rate=rate)
trainer.fit(data, 9, 4, checkpoint="state", checkpoint_every=2)
""")
    assert result.returncode != 0
    assert "kill" in death or "rank 1 has exited" in result.stderr
    resumed, alone = (
        popart.Trainer("0.onnx", optimizer="sgd", learning_rate=0.2) for _ in range(2)
    )
    resumed.load_checkpoint("state")
    alone.fit(data, 1, 8)
    assert resumed.steps == 5
    np.testing.assert_allclose(resumed.weights["w"], alone.weights["w"], 1e-5, 1e-6)
