"""What runs in a contender's own process."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle, islice
from time import perf_counter, process_time, sleep

import numpy as np

from benchmarks.contenders import CHECKED_STEPS, Contender, Step
from benchmarks.workloads import CLASSES, Batch, Workload

_ROUND_SECONDS = 0.3

_step: Step
_batches: Iterator[Batch]
_steps_per_round: int


def prepare(contender: Contender, workload: Workload) -> list[float]:
    """Returns the first losses, or for inference the size of each of the first results."""
    global _step, _batches, _steps_per_round
    batches = workload.batches(CHECKED_STEPS)
    _step = contender(workload)
    losses = [_step(batches[0])]
    ready = perf_counter()
    losses += map(_step, batches[1:])
    _steps_per_round = max(3, round(_ROUND_SECONDS * len(batches) / (perf_counter() - ready)))
    # Ever-changing labels cannot be learned by heart, so gradients never shrink to denormals.
    labels = np.random.default_rng(1).integers(CLASSES, size=(1000, len(batches[0]["labels"])))
    _batches = cycle([x | {"labels": y} for x, y in zip(cycle(batches), labels, strict=False)])
    _wait_until_idle()
    return [float(np.linalg.norm(each)) for each in losses]


def time_round() -> float:
    """Seconds for each step."""
    _step(next(_batches))  # Another process has had the caches, and the threads are asleep.
    start = perf_counter()
    for batch in islice(_batches, _steps_per_round):
        _step(batch)
    seconds = (perf_counter() - start) / _steps_per_round
    _wait_until_idle()
    return seconds


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next contender."""
    for _ in range(200):
        before = process_time()
        sleep(0.025)
        if process_time() - before < 0.001:
            return
    raise RuntimeError("its threads keep spinning while it is idle")
