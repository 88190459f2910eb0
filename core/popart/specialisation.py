"""One compiled form of a plan."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from numpy import empty, ndarray

from popart.collection import collection_paused
from popart.definitions.device import Device, Executable
from popart.errors import PopartError
from popart.ir.graph import Graph
from popart.lowering import lower
from popart.plan import Plan
from popart.staging import Probe
from popart.strings import compile_step
from popart.tensor_type import NDArray

# NumPy's flags for C-contiguous and aligned.
_PLAIN_ARRAY = 0x101


class Specialisation:
    """A plan for one set of input types: its final graph and step, compiled on first use."""

    def __init__(self, graph: Graph, plan: Plan, device: Device, lock: threading.RLock) -> None:
        self.graph, self.plan = graph, plan
        self.step = step = lower(graph, plan)
        self._device, self._lock = device, lock
        self._executable: Executable | None = None
        self.refusal: str | None = None
        """Why it can be looked at but not run."""
        self.probes: Sequence[Probe] = ()
        """Those that lead to it, which are kept for as long as it is."""
        self.containers: dict[str, list[str] | None] = {}
        """For anchors that are sequences or empty optionals, the anchors of their elements."""
        inputs = step.program.inputs[len(step.state) :]
        anchors = step.program.outputs[len(step.updated) :]
        self.input_types = {name: x.type for name, x in zip(step.inputs, inputs, strict=True)}
        self.anchor_types = {name: x.type for name, x in zip(step.anchors, anchors, strict=True)}
        # Plain tuples unpack faster than named ones, which shows in a call of two microseconds.
        self._taken = [(name, x.shape, x.dtype) for name, x in self.input_types.items()]
        self._returned = [(name, x.shape, x.dtype) for name, x in self.anchor_types.items()]

    def prepare(self) -> Executable:
        with self._lock:
            if self._executable is None:
                if self.refusal:
                    raise PopartError(self.refusal)
                with collection_paused():
                    self._executable = compile_step(self._device, self.step)
            return self._executable

    def run(self, inputs: Sequence[NDArray], anchors: Sequence[NDArray]) -> None:
        """The arrays are C-contiguous, and follow `input_types` and `anchor_types` exactly."""
        with self._lock:
            (self._executable or self.prepare()).run(inputs, anchors)

    def run_exact(self, inputs: Mapping[str, Any]) -> dict[str, NDArray] | None:
        """Run, unless an input is not just what the program takes. This is the path of a loop."""
        arrays = []
        for name, shape, dtype in self._taken:
            x = inputs.get(name)
            if type(x) is not ndarray or x.shape != shape or x.dtype is not dtype:
                return None
            if x.flags.num & _PLAIN_ARRAY != _PLAIN_ARRAY:
                return None
            arrays.append(x)
        if len(arrays) != len(inputs) or self._executable is None:
            return None
        results = {}
        for name, shape, dtype in self._returned:
            results[name] = empty(shape, dtype)
        with self._lock:
            self._executable.run(arrays, [*results.values()])
        return results
