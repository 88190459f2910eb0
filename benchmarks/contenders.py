"""Each contender turns a workload into a step: from a batch of NumPy arrays to its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import popart
from benchmarks.workloads import Batch, Workload

Step = Callable[[Batch], Any]
Contender = Callable[[Workload], Step]

OURS, ORACLE = "Open PopART", "PyTorch"
CHECKED_STEPS = 10
# Adam magnifies rounding in small gradients. In ten steps, PyTorch in float32 drifts from itself in
# float64 by up to 2.2e-4 of the loss (on resnet8), so a right answer needs a few times that.
TOLERANCE = 1e-3


def disagreement(losses: Sequence[float], expected: Sequence[float]) -> float:
    """The largest relative difference, which is NaN if a loss is."""
    return float(np.max(np.abs(np.divide(losses, expected) - 1)))


def popart_step(workload: Workload, device: str = "cpu") -> Step:
    return workload.trainer_step(device)


def torch_step(
    workload: Workload, *, compiled: bool = False, dtype: torch.dtype = torch.float32
) -> Step:
    model = workload.build().to(dtype)
    images = len(workload.shape) == 4 and workload.channels_last
    if images:
        # oneDNN's convolutions, and PyTorch's pooling and normalisation, are fastest this way.
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.Adam(model.parameters(), workload.learning_rate, fused=True)

    def forward(x: Tensor, labels: Tensor) -> Tensor:
        x = x.to(dtype) if x.is_floating_point() else x
        x = x.to(memory_format=torch.channels_last) if images else x
        return functional.cross_entropy(model(x), labels)

    if compiled:
        torch.compiler.reset()
    loss_of = torch.compile(forward, dynamic=False) if compiled else forward

    def step(batch: Batch) -> float:
        optimizer.zero_grad()
        loss = loss_of(torch.from_numpy(batch["x"]), torch.from_numpy(batch["labels"]))
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss.item()

    return step


def jax_step(workload: Workload) -> Step:
    # Imported here, so that only its own process starts its threads.
    from benchmarks.jax_peer import training_step

    return training_step(workload.build())


def popart_prediction(workload: Workload) -> Step:
    model = popart.Model(workload.export())
    return lambda batch: model.run({"x": batch["x"]})["logits"]


def onnx_runtime_prediction(workload: Workload) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(workload.export(), options)
    return lambda batch: session.run(None, {"x": batch["x"]})[0]


PREDICTORS: dict[str, Contender] = {
    "ONNX Runtime": onnx_runtime_prediction,
    OURS: popart_prediction,
}
CONTENDERS: dict[str, Contender] = {
    ORACLE: torch_step,
    "torch.compile": partial(torch_step, compiled=True),
    "JAX": jax_step,
    OURS: popart_step,
}
