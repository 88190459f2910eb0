from dataclasses import replace

import numpy as np
import pytest

from popart.array import flatten, trace_function
from popart.plugin import StepProgram, TensorType, registry
from popart_devices.cpu.target import host_target


class Compiled:
    """A function of traced arrays, compiled for a device.

    Its first arguments are `state`, and its first results are the next values of that state.
    """

    def __init__(self, function, arrays, state=(), device="cpu", lanes=None, toy=False, **options):
        if lanes:
            registers = 32 if lanes == 16 else 16
            options["target"] = replace(host_target(), vector_bytes=4 * lanes, registers=registers)
        if toy:
            # On such a machine, small tensors take the paths that large ones take on a real one.
            limits = {"cache_bytes": 4096, "handover_cycles": 10, "longest_sum": 8}
            options["target"] = replace(options.get("target", host_target()), **limits)
        program = flatten(trace_function(function, map(TensorType.of, [*state, *arrays])))
        self.names = tuple(f"state{number}" for number in range(len(state)))
        self.results = [var.type for var in program.outputs[len(state) :]]
        self.step = StepProgram(
            program,
            self.names,
            ("input",) * len(arrays),
            self.names,
            ("anchor",) * len(self.results),
        )
        self.device = registry.device(device, **options)
        for name, value in zip(self.names, state, strict=True):
            self.device.write(name, value)
        self.executable = self.device.compile(self.step)

    def __call__(self, *arrays):
        results = [np.empty(*each) for each in self.results]
        self.executable.run([np.asarray(array, order="C") for array in arrays], results)
        return results

    @property
    def state(self):
        return [self.device.read(name) for name in self.names]

    @property
    def statements(self):
        return self.device.lower(self.step)[0]


@pytest.fixture(scope="session")
def compiled():
    return Compiled


@pytest.fixture(scope="session")
def agree():
    """Runs a function on `cpu` and on `reference`, and compares the results and the state."""

    def check(function, arrays, state=(), *, tolerance=0.0, steps=1, **options):
        ours = Compiled(function, arrays, state, **options)
        theirs = Compiled(function, arrays, state, device="reference")
        for _ in range(steps):
            pairs = zip(ours(*arrays) + ours.state, theirs(*arrays) + theirs.state, strict=True)
            for got, expected in pairs:
                if expected.dtype.kind in "biu" or not tolerance:
                    np.testing.assert_array_equal(got, expected, strict=True)
                else:
                    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)

    return check
