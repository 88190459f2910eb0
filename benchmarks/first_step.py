"""The time from import to the end of the first step, and the peak memory of the process.

Each figure comes from a new interpreter, which imports only what its contender needs.
"""

from __future__ import annotations

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarks.workloads import Workload

_TRIALS = 2


def _in_child(contender: str, folder: Path) -> None:
    batches = pickle.loads((folder / "batches").read_bytes())
    start = perf_counter()
    if contender == "popart":
        import popart

        step: Any = popart.Trainer(folder / "model.onnx", optimizer="adam").step
    else:
        from benchmarks.contenders import jax_step, torch_step

        if contender == "jax":
            start = (
                perf_counter()
            )  # It takes its weights from PyTorch, whose import is not its own.
        workload = pickle.loads((folder / "workload").read_bytes())
        step = (jax_step if contender == "jax" else torch_step)(workload)
    step(batches[0])
    seconds = perf_counter() - start
    for batch in batches:
        step(batch)
    # Unlike getrusage, this does not include the peak of the process that started this one.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps([seconds, int(peak) * 1024]))


def _best(contender: str, folder: Path, cache: str | None = None) -> tuple[float, int]:
    """Without a `cache`, each trial has an empty one."""
    figures = []
    for _ in range(_TRIALS):
        environment = os.environ | {"POPART_CACHE_DIR": cache or tempfile.mkdtemp(dir=folder)}
        command = [sys.executable, "-m", __name__, contender, str(folder)]
        figures.append(json.loads(subprocess.check_output(command, env=environment)))
    return min(seconds for seconds, _ in figures), min(memory for _, memory in figures)


def first_steps(workloads: Mapping[str, Workload]) -> list[list[str]]:
    times = ["PyTorch, s", "JAX, s", "Ours, empty cache", "Ours, warm cache"]
    rows = [["Workload", *times, "PyTorch, MB", "Ours, MB", "Ours / PyTorch"]]
    for name, workload in workloads.items():
        print(f"starting {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as text:
            folder = Path(text)
            (folder / "model.onnx").write_bytes(workload.export())
            (folder / "workload").write_bytes(pickle.dumps(workload))
            (folder / "batches").write_bytes(pickle.dumps(workload.batches(3)))
            runs = [_best(each, folder) for each in ("torch", "jax", "popart")]
            runs.append(_best("popart", folder, cache=text))
        theirs, ours = runs[0][1], max(runs[2][1], runs[3][1])
        memory = f"{theirs / 1e6:.0f}", f"{ours / 1e6:.0f}", f"{ours / theirs:.2f}"
        rows.append([name, *(f"{seconds:.2f}" for seconds, _ in runs), *memory])
    return rows


if __name__ == "__main__":
    _in_child(sys.argv[1], Path(sys.argv[2]))
