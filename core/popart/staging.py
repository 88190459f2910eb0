"""Finds the run-time values that a program has to be specialised on.

Import leaves out whatever depends on such a value, and says which it needs. A probe computes
those, and the model is imported again, until nothing is left out. The last program is thus the
whole graph, and gradients need nothing more.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

import numpy as np

from popart import feeds
from popart.definitions.device import Device
from popart.errors import PopartError
from popart.ir.graph import Graph
from popart.lowering import lower
from popart.passes.pipeline import ordered_passes
from popart.plan import Anchor, Plan
from popart.primitives import prune
from popart.strings import compile_step
from popart.tensor_type import NDArray, TensorType

# Each stage imports the model again and has a program of its own.
STAGE_LIMIT = 256


class Probe:
    """Computes some of a graph's tensors, and changes no state."""

    def __init__(self, graph: Graph, wanted: Collection[str], plan: Plan, device: Device) -> None:
        self._given = {name: graph.inputs[name].dtype for name in wanted if name in graph.inputs}
        self._computed = {x: graph.tensor(x).type for x in wanted if x not in self._given}
        if not self._computed:
            return
        for name in self._computed:
            graph.anchor(name)
        # These change what the forward pass computes, as by switching dropout on.
        for each in ordered_passes():
            if "ForwardPatterns" in each.before:
                each.function(graph, plan)
        graph.prune()
        step = lower(graph, Plan(dict.fromkeys(self._computed, Anchor())))
        program = replace(step.program, outputs=step.program.outputs[len(step.updated) :])
        self._inputs = {name: graph.inputs[name].dtype for name in step.inputs}
        self._executable = compile_step(device, replace(step, program=prune(program), updated=()))

    def run(self, arrays: Mapping[str, NDArray]) -> dict[str, NDArray]:
        found = {name: np.empty(*each) for name, each in self._computed.items()}
        if found:
            inputs = [feeds.convert(x, arrays[x], dtype) for x, dtype in self._inputs.items()]
            self._executable.run(inputs, list(found.values()))
        # Copied, because they will be compiled in.
        return found | {x: feeds.convert(x, arrays[x], t).copy() for x, t in self._given.items()}


def key_of(answers: Mapping[str, NDArray]) -> Hashable:
    return tuple(tuple(x.flat) if x.dtype.hasobject else x.tobytes() for x in answers.values())


def check_stage(stage: int) -> None:
    if stage >= STAGE_LIMIT:
        raise PopartError(
            f"run-time values may decide shapes {STAGE_LIMIT} times in a row, but here they go on; "
            "a loop whose shapes change and whose condition reads data does so in each iteration"
        )


def stand_in(type: TensorType) -> NDArray:
    return np.full(type.shape, "1" if type.dtype.hasobject else 1, type.dtype)
