"""The benchmark's workloads and the demo, end to end on the `cpu` device."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from benchmarks import contenders, workloads
from benchmarks.contenders import CHECKED_STEPS, TOLERANCE, disagreement, popart_step, torch_step
from benchmarks.report import Result, Timing, table
from benchmarks.workloads import WORKLOADS
from popart.plugin import Executable

# With fewer layers and tokens, to keep the suite quick. The benchmark checks the full size.
TESTED = WORKLOADS | {
    "minilm": replace(
        WORKLOADS["minilm"], family=partial(workloads.transformer, 3001, 2, 384, 12), tokens=3001
    )
}


def numpy_calls_in_compiled_step(step, batch):
    """Every NumPy function, in Python or in C, that is called while the executable runs."""
    calls, runs, inside = [], 0, False

    def watch(frame, event, function):
        nonlocal inside, runs
        is_run = frame.f_code.co_name == "run" and isinstance(frame.f_locals["self"], Executable)
        if is_run and event in ("call", "return"):
            inside = event == "call"
            runs += inside
        elif inside and event == "c_call":
            owner = function.__module__ or type(function.__self__).__module__
            calls.append(f"{owner}.{function.__name__}")
        elif inside and event == "call":
            calls.append(f"{frame.f_globals['__name__']}.{frame.f_code.co_name}")

    sys.setprofile(watch)
    try:
        step(batch)
    finally:
        sys.setprofile(None)
    assert runs == 1
    # The profiler does not see ufuncs, but it does see the primitives' evaluators that use them.
    return [name for name in calls if name.startswith(("numpy", "popart.primitives"))]


@pytest.mark.parametrize("name", TESTED)
def test_first_losses_agree_with_pytorch_and_steps_call_no_numpy(name):
    batches = TESTED[name].batches(CHECKED_STEPS)
    ours, theirs = popart_step(TESTED[name]), torch_step(TESTED[name])
    assert disagreement(list(map(ours, batches)), list(map(theirs, batches))) <= TOLERANCE
    assert numpy_calls_in_compiled_step(ours, batches[0]) == []


def test_numpy_calls_would_be_seen():
    workload = WORKLOADS["mlp-small"]
    step, [batch] = popart_step(workload, device="reference"), workload.batches(1)
    step(batch)
    assert numpy_calls_in_compiled_step(step, batch)


def test_the_tolerance_tells_a_wrong_learning_rate():
    workload = WORKLOADS["mlp-small"]
    right, batches = torch_step(workload), workload.batches(CHECKED_STEPS)
    wrong = torch_step(replace(workload, learning_rate=1.5 * workload.learning_rate))
    assert disagreement(list(map(wrong, batches)), list(map(right, batches))) > TOLERANCE
    assert not disagreement([1, np.nan], [1, 1]) <= TOLERANCE


def test_the_table_counts_only_times_whose_losses_agreed():
    timings = {
        "PyTorch": Timing(rounds=[0.004, 0.006, 0.1]),
        "JAX": Timing(rounds=[0.001], failure="its losses differ"),
        contenders.OURS: Timing(rounds=[0.002]),
    }
    lines = table([Result("toy", 10**9, 0.001, timings)]).splitlines()
    assert lines[2] == "| toy | 6.00 | failed | 2.00 | 1 | 1.00 | 3.00 |"


def test_the_demo(tmp_path):
    command = [sys.executable, Path(__file__).parents[1] / "examples" / "digits.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "ONNX Runtime makes the same predictions" in result.stdout
    assert (tmp_path / "build" / "digits.onnx").is_file()
