"""Times every common op, forward and backward, small and large, beside PyTorch."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from benchmarks.machine import Machine
from benchmarks.ops.cases import Case, Stored, cases
from popart.plugin import GRADIENT, Anchor, Graph, NDArray, Plan, Session

OPSET = 24
ROUNDS = 2
ROUND_SECONDS = 0.04
# Long enough for one side's threads to stop spinning before the other side is timed.
PAUSE_SECONDS = 0.015
LIMIT = 2

Run = Callable[[], Sequence[Any]]


class Row(NamedTuple):
    name: str
    size: str
    direction: str
    ours: float
    peer: float

    @property
    def ratio(self) -> float:
        return self.ours / self.peer


def _model(case: Case) -> tuple[onnx.ModelProto, dict[str, NDArray]]:
    """The case's node as a model, and what to feed it."""
    named = {f"x{i}": x for i, x in enumerate(case.inputs)}
    feeds = {name: x for name, x in named.items() if isinstance(x, np.ndarray)}
    inputs = ["" if x is None else name for name, x in named.items()]
    graph = helper.make_graph(
        [helper.make_node(case.op_type, inputs, ["y"], **case.attributes)],
        case.name,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
        [
            numpy_helper.from_array(x.data, name)
            for name, x in named.items()
            if isinstance(x, Stored)
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)]), feeds


def _add_loss(graph: Graph) -> None:
    operands = [graph.tensor("y"), graph.tensor("dy")]
    graph.apply("Loss", lambda y, dy: (y * dy).sum(), operands, outputs=["loss"])


def _contenders(case: Case) -> Iterator[tuple[str, Run, Run]]:
    """Backward includes forward on both sides: each returns the result and every gradient."""
    model, feeds = _model(case)
    session, forward = Session(model), Plan({"y": Anchor()})
    tensors = {
        f"x{i}": torch.from_numpy(x.data if isinstance(x, Stored) else x)
        for i, x in enumerate(case.inputs)
        if isinstance(x, np.ndarray) or (x is not None and x.trained)
    }
    y = case.peer(*tensors.values())
    yield (
        "forward",
        lambda: [*session.run(forward, feeds).values()],
        lambda: [case.peer(*tensors.values())],
    )
    if not y.is_floating_point():
        return
    varied = {name: x.requires_grad_() for name, x in tensors.items() if x.is_floating_point()}
    anchors = dict.fromkeys(["y", *(GRADIENT + name for name in varied)], Anchor())
    backward, dy = Plan(anchors, extend=_add_loss, loss="loss"), torch.randn(y.shape)
    seeded = feeds | {"dy": dy.numpy()}

    def peer() -> list[torch.Tensor]:
        y = case.peer(*tensors.values())
        # A gradient that is only a view has yet to be written, as ours are.
        return [y, *(dx.contiguous() for dx in torch.autograd.grad(y, [*varied.values()], dy))]

    yield "backward", lambda: [*session.run(backward, seeded, ["dy"]).values()], peer


def _agree(ours: Run, peer: Run) -> bool:
    pairs = zip(ours(), (each.detach().numpy() for each in peer()), strict=True)
    return all(a.shape == b.shape and abs(a - b).max() <= 1e-3 * abs(b).max() for a, b in pairs)


def _shortest(run: Run) -> float:
    sleep(PAUSE_SECONDS)
    times: list[float] = []
    deadline = perf_counter() + ROUND_SECONDS
    while len(times) < 3 or perf_counter() < deadline:
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return min(times)


def _table(rows: Sequence[Row]) -> str:
    lines = [
        "| Op | Size | Pass | Ours | PyTorch | Ratio |",
        "| --- | --- | --- | ---: | ---: | ---: |",
    ]
    lines += [
        f"| {x.name} | {x.size} | {x.direction} | {x.ours * 1e6:.1f} | {x.peer * 1e6:.1f} "
        f"| {x.ratio:.2f} |"
        for x in rows
    ]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="OP", help="op types, such as Conv")
    only = parser.parse_args().only
    chosen = [(size, x) for size in ("small", "large") for x in cases(size == "large")]
    if unknown := set(only or ()) - {case.op_type for _, case in chosen}:
        parser.error(f"there is no case of {', '.join(sorted(unknown))}")
    rows, wrong = [], []
    for size, case in chosen:
        for direction, ours, peer in _contenders(case) if not only or case.op_type in only else ():
            if not _agree(ours, peer):
                wrong.append(f"{case.name}, {size}, {direction}: the results differ from PyTorch's")
            rounds = [(_shortest(ours), _shortest(peer)) for _ in range(ROUNDS)]
            rows.append(Row(case.name, size, direction, *np.min(rounds, axis=0)))
    worst = sorted(rows, key=lambda row: -row.ratio)[:10]
    print(f"Microseconds for a call, the shortest of many. The ten worst:\n\n{_table(worst)}\n")
    print(f"Every op:\n\n{_table(sorted(rows))}\n")
    print(
        f"{sum(row.ratio > LIMIT for row in rows)} of {len(rows)} are more than {LIMIT} times as "
        f"slow as PyTorch. The geometric mean of the ratios is "
        f"{geometric_mean(row.ratio for row in rows):.2f}.\n{Machine()}. torch {torch.__version__}."
    )
    for each in wrong:
        print(each, file=sys.stderr)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
