"""Times Open PopART beside PyTorch, torch.compile, JAX and ONNX Runtime."""

from __future__ import annotations

import argparse
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks import chart, first_step, interfaces
from benchmarks.comparison import ROUNDS, compare
from benchmarks.contenders import CONTENDERS, ORACLE, OURS, PREDICTORS, Contender
from benchmarks.machine import Machine
from benchmarks.report import markdown, table
from benchmarks.sizes import random_workloads
from benchmarks.workloads import WORKLOADS, Workload

SUITES = {
    "training": "a training step of the nine workloads",
    "sizes": "a training step of the same families at random sizes",
    "inference": "a forward pass, at the listed batch and at batch 1",
    "start": "from import to the end of the first step, and peak memory",
    "interfaces": "what each interface adds to a step of mlp-mnist",
    "compile": "how compile time grows with the graph",
    "exports": "fine-tuning real models, which are downloaded",
}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    peers = [name for name in CONTENDERS if name != OURS]
    listed = "; ".join(f"{name}: {text}" for name, text in SUITES.items())
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES, help=listed)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the workloads")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=peers,
        default=peers,
        help=f"{ORACLE} always runs, because the others' losses are checked against it",
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="for the sizes")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the training suite here")
    return parser.parse_args()


def main() -> int:
    arguments, machine, failures = _parse(), Machine(), list[str]()
    trainers = {k: x for k, x in CONTENDERS.items() if k in (ORACLE, OURS, *arguments.peers)}

    def chosen(workloads: Mapping[str, Workload]) -> dict[str, Workload]:
        return {
            k: x
            for k, x in workloads.items()
            if not arguments.only or k.split()[0] in arguments.only
        }

    def compared(workloads: Mapping[str, Workload], contenders: Mapping[str, Contender]) -> str:
        results = compare(chosen(workloads), contenders, machine)
        if arguments.chart and workloads is WORKLOADS:
            chart.draw(results, arguments.chart)
        failures.extend(
            f"{name} on {result.workload}: {timing.failure}"
            for result in results
            for name, timing in result.timings.items()
            if timing.failure
        )
        return f"Milliseconds, median of {ROUNDS} rounds.\n\n{table(results)}"

    def inference() -> str:
        listed = {name: replace(each, training=False) for name, each in WORKLOADS.items()}
        single = {f"{k} at batch 1": replace(x, shape=(1, *x.shape[1:])) for k, x in listed.items()}
        return f"{compared(listed, PREDICTORS)}\n\n{compared(single, PREDICTORS)}"

    def exports() -> str:
        from benchmarks.exports import EXPORTS, new_length_seconds  # Only this needs transformers.

        timed = compared(EXPORTS, {k: x for k, x in trainers.items() if k != "JAX"})
        return f"{timed}\n\nA new sequence length costs MiniLM {new_length_seconds():.2f} s."

    suites: dict[str, Callable[[], str]] = {
        "training": lambda: compared(WORKLOADS, trainers),
        "sizes": lambda: (
            f"Seed {arguments.seed}. " + compared(random_workloads(arguments.seed), trainers)
        ),
        "inference": inference,
        "start": lambda: markdown(first_step.first_steps(chosen(WORKLOADS))),
        "interfaces": lambda: markdown(interfaces.overheads(WORKLOADS["mlp-mnist"])),
        "compile": lambda: markdown(interfaces.compile_times()),
        "exports": exports,
    }
    versions = ", ".join(
        f"{x} {version(x)}" for x in ("open-popart", "torch", "jax", "onnxruntime")
    )
    rates = f"{machine.peak_flops / 1e9:.0f} GFLOP/s, {machine.bandwidth(2**30) / 1e9:.0f} GB/s"
    print(f"{machine}: {rates}. {versions}.")
    for name in arguments.suites:
        print(f"\n## {SUITES[name].capitalize()}\n\n{suites[name]()}", flush=True)
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
