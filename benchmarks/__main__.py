"""Times a training step of each workload, beside PyTorch, torch.compile and JAX."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

from benchmarks import worker
from benchmarks.contenders import CONTENDERS, ORACLE, OURS, TOLERANCE, disagreement
from benchmarks.machine import Machine
from benchmarks.report import Result, Timing, table
from benchmarks.workloads import WORKLOADS

ROUNDS = 7


@contextmanager
def _recording_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        timing.failure = f"{type(error).__name__}: {error}"


def measure(workload: str, processes: Mapping[str, Executor]) -> dict[str, Timing]:
    """The contenders take turns, so that a change in the machine's speed reaches them all."""
    timings = {name: Timing() for name in processes}
    for name, timing in timings.items():
        with _recording_failure(timing):
            prepared = processes[name].submit(worker.prepare, name, workload)
            timing.losses, timing.first_step_seconds = prepared.result()
            difference = disagreement(timing.losses, timings[ORACLE].losses)
            if not difference <= TOLERANCE:
                timing.failure = f"its losses differ from {ORACLE}'s by {difference:.2g}"
    for _ in range(ROUNDS):
        for name, timing in timings.items():
            if not timing.failure:
                with _recording_failure(timing):
                    timing.rounds.append(processes[name].submit(worker.time_round).result())
    return timings


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    peers = [name for name in CONTENDERS if name != OURS]
    parser.add_argument("--only", nargs="+", action="extend", choices=WORKLOADS, metavar="NAME")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=peers,
        default=peers,
        help=f"{ORACLE} always runs, because the others' losses are checked against it",
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write every figure here")
    return parser.parse_args()


def main() -> int:
    arguments, machine = _parse(), Machine()
    peak, bandwidth = machine.peak_flops(), machine.bandwidth(2**30)
    results = []
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            for name in CONTENDERS
            if name in (ORACLE, OURS, *arguments.peers)
        }
        for name in arguments.only or WORKLOADS:
            print(f"timing {name}", file=sys.stderr)
            flops, moved = WORKLOADS[name].flops(), WORKLOADS[name].bytes_moved()
            floor = max(flops / peak, moved / machine.bandwidth(moved // 2))
            results.append(Result(name, flops, floor, measure(name, processes)))
    packages = ["open-popart", "torch", *(["jax"] if "JAX" in processes else [])]
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"Milliseconds for a training step, median of {ROUNDS} rounds.\n\n{table(results)}\n")
    print(f"{machine}: {peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s. {versions}.")
    failures = [
        f"{name} on {result.workload}: {timing.failure}"
        for result in results
        for name, timing in result.timings.items()
        if timing.failure
    ]
    for failure in failures:
        print(failure, file=sys.stderr)
    if arguments.json:
        figures = {
            "hardware": str(machine),
            "versions": versions,
            "peak_flops": peak,
            "bandwidth": bandwidth,
            "results": [asdict(each) | {"speed_up": each.speed_up} for each in results],
        }
        arguments.json.write_text(json.dumps(figures, indent=2))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
