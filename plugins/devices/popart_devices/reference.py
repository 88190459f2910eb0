"""The `reference` device: interprets the primitives with NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popart.plugin import Device, Executable, NDArray, StepProgram, hookimpl


@dataclass
class _Interpreter(Executable):
    step: StepProgram
    state: dict[str, NDArray]

    def run(self, inputs: Sequence[NDArray], anchors: Sequence[NDArray]) -> None:
        step = self.step
        results = step.program.evaluate([*(self.state[name] for name in step.state), *inputs])
        for anchor, result in zip(anchors, results[len(step.updated) :], strict=True):
            anchor[...] = result
        # Copied, because a result may be a view of the caller's input.
        self.state.update(zip(step.updated, map(np.array, results), strict=False))


class ReferenceDevice(Device):
    name = "reference"

    def __init__(self) -> None:
        self._state: dict[str, NDArray] = {}

    def write(self, name: str, value: NDArray) -> None:
        self._state[name] = value.copy()

    def read(self, name: str) -> NDArray:
        return self._state[name].copy()

    def compile(self, step: StepProgram) -> Executable:
        return _Interpreter(step, self._state)


@hookimpl
def popart_devices() -> list[type[Device]]:
    return [ReferenceDevice]
