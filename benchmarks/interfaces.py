"""What each interface adds to a step, whether steps slow down, and how compile time grows."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import popart
from benchmarks.comparison import ROUNDS
from benchmarks.workloads import CLASSES, LEARNING_RATE, Workload

_STEPS = 200
_LONG_RUN = 10_000


def _seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def _session_steps(model: bytes, data: dict[str, np.ndarray], size: int) -> Callable[[], None]:
    builder = popart.Builder(model)
    labels = builder.addInputTensor("INT64", [size], "labels")
    scores = builder.aiOnnx.logsoftmax(["logits"], axis=1)
    loss = builder.aiGraphcore.nllloss([scores, labels], inputIsLogProbability=True)
    session = popart.TrainingSession(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(1, [loss]),
        loss=loss,
        optimizer=popart.Adam({"defaultLearningRate": (LEARNING_RATE, False)}),
        deviceInfo=popart.DeviceManager().createCpuDevice(),
    )
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()

    def steps() -> None:
        for at in range(0, len(data["x"]), size):
            session.run(popart.PyStepIO({k: x[at : at + size] for k, x in data.items()}, anchors))

    return steps


def _command_line_epoch(folder: Path, size: int, epochs: int = 11) -> float:
    """The difference between a long run and a short one, which leaves out the start."""

    def run(count: int) -> float:
        command = [str(Path(sys.executable).with_name("popart")), "train", "model.onnx", "data.npz"]
        command += f"--optimizer adam --batch-size {size} --epochs {count} -o tuned.onnx".split()
        return _seconds(
            lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True)
        )

    return (min(run(epochs), run(epochs)) - min(run(1), run(1))) / (epochs - 1)


def overheads(workload: Workload) -> list[list[str]]:
    model, batches, size = workload.export(), workload.batches(_STEPS), workload.shape[0]
    data = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    stepped, fitted = (popart.Trainer(model, optimizer="adam") for _ in range(2))
    epochs: dict[str, Callable[[], object]] = {
        "`Trainer.step`": lambda: list(map(stepped.step, batches)),
        "`TrainingSession.run`": _session_steps(model, data, size),
        "`Trainer.fit`": lambda: fitted.fit(data, batch_size=size),
    }
    rounds = [[_seconds(epoch) for epoch in epochs.values()] for _ in range(ROUNDS)]
    seconds = {name: median(each) / _STEPS for name, *each in zip(epochs, *rounds, strict=True)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(model)
        np.savez(Path(folder, "data.npz"), x=data["x"], labels=data["labels"])
        seconds["`popart train`"] = _command_line_epoch(Path(folder), size) / _STEPS

    # On one batch the loss goes to nothing, so that the optimizer's state decays to denormals.
    old, young = (popart.Trainer(model, optimizer="adam") for _ in range(2))
    for _ in range(_LONG_RUN):
        old.step(batches[0])
    ages = [
        _seconds(lambda: [old.step(batches[0]) for _ in range(_STEPS)])
        / _seconds(lambda: list(map(young.step, batches)))
        for _ in range(ROUNDS)
    ]
    base = seconds["`Trainer.step`"]
    seconds[f"`Trainer.step` after {_LONG_RUN:,} steps"] = base * median(ages)
    rows = [[name, f"{each * 1e3:.3f}", f"{each / base:.2f}"] for name, each in seconds.items()]
    return [["Interface", "ms a step", "Over `Trainer.step`"], *rows]


def _deep_model(nodes: int, width: int = 32) -> bytes:
    """Residual layers of four nodes each."""
    layers, weights = [], []
    for layer in range(nodes // 4):
        x, w, b = f"x{layer}", f"w{layer}", f"b{layer}"
        weights += [
            numpy_helper.from_array(np.full(shape, 1e-4, np.float32), name)
            for name, shape in [(w, (width, width)), (b, (width,))]
        ]
        layers += [
            helper.make_node("MatMul", [x, w], [f"{x}m"]),
            helper.make_node("Add", [f"{x}m", b], [f"{x}a"]),
            helper.make_node("Tanh", [f"{x}a"], [f"{x}t"]),
            helper.make_node("Add", [f"{x}t", x], [f"x{layer + 1}"]),
        ]
    ends = [
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [8, width])
        for i in (0, nodes // 4)
    ]
    graph = helper.make_graph(layers, "deep", ends[:1], ends[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def compile_times() -> list[list[str]]:
    rows = [["Nodes", "To the end of the first step, s", "For each node, ms"]]
    batch = {"x0": np.ones((8, 32), np.float32), "labels": np.arange(8) % CLASSES}
    for nodes in 200, 2_000, 20_000:
        model, start = _deep_model(nodes), perf_counter()
        popart.Trainer(model, optimizer="adam").step(batch)
        seconds = perf_counter() - start
        rows.append([f"{nodes:,}", f"{seconds:.2f}", f"{seconds / nodes * 1e3:.2f}"])
    return rows
