"""Times contenders side by side, each in a process of its own."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from multiprocessing import get_context

from benchmarks import worker
from benchmarks.contenders import TOLERANCE, Contender, disagreement
from benchmarks.machine import Machine
from benchmarks.report import Result, Timing
from benchmarks.workloads import Workload

ROUNDS = 7


@contextmanager
def _recording_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        timing.failure = f"{type(error).__name__}: {error}"


def _measure(
    workload: Workload, processes: Mapping[str, tuple[Executor, Contender]]
) -> dict[str, Timing]:
    """The contenders take turns, so that a change in the machine's speed reaches them all."""
    timings = {name: Timing() for name in processes}
    oracle = next(iter(timings))
    for name, (process, contender) in processes.items():
        with _recording_failure(timing := timings[name]):
            timing.losses = process.submit(worker.prepare, contender, workload).result()
            difference = disagreement(timing.losses, timings[oracle].losses)
            if not difference <= TOLERANCE:
                timing.failure = f"its results differ from {oracle}'s by {difference:.2g}"
    for _ in range(ROUNDS):
        for name, timing in timings.items():
            if not timing.failure:
                with _recording_failure(timing):
                    timing.rounds.append(processes[name][0].submit(worker.time_round).result())
    return timings


def compare(
    workloads: Mapping[str, Workload], contenders: Mapping[str, Contender], machine: Machine
) -> Sequence[Result]:
    """The first contender is the oracle: another's time counts only if its results agree."""
    results = []
    with ExitStack() as stack:

        def start() -> dict[str, tuple[Executor, Contender]]:
            stack.close()
            return {
                name: (stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))), contender)
                for name, contender in contenders.items()
            }

        processes = start()
        for name, workload in workloads.items():
            print(f"timing {name}", file=sys.stderr)
            flops, moved = workload.flops(), workload.bytes_moved()
            floor = max(flops / machine.peak_flops, moved / machine.bandwidth(moved // 2))
            timings = _measure(workload, processes)
            if any(BrokenProcessPool.__name__ in (x.failure or "") for x in timings.values()):
                # PyTorch 2.13 crashes on some strided convolutions with channels last.
                print("a process died: again, with channels first", file=sys.stderr)
                processes = start()
                timings = _measure(replace(workload, channels_last=False), processes)
            results.append(Result(name, flops, floor, timings))
    return results
