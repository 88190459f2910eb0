import numpy as np

from popart.plugin import Device, Executable, StepProgram, hookimpl, is_float

POPART_API_VERSION = 1


class Watchful(Device):
    """Interprets each step with NumPy, and notes in `first_nan` which node first made a NaN."""

    name = "watchful"

    def __init__(self) -> None:
        self.state, self.first_nan = {}, None

    def write(self, name, value) -> None:
        self.state[name] = value.copy()

    def read(self, name):
        return self.state[name].copy()

    def compile(self, step: StepProgram) -> Executable:
        return Interpreter(self, step)


class Interpreter(Executable):
    def __init__(self, device: Watchful, step: StepProgram) -> None:
        self.device, self.step = device, step

    def run(self, inputs, anchors) -> None:
        device, step, program = self.device, self.step, self.step.program
        arguments = [*(device.state[name] for name in step.state), *inputs]
        values = dict(zip(program.inputs, arguments, strict=True))
        for equation in program.equations:
            results = equation.evaluate([values.get(var, var.value) for var in equation.inputs])
            values.update(zip(equation.outputs, results, strict=True))
            if any(is_float(x.dtype) and np.isnan(x).any() for x in results):
                device.first_nan = device.first_nan or equation.origin
        results = [values.get(var, var.value) for var in program.outputs]
        for anchor, result in zip(anchors, results[len(step.updated) :], strict=True):
            anchor[...] = result
        for name, result in zip(step.updated, results, strict=False):
            device.write(name, result)


@hookimpl
def popart_devices():
    return [Watchful]
