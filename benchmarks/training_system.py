"""What recomputation, accumulation and a second MPI rank cost and gain.

python -m benchmarks.training_system [recomputation] [accumulation] [ranks]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import popart

# Ranks import no PyTorch. Each pins itself to a core of its own, which leaves it one thread.
_RANK = """
import os, sys, time, numpy, popart
ranks = popart.ranks()
os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[ranks.index]})
trainer, batch = popart.Trainer("model.onnx"), dict(numpy.load("batch.npz"))
times = []
for _ in range(int(sys.argv[1]) + 2):
    start = time.perf_counter()
    trainer.step(batch)
    times.append(time.perf_counter() - start)
if ranks.index == 0:
    print(ranks.count * len(batch["labels"]) / numpy.median(times[2:]))
"""


def _deep_transformer() -> tuple[bytes, dict[str, Any]]:
    from benchmarks.workloads import Workload, transformer

    workload = Workload(partial(transformer, 1000, 12, 128, 4), (16, 128), 1000)
    return workload.export(), workload.batches(1)[0]


def _compare(model: bytes, cases: dict[str, tuple[popart.SessionOptions, Any]], steps: int) -> None:
    """The cases take turns, so that a busy machine slows them alike."""
    devices, trainers = {}, {}
    times: dict[str, list[float]] = {name: [] for name in cases}
    for name, (options, batch) in cases.items():
        trainers[name] = popart.Trainer(model, options=options)
        trainers[name].step(batch)
        devices[name] = trainers[name]._session.device
    for _ in range(steps):
        for name, (_, batch) in cases.items():
            start = perf_counter()
            trainers[name].step(batch)
            times[name].append(perf_counter() - start)
    figures = np.array(
        [[devices[x].temporary_bytes / 2**20, median(times[x]) * 1e3] for x in cases]
    )
    for name, (size, time), (size_ratio, time_ratio) in zip(
        cases, figures, figures / figures[0], strict=True
    ):
        print(f"{name:16} {size:7.1f} MiB ({size_ratio:.2f}x) {time:8.1f} ms ({time_ratio:.2f}x)")


def recomputation(steps: int) -> None:
    model, batch = _deep_transformer()
    modes = popart.RecomputationType.NoRecompute, popart.RecomputationType.Standard
    cases = {x.name: (popart.SessionOptions(autoRecomputation=x), batch) for x in modes}
    _compare(model, cases, steps)


def accumulation(steps: int) -> None:
    model, batch = _deep_transformer()
    cases = {
        f"{count} micro-batches": (
            popart.SessionOptions(enableGradientAccumulation=True, accumulationFactor=count),
            {name: np.concatenate([x] * count) for name, x in batch.items()},
        )
        for count in (1, 2, 8)
    }
    _compare(model, cases, max(steps // 8, 1))


def ranks(steps: int) -> None:
    from benchmarks.workloads import WORKLOADS

    workload, rates = WORKLOADS["resnet8"], []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(workload.export())
        np.savez(Path(folder, "batch.npz"), **workload.batches(1)[0])
        for count in "1", "2":
            mpiexec = Path(sys.executable).with_name("mpiexec")
            command = [mpiexec, "-n", count, sys.executable, "-c", _RANK, str(10 * steps)]
            environment = os.environ | {"POPART_THREADS": "1"}
            rates.append(float(subprocess.check_output(command, cwd=folder, env=environment)))
            print(f"{count} rank(s) {rates[-1]:7.0f} examples/s ({rates[-1] / rates[0]:.2f}x)")


def main() -> None:
    known = {each.__name__: each for each in (recomputation, accumulation, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; default: all")
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()
    for name in arguments.names or known:
        print(f"== {name}")
        known[name](arguments.steps)


if __name__ == "__main__":
    main()
